"""Describes a list of tensors to the kernels once, and recognises it at later steps.

A plan holds no tensor and no address to read through. Each use checks every tensor's type, device,
dtype, layout, shape and strides, and asks each for its address afresh.
"""

from __future__ import annotations

import functools
import math
import sys
from array import array
from collections.abc import Collection, Sequence
from itertools import compress, repeat
from operator import is_not, le, mul
from typing import Any, Callable, NamedTuple, TypeVar, cast

from .tensors import FAR

T = TypeVar("T")

MAX_PATTERNS, MAX_ALIKE = 24, 4  # that are remembered: patterns of None, and plans for each
GUARDED = 256  # tensors at a time: a guard's own table of them then stays in the cache
SHORT = 6  # tensors, which are described afresh: the shape of a batch may change at every step

_OTHER = ()  # the description of a tensor that is not dense
_recent: dict[bytes, list[Plan]] = {}  # by which places hold a tensor; the last used comes last


class Form(NamedTuple):
    device: Any
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides)):
            if size != 1 and stride != expected:
                return not self.numel
            expected *= size
        return True


class Reader(NamedTuple):
    """How a kernel wants tensors described."""

    row: Callable[[Form], Any]  # None if it cannot read such a tensor
    table: Callable[[list[Any], Sequence[int]], Any]  # of the rows, and their positions


class Batch:
    """Those of a plan's tensors that one kernel reads."""

    def __init__(self, plan: Plan, device: Any, reader: Reader) -> None:
        rows = [reader.row(form) if form.device == device else None for form in plan.forms]
        self.mask = bytes([rows[number] is not None for number in plan.numbers])
        self.is_all = all(self.mask)
        self.positions = array("q", compress(plan.positions, self.mask))
        own = [rows[number] for number in compress(plan.numbers, self.mask)]
        self.table = reader.table(own, self.positions)


class Plan:
    """*Dense* tensors are plain and strided, on the CPU or CUDA. The rest are *others*."""

    def __init__(self, described: Sequence[Any]) -> None:
        self.is_dense = bytes(map(bool, described))
        self._present = _presence(described)
        self.positions = list(compress(range(len(described)), self.is_dense))
        self.others = [at for at, one in enumerate(described) if one == _OTHER]
        known: dict[tuple[Any, ...], int] = {}
        # For each dense tensor, the place of its form among the distinct ones.
        self.numbers = [known.setdefault(one, len(known)) for one in described if one]
        self.forms = [Form(*form) for form in known]
        self.itemsizes = [self.forms[number].dtype.itemsize for number in self.numbers]
        self.devices = list(dict.fromkeys(form.device for form in self.forms))
        # The last addresses at which no storage had been freed, and the same for a kernel.
        self._checked: tuple[list[int], array[int]] = [], array("Q")
        self._address_of = sys.modules["torch"].Tensor.data_ptr
        self._batches: dict[tuple[Any, Reader], Batch] = {}
        self.derived: dict[Any, Any] = {}
        self.guards: list[tuple[slice, Callable[..., bool]]] = []

    def batch(self, device: Any, reader: Reader) -> Batch:
        if (batch := self._batches.get((device, reader))) is None:
            batch = self._batches[device, reader] = Batch(self, device, reader)
        return batch

    def guard(self, tensors: Sequence[Any]) -> None:
        dense = list(compress(tensors, self.is_dense))
        spans = (slice(at, at + GUARDED) for at in range(0, len(dense), GUARDED))
        self.guards = [(span, _guard_of(dense[span])) for span in spans]

    def addresses_if_alike(self, tensors: Sequence[Any]) -> array[int] | None:
        """Of the dense ones, if these are as the guarded ones were, and all have their storage."""
        if len(tensors) != len(self.is_dense):
            return None
        dense = tensors
        if len(self.positions) < len(tensors):
            others = [tensors[at] for at in self.others]
            if _presence(tensors) != self._present or any(_described(others)):
                return None
            dense = list(compress(tensors, self.is_dense))
        addresses: list[int] = []
        for span, check in self.guards:
            if not check(*(own := dense[span])):
                return None
            addresses += map(self._address_of, own)
        known, packed = self._checked
        return packed if addresses == known else self._packed(tensors, addresses)

    def addresses(self, tensors: Sequence[Any]) -> array[int] | None:
        """Of the dense ones among those that it has just described, if all have their storage."""
        addresses = list(map(self._address_of, compress(tensors, self.is_dense)))
        known, packed = self._checked
        return packed if addresses == known else self._packed(tensors, addresses)

    def _packed(self, tensors: Sequence[Any], addresses: list[int]) -> array[int] | None:
        if addresses and min(addresses) < FAR and self.freed(tensors):
            return None
        self._checked = addresses, (packed := array("Q", addresses))
        return packed

    def freed(self, tensors: Sequence[Any]) -> set[int]:
        """FSDP frees the storage under a tensor that keeps its shape. Its address is its offset."""
        dense = list(compress(tensors, self.is_dense))
        offsets = map(mul, map(sys.modules["torch"].Tensor.storage_offset, dense), self.itemsizes)
        are_bare = map(le, map(self._address_of, dense), offsets)
        return {at for at in compress(self.positions, are_bare) if tensors[at].numel()}


class Located(NamedTuple):
    """Tensors as they are at this moment. Use it within the call that made it."""

    tensors: Sequence[Any]  # None in place of any whose storage has been freed
    plan: Plan
    addresses: array[int]  # of the dense ones

    def batch(self, device: Any, reader: Reader) -> tuple[Batch, array[int]]:
        """Those on a device that a kernel reads, and their addresses."""
        batch = self.plan.batch(device, reader)
        if batch.is_all:
            return batch, self.addresses
        return batch, array("Q", compress(self.addresses, batch.mask))

    def derived(self, make: Callable[[Sequence[Any]], T]) -> T:
        """What `make` gives for the tensors, by their forms alone; once, if all are dense."""
        if self.plan.others or make not in self.plan.derived:
            self.plan.derived[make] = make(self.tensors)
        return cast(T, self.plan.derived[make])

    def without(self, taken: Collection[Sequence[int]]) -> list[int]:
        """The positions of the tensors that are in none of these."""
        plan = self.plan
        if sum(map(len, taken)) == len(plan.positions):
            return plan.others
        return sorted({*plan.positions, *plan.others}.difference(*taken))


def locate(tensors: Sequence[Any]) -> Located:
    """Any of them may be None."""
    if len(tensors) <= SHORT:
        plan, addresses = _short_plan(tuple(_described(tensors))), None
    else:
        plan, addresses = _long_plan(tensors)
    if addresses is None and (addresses := plan.addresses(tensors)) is None:
        freed = plan.freed(tensors)
        return locate([None if at in freed else one for at, one in enumerate(tensors)])
    return Located(tensors, plan, addresses)


def guarded_plan(tensors: Sequence[Any]) -> Plan | None:
    """One that recognises such tensors without describing them, where torch can."""
    if not _has_guards():
        return None
    plan = Plan(_described(tensors))
    plan.guard(tensors)
    return plan


_short_plan = functools.lru_cache(maxsize=1024)(Plan)


def _long_plan(tensors: Sequence[Any]) -> tuple[Plan, array[int] | None]:
    """With the addresses, if it is one that was remembered."""
    present = _presence(tensors)
    was_seen = present in _recent
    alike = _recent[present] = _recent.pop(present, [])
    for plan in alike:
        if (addresses := plan.addresses_if_alike(tensors)) is not None:
            _recent[present] = sorted(alike, key=functools.partial(is_not, plan))
            return plan, addresses
    plan = Plan(_described(tensors))
    # Where experts take turns, most patterns of gradients never come again.
    if was_seen and _has_guards():
        plan.guard(tensors)
        _recent[present] = [plan, *alike[: MAX_ALIKE - 1]]
    for pattern in list(_recent)[:-MAX_PATTERNS]:
        _recent.pop(pattern, None)
    return plan, None


def _presence(values: Sequence[Any]) -> bytes:
    return bytes(map(is_not, values, repeat(None)))


def plain_shards(tensors: Sequence[Any]) -> Sequence[Any] | None:
    """They, or a DTensor's own shard in its place, if none of those is of another subclass."""
    plain = _plain_types()
    if plain.issuperset(map(type, tensors)):
        return tensors
    shards = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
    return shards if plain.issuperset(map(type, shards)) else None


@functools.cache
def _plain_types() -> frozenset[type]:
    torch = sys.modules["torch"]
    return frozenset((torch.Tensor, torch.nn.Parameter, type(None)))


def _described(tensors: Sequence[Any]) -> list[Any]:
    """For each, the fields of its `Form`, or `_OTHER`, or None."""
    plain, strided = _plain_types(), sys.modules["torch"].strided
    return [
        None
        if one is None
        else (one.device, one.dtype, one.shape, one.stride())
        if type(one) in plain
        and (one.is_cpu or one.is_cuda)
        and one.layout is strided
        and not (one.is_neg() or one.is_nested)
        else _OTHER
        for one in tensors
    ]


def _guard_of(dense: Sequence[Any]) -> Callable[..., bool]:
    """What `torch.compile` checks its inputs with: one call for all, which keeps none of them."""
    guards = sys.modules["torch"]._C._dynamo.guards
    made = guards.TensorGuards(*dense, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return cast(Callable[..., bool], made.check)


@functools.cache
def _has_guards() -> bool:
    """They are private to torch, so they must first show that they notice each kind of change."""
    torch = sys.modules["torch"]

    def made(*shape: int, dtype: Any = torch.float32, device: str = "cpu") -> Any:
        return torch.empty(shape, dtype=dtype, device=device)

    try:
        check = _guard_of([made(2, 2)])
        changed = [made(1, 2), made(2, 2, 1), made(2, 2).t(), made(2, 2)._neg_view()]
        changed += [made(2, 2, dtype=torch.int32), made(2, 2, device="meta"), None]
        return check(made(2, 2)) and not any(map(check, changed))
    except (AttributeError, TypeError, RuntimeError):
        return False
