"""Sketches tensors, each with the kernel that reads it, or else with torch operations."""

from __future__ import annotations

import functools
import sys
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from ..checksums.dispatch import host_kernel
from ..device.plans import Located, locate, plain_shards
from ..device.readback import fetch, then
from ..device.tensors import local
from ..gpu_kernels.selection import kernels_on
from ..log import pack
from .definition import RECORD
from .portable import sketch_on


def sketch(tensors: Mapping[int, Any], divisor: Any = None) -> Any:
    """Packed records of what this rank holds of any tensors, by position; or a `Late` of them.

    A record is a whole number of base64 groups, so packed records can be joined as strings.
    """
    positions, given = list(tensors), list(tensors.values())
    located = locate(plain_shards(given) or list(map(local, given)))
    taken, parts = [], []
    for device in located.plan.devices:
        places, values = _with_kernel(device, located)
        if places:
            taken.append(places)
            own = positions if len(places) == len(positions) else [positions[at] for at in places]
            parts.append(_packed(own, values, divisor))
    devices: dict[Any, dict[int, Any]] = {}
    for place in located.without(taken):
        if (readable := _readable(local(located.tensors[place]))) is not None:
            devices.setdefault(readable.device, {})[positions[place]] = readable
    for device, group in devices.items():
        parts.append(_packed(*sketch_on(device, group), divisor))
    return then(joined, *parts)


def _with_kernel(device: Any, located: Located) -> tuple[Sequence[int], Any]:
    if device.type == "cuda":
        return kernels_on(device).run("sketches", located)
    kernel = host_kernel().get()
    return kernel.sketch(located) if kernel else ((), None)


def joined(*packed: str) -> str:
    return "".join(packed)


def _readable(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    is_float = tensor is not None and (tensor.is_floating_point() or tensor.is_complex())
    if not is_float or tensor.is_nested:
        return None
    if tensor.is_sparse:
        # What `nn.Embedding(sparse=True)` gives. Coalescing would make the host wait for a GPU.
        by_rows = tensor.is_cpu and tensor.dim() == 2 and tensor.sparse_dim() == 1
        return tensor.coalesce() if by_rows and tensor.is_floating_point() else None
    if tensor.layout is not torch.strided:
        return None
    if tensor.is_complex():
        pairs = torch.view_as_real(tensor.resolve_conj())
        return pairs[..., 0] + pairs[..., 1] * 0.5
    return tensor


def _packed(positions: Sequence[int], values: Any, divisor: Any) -> Any:
    divisors = () if divisor is None else (divisor,)
    return fetch(functools.partial(_records, positions), values, *divisors)


def _records(positions: Sequence[int], values: Any, divisor: Any = None) -> str:
    torch, records = sys.modules["torch"], array("f", bytes(4 * RECORD * len(positions)))
    rows = torch.frombuffer(records, dtype=torch.float32).view(-1, RECORD)
    rows[:, 1:] = values if divisor is None else values / divisor
    records[::RECORD] = array("f", positions)
    return pack(records)
