"""Exact digests and norms of tensors. Every path gives the digest that `definition` describes."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Callable

from ..device.plans import Located, Plan, guarded_plan, locate, plain_shards
from ..device.readback import then
from ..device.tensors import local, stored
from ..gpu_kernels.selection import kernels_on
from .definition import MASK, Measures, zeros

REPLAN_EVERY = 64  # misses, at most


class Replay:
    """Measures tensors like the last ones with no more than a check and the kernel's call.

    Each place that measures at every step keeps one.
    """

    def __init__(self) -> None:
        self._last: tuple[Plan, Callable[[array[int]], Measures] | None] | None = None
        self._misses = 0

    def again(self, tensors: Sequence[Any]) -> Any:
        """As `measure`, or None if they are not alike. They may be of any class."""
        if self._last is None:
            return None
        plan, on_host = self._last
        if (addresses := plan.addresses_if_alike(tensors)) is None:
            return None
        return on_host(addresses) if on_host else _measure(Located(tensors, plan, addresses))

    def learn(self, located: Located) -> None:
        """Ever more rarely where that takes a new guard, since shapes may change at every step."""
        self._misses = misses = self._misses + 1
        plan: Plan | None = located.plan
        if not located.plan.guards:
            is_due = misses > 1 and (misses & (misses - 1) == 0 or misses % REPLAN_EVERY == 0)
            plan = guarded_plan(located.tensors) if is_due else None
        if plan is not None and not plan.others:
            kernel = host_kernel().loaded
            self._last = plan, kernel and kernel.measurer(plan)


def measure(tensors: Sequence[Any], replay: Replay | None = None) -> Any:
    """`Measures` of plain tensors, or a `Late` of them. None and empty tensors measure 0, 0.0.

    A norm is finite exactly when every value is, and 0 only when every value is.
    """
    if replay is not None and (found := replay.again(tensors)) is not None:
        return found
    located = locate(tensors)
    if replay is not None:
        replay.learn(located)
    return _measure(located)


def _measure(located: Located) -> Any:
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
    found = found or zeros(len(located.tensors))
    return then(functools.partial(_merge, found, places), *parts) if parts else found


def measure_any(tensors: Sequence[Any], replay: Replay | None = None) -> Any:
    """As `measure`, of what this rank holds of any tensors: DTensors and other subclasses too."""
    if (shards := plain_shards(tensors)) is not None:
        return measure(shards, replay)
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
