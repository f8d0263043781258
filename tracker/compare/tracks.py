"""Follows a pair of parameters over the steps: how far its gradients and its updates are apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tracker.compare.matching import Pair
from tracker.compare.pieces import GRADIENTS, WEIGHTS
from tracker.compare.sketch import Flags, Floats, Sketch, distance, ratio

_FEWEST_VALUES = 8
_ALIGNED = 5  # a factor explains a gap if removing it shrinks the gap this many times


@dataclass(frozen=True)
class Gaps:
    """One quantity of one parameter. Arrays are by copy and step, NaN where nothing was seen."""

    gaps: Floats
    ratios: Floats
    is_multiple: Flags
    sizes: Floats  # the reference's, by step

    @classmethod
    def between(cls, sides: Sequence[tuple[Sketch, Sketch]]) -> Self:
        gaps, ratios, multiples, sizes = [], [], [], []
        for ours, theirs in sides:
            size = np.where(ours.seen, ours.magnitude(), np.nan)
            gap, factor = distance(ours, theirs), ratio(ours, theirs)
            gap = np.where(np.isfinite(gap), gap, np.inf)
            gaps.append(np.where(theirs.seen & np.isfinite(size), gap, np.nan))
            ratios.append(factor)
            aligned = distance(ours.times(factor), theirs) * _ALIGNED < gap
            multiples.append(aligned & (_can_be_multiple(ours) | (factor == 0)))
            sizes.append(size)
        return cls(np.array(gaps), np.array(ratios), np.array(multiples), np.fmax.reduce(sizes))

    @property
    def worst(self) -> Floats:
        worst: Floats = np.fmax.reduce(self.gaps)
        return worst

    def worst_copy(self, at: int) -> int:
        return int(np.nan_to_num(self.gaps[:, at], nan=-1).argmax())

    def ratio(self, at: int) -> float:
        return float(self.ratios[self.worst_copy(at), at])

    @cached_property
    def all_multiples(self) -> Flags:
        """By step, whether the copy that is furthest off is a multiple of the reference's."""
        steps = range(self.gaps.shape[1])
        return np.array([self.is_multiple[self.worst_copy(at), at] for at in steps])


@dataclass(frozen=True, eq=False)
class Track:
    pair: Pair
    label: str
    weights: Gaps
    gradients: Gaps
    updates: Gaps

    @classmethod
    def follow(cls, pair: Pair, label: str, steps: Sequence[int], scale: float) -> Self:
        """`scale` takes the candidate's gradients to the reference's convention."""
        sides = [(ours, copy.sketch) for ours, copy in pair.fit.pairs]
        weights = [(ours[WEIGHTS], theirs[WEIGHTS]) for ours, theirs in sides]
        if pair.fit.hides_weights:
            weights = [(ours, theirs.only(np.False_)) for ours, theirs in weights]
        follows = np.diff(steps, prepend=0) == 1
        return cls(
            pair,
            label,
            Gaps.between(weights),
            Gaps.between([(a[GRADIENTS], b[GRADIENTS].times(scale)) for a, b in sides]),
            Gaps.between([(_changes(a, follows), _changes(b, follows)) for a, b in weights]),
        )

    @property
    def sketch(self) -> Sketch:
        """The reference's."""
        return self.pair.fit.pairs[0][0]

    @property
    def can_be_multiple(self) -> bool:
        return _can_be_multiple(self.sketch)

    @property
    def was_compared(self) -> bool:
        return not (np.isnan(self.gradients.worst).all() and np.isnan(self.updates.worst).all())

    def ranks_beyond(self, gaps: Gaps, at: int, limit: float) -> set[int]:
        copies = zip(self.pair.fit.pairs, gaps.gaps[:, at], strict=True)
        return {rank for (_, copy), gap in copies if gap > limit for rank in copy.ranks}


def _can_be_multiple(sketch: Sketch) -> bool:
    """Few values, or sums alone, can be a multiple of others by chance."""
    sums = sketch.valid.sum() > 1 and 1 not in sketch.shape
    return sketch.size >= _FEWEST_VALUES and bool(sketch.sees_order or sums)


def _changes(weights: Sketch, follows: Flags) -> Sketch:
    before = np.maximum(np.arange(len(follows)) - 1, 0)
    return (weights - weights[before]).only(follows)


def tracks_of(pairs: Sequence[Pair], steps: Sequence[int], scale: float = 1) -> list[Track]:
    """Each has a label of its own, though several may share a parameter of the reference."""
    tracks: dict[str, Track] = {}
    for pair in pairs:
        name, other = "+".join(pair.reference.names), pair.candidate
        labels = (name, f"{name} ({other.parameter.model} {other.name}, rank {min(other.ranks)})")
        label = labels[name in tracks]
        tracks[label] = Track.follow(pair, label, steps, scale)
    return list(tracks.values())
