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
from operator import is_not
from typing import Any, Callable, NamedTuple, TypeVar, cast

from .tensors import is_freed

T = TypeVar("T")

MAX_PATTERNS, MAX_ALIKE = 24, 4  # that are remembered: patterns of None, and plans for each
GUARDED = 256  # tensors at a time: a guard's own table of them then stays in the cache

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


class Batch:
    """Those of a plan's tensors that one kernel reads."""

    def __init__(self, plan: Plan, is_wanted: Callable[[Form], bool]) -> None:
        self._plan_forms = plan.forms
        self.mask = bytes(map([*map(is_wanted, plan.forms)].__getitem__, plan.numbers))
        self.positions = array("q", compress(plan.positions, self.mask))
        self._numbers = list(compress(plan.numbers, self.mask))
        self._derived: dict[Any, Any] = {}

    def each(self, describe: Callable[[Form], T]) -> list[T]:
        """Of each tensor, with one call for each distinct form."""
        found = {number: describe(self._plan_forms[number]) for number in set(self._numbers)}
        return list(map(found.__getitem__, self._numbers))

    def derived(self, make: Callable[[Batch], T]) -> T:
        """What `make` gives for it, worked out once."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return cast(T, self._derived[make])


class Plan:
    """*Dense* tensors are plain and strided, on the CPU or CUDA. The rest are *others*."""

    def __init__(self, tensors: Sequence[Any], present: bytes) -> None:
        self.is_dense = bytes(_are_dense(tensors))
        dense = list(compress(tensors, self.is_dense))
        self.positions = list(compress(range(len(tensors)), self.is_dense))
        self.others = [at for at in compress(range(len(tensors)), present) if not self.is_dense[at]]
        known: dict[tuple[Any, ...], int] = {}
        # For each dense tensor, the place of its form among the distinct ones.
        self.numbers = [
            known.setdefault((one.device, one.dtype, one.shape, one.stride()), len(known))
            for one in dense
        ]
        self.forms = [Form(*form) for form in known]
        self.devices = list(dict.fromkeys(form.device for form in self.forms))
        # The last addresses at which no storage had been freed, and the same for a kernel.
        self.checked: tuple[list[int], array[int]] = [], array("Q")
        self.derived: dict[Any, Any] = {}
        self._guards: list[Any] = []
        self._batches: dict[Any, Batch] = {}

    def guard(self, dense: Sequence[Any]) -> None:
        starts = range(0, len(dense), GUARDED)
        self._guards = [(at, _guard_of(dense[at : at + GUARDED])) for at in starts]

    def dense_of(self, tensors: Sequence[Any]) -> Sequence[Any]:
        is_all = len(self.positions) == len(tensors)
        return tensors if is_all else list(compress(tensors, self.is_dense))

    def match(self, tensors: Sequence[Any]) -> Sequence[Any] | None:
        """The dense ones, if these are as the planned ones were."""
        dense = self.dense_of(tensors)
        for at, check in self._guards:
            if not check(*dense[at : at + GUARDED]):
                return None
        if self.others and any(_are_dense([tensors[at] for at in self.others])):
            return None
        return dense

    def batch(self, device: Any, reads: Callable[[Form], bool]) -> Batch:
        """Those on a device that a kernel `reads`, which must be the same function each time."""
        if (batch := self._batches.get((device, reads))) is None:
            batch = Batch(self, lambda form: form.device == device and reads(form))
            self._batches[device, reads] = batch
        return batch


class Located(NamedTuple):
    """Tensors as they are at this moment. Use it within the call that made it."""

    tensors: Sequence[Any]  # None in place of any whose storage has been freed
    plan: Plan
    addresses: array[int]  # of the dense ones

    def addresses_of(self, batch: Batch) -> array[int]:
        is_all = len(batch.positions) == len(self.addresses)
        return self.addresses if is_all else array("Q", compress(self.addresses, batch.mask))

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
    plan, dense = _plan_for(tensors)
    tensor_type = sys.modules["torch"].Tensor
    addresses = list(map(tensor_type.data_ptr, dense))
    known, packed = plan.checked
    if addresses != known:
        # Over a freed storage, a tensor's address is its bare offset.
        offsets = list(map(tensor_type.storage_offset, dense))
        if any(offsets) or not all(addresses):
            freed = {
                position
                for position, one, address, offset in zip(plan.positions, dense, addresses, offsets)
                if (not address or (offset and is_freed(one))) and one.numel()
            }
            if freed:
                return locate([None if at in freed else one for at, one in enumerate(tensors)])
        packed = array("Q", addresses)
        plan.checked = addresses, packed
    return Located(tensors, plan, packed)


def _plan_for(tensors: Sequence[Any]) -> tuple[Plan, Sequence[Any]]:
    present = bytes(map(is_not, tensors, repeat(None)))
    alike = _recent.pop(present, None)
    _recent[present] = alike or []
    for plan in alike or ():
        if (dense := plan.match(tensors)) is not None:
            if alike and plan is not alike[0]:
                _recent[present] = [plan, *(other for other in alike if other is not plan)]
            return plan, dense
    plan = Plan(tensors, present)
    dense = plan.dense_of(tensors)
    # Where experts take turns, most patterns of gradients never come again.
    if alike is not None and _has_guards():
        plan.guard(dense)
        _recent[present] = [plan, *alike[: MAX_ALIKE - 1]]
    for pattern in list(_recent)[:-MAX_PATTERNS]:
        _recent.pop(pattern, None)
    return plan, dense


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


def _are_dense(tensors: Sequence[Any]) -> list[bool]:
    plain, strided = _plain_types(), sys.modules["torch"].strided
    return [
        one is not None
        and type(one) in plain
        and (one.is_cpu or one.is_cuda)
        and one.layout is strided
        and not (one.is_neg() or one.is_nested)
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
        changed += [made(2, 2, dtype=torch.int32), made(2, 2, device="meta")]
        return check(made(2, 2)) and not any(map(check, changed))
    except (AttributeError, TypeError, RuntimeError):
        return False
