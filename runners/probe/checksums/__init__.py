"""Exact digests and norms of tensors. Every path gives the digest that `definition` describes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from ..readback import then
from .definition import Measures, zeros

__all__ = ["Measures", "measure", "path_on"]


def measure(tensors: Sequence[Any]) -> Any:
    """`Measures` of plain tensors, or a `Late` of them. None and empty tensors measure 0, 0.0.

    A norm is finite exactly when every value is, and 0 only when every value is.
    """
    kernel = _host_kernel().get()
    found, left = kernel.measure(tensors) if kernel else (zeros(len(tensors)), range(len(tensors)))
    return _measure_rest(tensors, left, found) if left else found


def path_on(tensor: Any) -> str:
    """What measures ordinary tensors of this one's device and dtype: c, triton or torch."""
    from .kernels import device_kernel

    if tensor.is_cuda:
        return "triton" if device_kernel(tensor.device, tensor.dtype) else "torch"
    return "c" if tensor.is_cpu and _host_kernel().get() else "torch"


@functools.cache
def _host_kernel() -> Any:
    # Imported late: every Python process of a job loads the probe, and few of them train.
    from .kernels import HostKernel

    return HostKernel()


def _measure_rest(tensors: Sequence[Any], positions: Sequence[int], found: Measures) -> Any:
    from . import portable
    from .kernels import device_kernel

    groups: dict[Any, dict[int, Any]] = {}
    for position in positions:
        tensor = _readable(tensors[position])
        if tensor is not None:
            device, dtype = tensor.device, tensor.dtype
            kernel = device_kernel(device, dtype) if tensor.is_cuda else None
            path = kernel if kernel and kernel.accepts(tensor) else portable
            groups.setdefault((path, device, dtype), {})[position] = tensor
    places = [list(group) for group in groups.values()]
    parts = [path.measure_alike(list(group.values())) for (path, _, _), group in groups.items()]
    return then(functools.partial(_merge, found, places), *parts)


def _readable(tensor: Any) -> Any:
    if tensor is None or tensor.is_meta or not tensor.numel():
        return None
    if tensor.is_mkldnn:
        return tensor.detach().to_dense()
    if tensor.layout is sys.modules["torch"].strided and not tensor.untyped_storage().nbytes():
        return None
    return tensor.int_repr() if tensor.is_quantized else tensor


def _merge(found: Measures, places: list[list[int]], *parts: Measures) -> Measures:
    for positions, part in zip(places, parts):
        for position, digest, norm in zip(positions, part.digests, part.norms):
            found.digests[position], found.norms[position] = digest, norm
    return found
