"""How far apart replicas are, as far as their norms show."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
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


def latest(sizes: Iterable[Size]) -> Size:
    """The largest at the last step that has any."""
    return max(sizes, key=lambda size: (size.step, size.gap))
