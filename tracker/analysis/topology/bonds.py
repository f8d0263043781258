"""Sets of slots whose values must be equal, or may have to be."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.topology.sizes import Size, norm_gap
from tracker.analysis.topology.slots import Frame, Slots
from tracker.runners.probe.gradient_marks import REAL


class Basis(Enum):
    """Why slots are held to be copies of each other."""

    USER = "named by --copies"
    DDP = "declared by DistributedDataParallel"
    MESH = "replicated on its device mesh"
    TIED = "one tensor when the model was built"
    OBSERVED = "stayed equal through an update"
    GRADIENTS = "given equal gradients"
    PRESUMED = "not sharded on an axis of the job's mesh"
    SUSPECTED = "equal at the start, with no sign of being a shard"
    SAME_MODEL = "one model, on ranks that split one data set"
    CANDIDATE = "equal so far, with no update to prove it"

    @property
    def is_certain(self) -> bool:
        return self not in (Basis.PRESUMED, Basis.SUSPECTED, Basis.SAME_MODEL, Basis.CANDIDATE)


@dataclass(eq=False)
class Bond:
    slots: tuple[int, ...]
    basis: Basis
    tie: bool = False  # its slots have different names
    updates: int = 0  # that changed a candidate's slots alike
    split: "Split | None" = None
    lagged_at: int | None = None  # when slots that no optimizer holds first fell behind the rest

    @property
    def is_certain(self) -> bool:
        return self.basis.is_certain


@dataclass(frozen=True)
class Copy:
    """One slot as it was when its bond split."""

    rank: int
    model: str
    name: str
    digest: int
    norm: float
    mark: int


@dataclass(eq=False)
class Split:
    step: int
    after: int  # the last step at which its slots are known to have been equal; -1 for none
    basis: Basis
    tie: bool
    classes: list[list[Copy]]  # equal slots together, the largest class first
    seen_at: int = 0  # the step that its copies are of: a later one, if `step` had no detail
    mended: Size | None = None  # once they are equal again: how they last differed
    _slots: tuple[Slots | None, list[int]] = field(default=(None, []), repr=False)

    @property
    def exact(self) -> bool:
        return self.seen_at == self.step

    @property
    def copies(self) -> list[Copy]:
        return list(chain.from_iterable(self.classes))

    @property
    def outvoted(self) -> set[int]:
        """The ranks outside the largest class; none if there is no single largest."""
        if len(self.classes[0]) == len(self.classes[1]):
            return set()
        return {copy.rank for equal in self.classes[1:] for copy in equal}

    @cached_property
    def ranks(self) -> set[int]:
        """Those that differ: all of them where there is no majority."""
        everyone = {copy.rank for copy in self.copies}
        return everyone if self.tie else self.outvoted or everyone

    def slots_in(self, slots: Slots) -> list[int]:
        """The slots of its copies; none if one of them is gone."""
        if self._slots[0] is not slots:
            found = [slots.find(copy.rank, copy) for copy in self.copies]
            known = [slot for slot in found if slot is not None]
            self._slots = slots, known if len(known) == len(found) else []
        return self._slots[1]

    def size(self, frames: Sequence[Frame] = ()) -> Size:
        """At the last of these frames that has all of its copies, or else when it split."""
        for frame in reversed(frames):
            slots = self.slots_in(frame.slots)
            at = np.array(slots, np.intp)
            if slots and frame.step.number >= self.seen_at and frame.present[at].all():
                return self._size(frame.step.number, frame.norms[at].tolist())
        return self._size(self.seen_at, [copy.norm for copy in self.copies])

    def _size(self, step: int, norms: list[float]) -> Size:
        majority = len(self.classes[0]) if len(self.classes[0]) > len(self.classes[1]) else 0
        return Size(step, norm_gap(norms[majority:], norms[:majority]), self.classes[0][0].name)


def classes_of(slots: Iterable[int], values: NDArray[Any]) -> list[tuple[int, ...]]:
    """The slots grouped by value, the largest group first."""
    members = list(slots)
    groups: dict[int, list[int]] = {}
    for slot, value in zip(members, values[members].tolist(), strict=True):
        groups.setdefault(value, []).append(slot)
    return sorted(map(tuple, groups.values()), key=len, reverse=True)


def copies_of(
    slots: Slots, classes: list[tuple[int, ...]], *arrays: NDArray[Any]
) -> list[list[Copy]]:
    """`arrays` hold the digests, the norms and the marks."""

    def copy(slot: int) -> Copy:
        parameter, values = slots[slot], (array[slot].item() for array in arrays)
        return Copy(slots.ranks[slot], parameter.model, parameter.name, *values)

    return [list(map(copy, equal)) for equal in classes]


class BondArrays:
    """Many bonds, checked at once."""

    def __init__(self, bonds: list[Bond], slots: Slots) -> None:
        self.bonds = bonds
        sizes = np.array([len(bond.slots) for bond in bonds], np.intp)
        self._slots = np.fromiter(chain.from_iterable(bond.slots for bond in bonds), np.intp)
        self._starts = np.cumsum(sizes) - sizes
        self.broken = np.array([bond.split is not None for bond in bonds], bool)
        self.unproven = np.array([not bond.is_certain for bond in bonds], bool)
        self.has_ties = any(bond.tie for bond in bonds)
        rank_of = slots.ranks.__getitem__
        self.rank_sets = {tuple(map(rank_of, bond.slots)) for bond in bonds if not bond.tie}
        self._holders = self.rank_sets | {tuple(map(rank_of, b.slots)) for b in bonds if b.tie}
        self._ranks = frozenset(chain.from_iterable(self._holders))

    def comparable(self, ranks: Iterable[int]) -> frozenset[int]:
        """Those of these ranks that hold a bond's slots together with another of them."""
        present = set(ranks)
        if self._ranks <= present:
            return self._ranks
        holders = ([rank for rank in own if rank in present] for own in self._holders)
        return frozenset(chain.from_iterable(own for own in holders if len(own) > 1))

    def spread(self, values: NDArray[Any], present: NDArray[np.bool_]) -> tuple[Any, Any]:
        """The lowest and highest value in each bond, among the slots that are present."""
        values, present = values[self._slots], present[self._slots]
        top = np.iinfo(values.dtype).max
        lowest = np.minimum.reduceat(np.where(present, values, top), self._starts)
        return lowest, np.maximum.reduceat(values * present, self._starts)

    def everywhere(self, truths: NDArray[np.bool_]) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = np.logical_and.reduceat(truths[self._slots], self._starts)
        return found

    def same_real_gradient(self, frame: Frame) -> NDArray[np.bool_]:
        lowest, highest = self.spread(frame.marks, frame.present)
        same: NDArray[np.bool_] = (lowest == highest) & (lowest >= REAL)
        return same
