"""Groups of tensors that must be equal, and the record of how a group diverged."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.majority import group_by, majority
from tracker.analysis.steps import Parameter
from tracker.analysis.topology.tensors import History, Snapshot, TensorIndex


class Basis(Enum):
    """Why tensors are taken to be replicas, the strongest reason first."""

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
class ReplicaGroup:
    tensors: tuple[int, ...]
    basis: Basis
    tie: bool = False  # tied weights, which have different names
    equal_updates: int = 0  # that changed all of a candidate's tensors alike
    split: "Split | None" = None  # while its tensors differ
    lagged_at: int | None = None  # when tensors that no optimizer holds first fell behind the rest


class Replica(NamedTuple):
    """One tensor as it was when its group diverged."""

    rank: int
    parameter: Parameter
    norm: float
    mark: int = 0  # of its gradient

    @property
    def name(self) -> str:
        return self.parameter.name


class NormGap(NamedTuple):
    """How far apart a parameter's replicas were at a step, as far as their norms show."""

    step: int
    gap: float  # see `norm_gap`
    parameter: str


def norm_gap(apart: Sequence[float], rest: Sequence[float] = ()) -> float:
    """How far some norms are from the rest, or else from each other, relative to the larger."""
    if not all(map(math.isfinite, (*apart, *rest))):
        return math.inf
    reference = statistics.median(rest) if rest else min(apart)
    edges = min(apart), max(apart)
    return max(abs(norm - reference) / (max(norm, reference) or 1.0) for norm in edges)


@dataclass(eq=False)
class Split:
    """A replica group has diverged into several sides, each of replicas that are still equal."""

    step: int
    last_equal_step: int  # -1 for none
    basis: Basis
    tie: bool
    sides: list[list[Replica]]  # the largest first
    seen_at: int = 0  # the step that `sides` shows: a later one, if `step` had no detail
    resolved: NormGap | None = None  # once they are equal again: how they last differed
    _tensors: tuple[TensorIndex | None, list[int]] = field(default=(None, []), repr=False)

    @property
    def is_exact(self) -> bool:
        return self.seen_at == self.step

    @property
    def replicas(self) -> list[Replica]:
        return list(chain.from_iterable(self.sides))

    @property
    def minority(self) -> set[int]:
        """The ranks outside the majority; none if there is no majority."""
        others = self.sides[1:] if majority(self.sides) else []
        return {replica.rank for side in others for replica in side}

    @cached_property
    def ranks(self) -> set[int]:
        """Those that differ: all of them if there is no majority."""
        everyone = {replica.rank for replica in self.replicas}
        return everyone if self.tie else self.minority or everyone

    def tensors_in(self, index: TensorIndex) -> list[int]:
        """Its replicas' numbers; none if one of them is gone."""
        if self._tensors[0] is not index:
            found = [index.find(replica.rank, replica.parameter) for replica in self.replicas]
            known = [tensor for tensor in found if tensor is not None]
            self._tensors = index, known if len(known) == len(found) else []
        return self._tensors[1]

    def gap(self, snapshots: Sequence[Snapshot] = ()) -> NormGap:
        """At the last of these snapshots that has all of its replicas, or else when it began."""
        step, norms = self.seen_at, [replica.norm for replica in self.replicas]
        for snapshot in reversed(snapshots):
            tensors = self.tensors_in(snapshot.tensors)
            if tensors and snapshot.step.number >= step and snapshot.present[tensors].all():
                step, norms = snapshot.step.number, snapshot.norms[tensors].tolist()
                break
        agreeing = len(majority(self.sides))
        return NormGap(step, norm_gap(norms[agreeing:], norms[:agreeing]), self.sides[0][0].name)


@dataclass(eq=False)
class ModelSplit:
    """The digests of some ranks' whole models have diverged, at a step without detail."""

    step: int
    last_equal_step: int
    sides: list[list[int]]  # of ranks
    equal_again_at: int | None = None  # if that came before any detail

    @property
    def ranks(self) -> set[int]:
        """Those that differ: all of them if there is no majority."""
        return set(chain.from_iterable(self.sides)).difference(majority(self.sides))


def partition(tensors: Iterable[int], values: NDArray[Any]) -> list[tuple[int, ...]]:
    """The tensors that share each value, the largest part first."""
    tensors = list(tensors)
    if len(own := values[tensors]) and (own == own[0]).all():
        return [tuple(tensors)]
    return sorted(map(tuple, group_by(tensors, values.item).values()), key=len, reverse=True)


def split_at_start(
    index: TensorIndex, history: History, tensors: Iterable[int], basis: Basis
) -> Split:
    """For replicas that were never equal."""
    sides = [
        [Replica(index.ranks[t], index[t], history.first_norms.item(t)) for t in part]
        for part in partition(tensors, history.first)
    ]
    return Split(0, -1, basis, False, sides)


class GroupArrays:
    """All replica groups as arrays, so that a step is checked without a loop over them."""

    def __init__(self, groups: list[ReplicaGroup], index: TensorIndex) -> None:
        self.groups = groups
        sizes = np.array([len(group.tensors) for group in groups], np.intp)
        self._tensors = np.fromiter(chain.from_iterable(g.tensors for g in groups), np.intp)
        self._starts = np.cumsum(sizes) - sizes
        self.diverged = np.array([group.split is not None for group in groups], bool)
        self.uncertain = np.array([not group.basis.is_certain for group in groups], bool)
        self.has_ties = any(group.tie for group in groups)
        ranks = np.split(index.rank_array[self._tensors], self._starts[1:])
        held = {(g.tie, own.tobytes()): own for g, own in zip(groups, ranks, strict=False)}
        self.rank_sets = {tuple(own.tolist()) for (tie, _), own in held.items() if not tie}
        self._holders = {tuple(own.tolist()) for own in held.values()}
        self._ranks = frozenset(chain.from_iterable(self._holders))

    def comparable(self, ranks: Iterable[int]) -> frozenset[int]:
        """Those of these ranks that share a group with another of them."""
        present = set(ranks)
        if self._ranks <= present:
            return self._ranks
        holders = ([rank for rank in own if rank in present] for own in self._holders)
        return frozenset(chain.from_iterable(own for own in holders if len(own) > 1))

    def bounds(self, values: NDArray[Any], present: NDArray[np.bool_]) -> tuple[Any, Any]:
        """The lowest and highest value in each group, among the tensors that are present."""
        values, present = values[self._tensors], present[self._tensors]
        top = np.iinfo(values.dtype).max
        lowest = np.minimum.reduceat(np.where(present, values, top), self._starts)
        return lowest, np.maximum.reduceat(values * present, self._starts)

    def all(self, truths: NDArray[np.bool_]) -> Any:
        """For each group, whether this holds of all of its tensors."""
        return np.logical_and.reduceat(truths[self._tensors], self._starts)
