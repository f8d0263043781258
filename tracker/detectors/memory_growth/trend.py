"""Tells steady growth from warm-up, a jump, a buffer that has filled and one that is emptied."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

MAX_SAMPLES = 256
MIN_STEPS, MIN_SAMPLES = 48, 12
MIN_BYTES = 48 << 20  # allocators take and keep less than this for reasons of their own
PARTS = 5  # of the steps, each of which must add its share
MIN_PART, MIN_LAST_PART = 0.3, 0.6  # of the median part; a cache that levels off adds ever less
STARTS = 16  # that are tried


@dataclass(frozen=True)
class Growth:
    first_step: int
    last_step: int
    bytes: int
    per_step: float


class Series:
    """The bytes in use at some steps."""

    def __init__(self) -> None:
        self._samples: list[tuple[int, int]] = []

    def add(self, step: int, used: int) -> None:
        samples = self._samples
        samples.append((step, used))
        if len(samples) > MAX_SAMPLES:
            del samples[1 : MAX_SAMPLES // 2 : 2]
        vars(self).pop("growth", None)

    @cached_property
    def growth(self) -> Growth | None:
        """That which is still going on at the last sample."""
        samples = self._samples
        if len(samples) < MIN_SAMPLES or samples[-1][1] - min(n for _, n in samples) < MIN_BYTES:
            return None
        steps, used = np.array(samples, float).T
        # What was never given back: garbage collection and validations come and go above it.
        floor = np.minimum.accumulate(used[::-1])[::-1]
        latest = len(steps) - MIN_SAMPLES
        for start in np.unique(np.linspace(0, latest, STARTS).astype(int)):
            found = _steady(steps[start:], floor[start:])
            # A buffer that is filled and emptied by turns comes no higher than it has been.
            if found and used[-1] - used[: start + 1].max() >= max(MIN_BYTES, found.bytes / 2):
                return found if found.first_step > steps[0] else _from_step_one(found)
        return None


def _from_step_one(growth: Growth) -> Growth:
    return Growth(1, growth.last_step, growth.bytes, growth.per_step)


def _steady(steps: NDArray[np.float64], floor: NDArray[np.float64]) -> Growth | None:
    span = steps[-1] - steps[0]
    edges = np.linspace(steps[0], steps[-1], PARTS + 1)
    levels = np.interp(edges, steps, floor)
    parts = np.diff(levels)
    usual = float(np.median(parts))
    if span < MIN_STEPS or usual * PARTS < MIN_BYTES:
        return None
    if parts.min() < MIN_PART * usual or parts[-1] < MIN_LAST_PART * usual:
        return None
    per_step = usual * PARTS / span
    if _has_levelled(steps, floor, usual):
        return None
    # The first part may have begun level, or with a jump.
    first = max(steps[0], edges[1] - parts[0] / per_step)
    return Growth(round(first), int(steps[-1]), int(floor[-1] - floor[0]), per_step)


def _has_levelled(steps: NDArray[np.float64], floor: NDArray[np.float64], part: float) -> bool:
    """Whether it has stayed level for longer than it did between any two rises."""
    rises = steps[1:][np.diff((floor - floor[0]) // (part / 16)) > 0]
    longest = max((b - a for a, b in pairwise(rises)), default=0)
    return bool(steps[-1] - rises[-1] > 1.5 * longest)
