"""Exact digests and norms of tensors. Every path gives the digest that `definition` describes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from ..device.plans import Located, locate, plain_shards
from ..device.readback import then
from ..device.tensors import local, stored
from ..gpu_kernels.selection import kernels_on
from .definition import MASK, Measures, zeros


def measure(tensors: Sequence[Any]) -> Any:
    """`Measures` of plain tensors, or a `Late` of them. None and empty tensors measure 0, 0.0.

    A norm is finite exactly when every value is, and 0 only when every value is.
    """
    located = locate(tensors)
    found: Measures | None = None
    taken, places, parts = [], [], []
    for device in located.plan.devices:
        if device.type == "cuda":
            positions, part = kernels_on(device).run("checksums", located)
            if positions:
                places.append(positions)
                parts.append(part)
        elif kernel := host_kernel().get():
            positions, found = kernel.measure(located)
            taken.append(positions)
    if left := located.without(taken + places):
        from . import portable

        for group in _alike(located, left):
            places.append(list(group))
            parts.append(portable.measure_alike(list(group.values())))
    found = found or zeros(len(tensors))
    return then(functools.partial(_merge, found, places), *parts) if parts else found


def measure_any(tensors: Sequence[Any]) -> Any:
    """As `measure`, of what this rank holds of any tensors: DTensors and other subclasses too."""
    if (shards := plain_shards(tensors)) is not None:
        return measure(shards)
    inner = list(map(stored, tensors))
    firsts = [own[0] if own else None for own in inner]
    owners = [position for position, own in enumerate(inner) for _ in own[1:]]
    measures = measure([*firsts, *(tensor for own in inner for tensor in own[1:])])
    return then(functools.partial(_combine, owners), measures) if owners else measures


def kernel_for(tensor: Any) -> str:
    """What measures ordinary tensors on this one's device: c, triton or torch."""
    if tensor.is_cpu:
        return "c" if host_kernel().get() else "torch"
    return "torch" if missing_kernel(tensor.device, tensor.dtype) else "triton"


def missing_kernel(device: Any, dtype: Any) -> str | None:
    """Why such tensors on an accelerator are measured with torch operations, if they are."""
    if device.type != "cuda":
        return f"there is none for {device.type}"
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize == 8):
        return f"it does not read {dtype}"
    return kernels_on(device).missing


@functools.cache
def host_kernel() -> Any:
    # Imported late: every Python process of a job loads the probe, and few of them train.
    from .c_kernel import CKernelLoader

    return CKernelLoader()


def _alike(located: Located, positions: Sequence[int]) -> Iterable[dict[int, Any]]:
    """Those that have values, by position, in groups that share a device and a dtype."""
    groups: dict[Any, dict[int, Any]] = {}
    for position in positions:
        tensor = located.tensors[position]
        if not located.plan.is_dense[position] or tensor.is_quantized:
            tensor = _readable(tensor)
        if tensor is not None and tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), {})[position] = tensor
    return groups.values()


def _readable(tensor: Any) -> Any:
    if (tensor := local(tensor)) is None:
        return None
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return tensor.int_repr() if tensor.is_quantized else tensor


def _merge(found: Measures, places: list[Sequence[int]], *parts: Measures) -> Measures:
    if len(parts) == 1 and len(places[0]) == len(found.digests):
        return parts[0]
    for positions, part in zip(places, parts):
        for position, digest, norm in zip(positions, part.digests, part.norms):
            found.digests[position], found.norms[position] = digest, norm
    return found


def _combine(owners: list[int], measures: Measures) -> Measures:
    """The measures end with those of the further inner tensors, which belong to `owners`."""
    count = len(measures.digests) - len(owners)
    digests, norms = measures.digests[:count], measures.norms[:count]
    factors: dict[int, int] = {}
    for owner, digest, norm in zip(owners, measures.digests[count:], measures.norms[count:]):
        factors[owner] = factors.get(owner, 1) + 2
        digests[owner] = (digests[owner] + factors[owner] * digest) & MASK
        if not math.isfinite(norm):
            norms[owner] += norm
    return Measures(digests, norms)
