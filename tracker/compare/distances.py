"""How far apart two runs are at each step: in weights, gradients, updates and loss."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tracker.compare.matching import Pair
from tracker.compare.parameters import last_stage
from tracker.compare.recording import Precision, Recording
from tracker.compare.shards import GRADIENTS, STATES, WEIGHTS
from tracker.compare.sketch import Flags, Floats, Sketch, distance, ratio

_ALIGNED = 5  # a factor explains a gap if removing it shrinks the gap this many times
_NEAR = 0.03  # of a loss, to a round multiple of the other run's
# A jump out of rounding error: this much of the loss, and this many times any gap before it.
_JUMP, _KINKED_JUMP, _SUDDEN = 1e-3, 1e-2, 300


@dataclass(frozen=True)
class Distances:
    """One quantity of one parameter. Arrays are by replica and step, NaN where nothing was seen."""

    gaps: Floats  # the norm of the difference
    ratios: Floats  # the candidate over the reference
    residuals: Floats  # what is left of the gap once that factor is taken out
    is_multiple: Flags
    sizes: Floats  # the reference's, by step

    @classmethod
    def between(cls, sides: Sequence[tuple[Sketch, Sketch]], replicas: list[int]) -> Self:
        """`replicas` gives each one's position among the `sides`."""
        gaps, ratios, residuals, multiples, sizes = [], [], [], [], []
        for ours, theirs in sides:
            size = np.where(ours.seen, ours.magnitude(), np.nan)
            gap, factor = distance(ours, theirs), ratio(ours, theirs)
            gap = np.where(np.isfinite(gap), gap, np.inf)
            gaps.append(np.where(theirs.seen & np.isfinite(size), gap, np.nan))
            ratios.append(factor)
            residuals.append(distance(ours.times(factor), theirs))
            aligned = residuals[-1] * _ALIGNED < gap
            multiples.append(aligned & (ours.can_be_multiple | (factor == 0)))
            sizes.append(size)
        return cls(
            gaps=np.array(gaps)[replicas],
            ratios=np.array(ratios)[replicas],
            residuals=np.array(residuals)[replicas],
            is_multiple=np.array(multiples)[replicas],
            sizes=np.fmax.reduce(sizes),
        )

    @property
    def worst(self) -> Floats:
        worst: Floats = np.fmax.reduce(self.gaps)
        return worst

    def worst_replica(self, at: int) -> int:
        return int(np.nan_to_num(self.gaps[:, at], nan=-1).argmax())

    def ratio(self, at: int) -> float:
        return float(self.ratios[self.worst_replica(at), at])

    @cached_property
    def all_multiples(self) -> Flags:
        """By step, whether the replica that is furthest off is a multiple of the reference's."""
        steps = range(self.gaps.shape[1])
        return np.array([self.is_multiple[self.worst_replica(at), at] for at in steps])


@dataclass(frozen=True, eq=False)
class ComparedParam:
    pair: Pair
    label: str  # its own, though several may share a parameter of the reference
    weights: Distances
    gradients: Distances
    updates: Distances
    moments: dict[str, Distances]  # by their key in the optimizer's state

    @property
    def sketch(self) -> Sketch:
        """The reference's."""
        return self.pair.alignment.pairs[0][0]

    @property
    def stored_dtypes(self) -> list[str]:
        """Of the weights that were sketched in each run."""
        rows = self.pair.reference.row, self.pair.candidate.row
        return [row.master_dtype or row.dtype for row in rows]

    @property
    def was_compared(self) -> bool:
        return not (np.isnan(self.gradients.worst).all() and np.isnan(self.updates.worst).all())

    def ranks_beyond(self, gaps: Distances, at: int, limit: float) -> set[int]:
        replicas = zip(self.pair.alignment.pairs, gaps.gaps[:, at], strict=True)
        return {rank for (_, replica), gap in replicas if gap > limit for rank in replica.ranks}


def _changes(weights: Sketch, follows: Flags) -> Sketch:
    before = np.maximum(np.arange(len(follows)) - 1, 0)
    return (weights - weights[before]).only(follows)


def _distinct(sides: list[tuple[Sketch, Sketch]]) -> tuple[list[tuple[Sketch, Sketch]], list[int]]:
    """Most replicas are equal to the bit. Those that differ, and which of them each one is."""
    found: dict[object, tuple[int, tuple[Sketch, Sketch]]] = {}
    replicas = []
    for both in sides:
        arrays = (array for one in both for array in (one.values, one.squares, one.seen, one.valid))
        key = both[0].shape, both[1].shape, *(array.tobytes() for array in arrays)
        replicas.append(found.setdefault(key, (len(found), both))[0])
    return [both for _, both in found.values()], replicas


def compare_parameters(
    pairs: Sequence[Pair], steps: Sequence[int], scale: float = 1, states: Sequence[str] = ()
) -> list[ComparedParam]:
    """`scale` takes the candidate's gradients to the reference's convention."""
    follows = np.diff(steps, prepend=steps[:1]) == 1
    params: dict[str, ComparedParam] = {}
    for pair in pairs:
        name, other = "+".join(pair.reference.names), pair.candidate
        if name in params:
            name += f" ({other.row.model} {other.name}, rank {min(other.ranks)})"
        sides, replicas = _distinct([(ours, one.sketch) for ours, one in pair.alignment.pairs])
        weights = [(ours[WEIGHTS], theirs[WEIGHTS]) for ours, theirs in sides]
        if pair.alignment.hides_weights:
            weights = [(ours, theirs.only(np.False_)) for ours, theirs in weights]
        gradients = [(ours[GRADIENTS], theirs[GRADIENTS].times(scale)) for ours, theirs in sides]
        updates = [(_changes(ours, follows), _changes(theirs, follows)) for ours, theirs in weights]
        distances = (
            Distances.between(weights, replicas),
            Distances.between(gradients, replicas),
            Distances.between(updates, replicas),
        )
        moments = {
            key: Distances.between(
                [(ours[at], theirs[at].times(scale)) for ours, theirs in sides], replicas
            )
            for at, key in enumerate(states, STATES)
        }
        params[name] = ComparedParam(pair, name, *distances, moments)
    return list(params.values())


@dataclass(frozen=True)
class Losses:
    reference: dict[int, float]
    candidate: dict[int, float]  # divided by `factor`
    factor: float

    @classmethod
    def of(cls, reference: Recording, candidate: Recording, pairs: Sequence[Pair]) -> Self:
        """A script may divide its loss by the ranks or the micro-batches, or scale it by hand.

        Other initial weights give another loss, and a round ratio is then mere chance.
        """
        ours = _curve(reference, last_stage([pair.reference for pair in pairs]))
        theirs = _curve(candidate, last_stage([pair.candidate for pair in pairs]))
        factor = 1.0
        step = min(ours.keys() & theirs.keys(), default=None)
        if step is not None and pairs and (candidate.start or all(p.starts_equal for p in pairs)):
            seen = theirs[step] / ours[step] if ours[step] else 1
            shares = {a / b for a in candidate.divisors for b in reference.divisors}
            options = {*shares, *(1 / n for n in shares), *(2.0**n for n in range(-24, 25))}
            nearest = min(options, key=lambda option: abs(seen / option - 1))
            factor = nearest if abs(seen / nearest - 1) < _NEAR else 1.0
        return cls(ours, {step: loss / factor for step, loss in theirs.items()}, factor)

    def gap(self, step: int) -> float | None:
        """Relative, but not to a loss that has fallen to nearly nothing."""
        if step not in self.reference or step not in self.candidate:
            return None
        ours, theirs = self.reference[step], self.candidate[step]
        if not math.isfinite(ours):
            return None
        size = max(abs(ours), abs(next(iter(self.reference.values()))) / 10)
        return abs(theirs - ours) / (size or 1) if math.isfinite(theirs) else math.inf

    def first_jump(self, precision: Precision) -> int | None:
        """The first step at which the losses diverge too suddenly for rounding."""
        largest, least = 0.0, max(_KINKED_JUMP if precision.kinks else _JUMP, precision.tolerance)
        for step in self.reference:
            if (gap := self.gap(step)) is not None:
                if step - 1 in self.reference and gap > max(least, _SUDDEN * largest):
                    return step
                largest = max(largest, gap)
        return None


def _curve(run: Recording, last_stage: Collection[int]) -> dict[int, float]:
    """The mean over ranks. An earlier stage may start its backward pass from a stand-in."""
    logs = [log for rank, log in run.ranks.items() if rank in last_stage]
    if not any(event.loss is not None for log in logs for event in log.curve.values()):
        logs = list(run.ranks.values())
    found: dict[int, list[float]] = {}
    for log in logs:
        for step, event in log.curve.items():
            if event.loss is not None:
                found.setdefault(step, []).append(event.loss)
    return {step: sum(found[step]) / len(found[step]) for step in sorted(found)}
