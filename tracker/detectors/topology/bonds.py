"""Sets of slots whose values must be equal, or may have to be."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracker.detectors.topology.slots import Frame, Slots
from tracker.runners.probe.marks import REAL


class Basis(Enum):
    """Why slots are held to be copies of each other."""

    USER = "named by --copies"
    DDP = "declared by DistributedDataParallel"
    MESH = "replicated on its device mesh"
    TIED = "one tensor when the model was built"
    OBSERVED = "stayed equal through an update"
    GRADIENTS = "given equal gradients"
    PRESUMED = "not sharded on an axis of the job's mesh"
    CANDIDATE = "equal so far, with no update to prove it"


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
        return self.basis not in (Basis.CANDIDATE, Basis.PRESUMED)


@dataclass(frozen=True)
class Copy:
    """One slot as it was when its bond split."""

    rank: int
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
    exact: bool = True  # the copies are those of `step` itself, not of a later one
    mended: bool = False

    @property
    def copies(self) -> list[Copy]:
        return list(chain.from_iterable(self.classes))

    @property
    def outvoted(self) -> set[int]:
        """The ranks outside the largest class; none if there is no single largest."""
        if len(self.classes[0]) == len(self.classes[1]):
            return set()
        return {copy.rank for equal in self.classes[1:] for copy in equal}


def classes_of(slots: Iterable[int], values: NDArray[Any]) -> list[tuple[int, ...]]:
    """The slots grouped by value, the largest group first."""
    members = list(slots)
    groups: dict[int, list[int]] = {}
    for slot, value in zip(members, values[members].tolist(), strict=True):
        groups.setdefault(value, []).append(slot)
    return sorted(map(tuple, groups.values()), key=len, reverse=True)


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
