"""Exact digests and norms of tensors. Every path gives the digest that `definition` describes."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

from ..device.readback import then
from ..device.tensors import is_freed, stored
from ..gpu_kernels.selection import kernels_on
from .definition import MASK, Measures, zeros


def measure(tensors: Sequence[Any]) -> Any:
    """`Measures` of plain tensors, or a `Late` of them. None and empty tensors measure 0, 0.0.

    A norm is finite exactly when every value is, and 0 only when every value is.
    """
    on_host = any(tensor is not None and tensor.is_cpu for tensor in tensors)
    kernel = host_kernel().get() if on_host else None
    found, left = kernel.measure(tensors) if kernel else (zeros(len(tensors)), range(len(tensors)))
    return _measure_rest(tensors, left, found) if left else found


def measure_any(tensors: Sequence[Any]) -> Any:
    """As `measure`, of what this rank holds of any tensors: DTensors and other subclasses too."""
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


def _measure_rest(tensors: Sequence[Any], positions: Sequence[int], found: Measures) -> Any:
    from . import portable

    left = {position: tensor for position in positions if (tensor := tensors[position]) is not None}
    by_gpu: dict[int, dict[int, Any]] = {}
    for position, tensor in left.items():
        if tensor.is_cuda:
            by_gpu.setdefault(tensor.get_device(), {})[position] = tensor
    places, parts = [], []
    for group in by_gpu.values():
        taken, part = kernels_on(next(iter(group.values())).device).run("checksums", group)
        if taken:
            places.append(taken)
            parts.append(part)
    groups: dict[Any, dict[int, Any]] = {}
    for position in sorted(set(left).difference(*places)):
        if (tensor := _readable(left[position])) is not None:
            groups.setdefault((tensor.device, tensor.dtype), {})[position] = tensor
    places += map(list, groups.values())
    parts += [portable.measure_alike(list(group.values())) for group in groups.values()]
    return then(functools.partial(_merge, found, places), *parts)


def _readable(tensor: Any) -> Any:
    if tensor.is_meta or not tensor.numel():
        return None
    if tensor.is_mkldnn:
        return tensor.detach().to_dense()
    if tensor.layout is sys.modules["torch"].strided and is_freed(tensor):
        return None
    return tensor.int_repr() if tensor.is_quantized else tensor


def _merge(found: Measures, places: list[list[int]], *parts: Measures) -> Measures:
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
