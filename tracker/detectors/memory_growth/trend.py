"""Tells steady growth from warm-up, a jump, a buffer that has filled and one that is emptied."""

from bisect import bisect
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

MAX_SAMPLES = 256
MIN_STEPS, MIN_SAMPLES = 48, 12
MIN_BYTES = 48 << 20  # allocators take and keep less than this for reasons of their own
PARTS = 5  # of the steps, each of which must add its share
MIN_PART, MIN_LAST_PART = 0.3, 0.6  # of the median part
SLOWING = 0.9  # of the part before, in every part: a cache that levels off adds ever less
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
        if len(samples) < MIN_SAMPLES:
            return None
        # Most series are level, which their last part shows at little cost.
        last_part = samples[max(0, bisect(samples, (samples[-1][0] * (1 - 1 / PARTS),)) - 1) :]
        if samples[-1][1] - min(n for _, n in last_part) < MIN_LAST_PART * MIN_BYTES / PARTS:
            return None
        steps, used = np.array(samples, float).T
        # What was never given back: garbage collection and validations come and go above it.
        floor = np.minimum.accumulate(used[::-1])[::-1]
        latest = len(steps) - MIN_SAMPLES
        for start in np.unique(np.linspace(0, latest, STARTS).astype(int)):
            if _is_slowing(_parts(steps[start:], floor[start:])):
                return None  # though its last stretch, taken alone, looks straight
            found = _steady(steps[start:], floor[start:])
            # A buffer that is filled and emptied by turns comes no higher than it has been.
            if found and used[-1] - used[: start + 1].max() >= max(MIN_BYTES, found.bytes / 2):
                return found
        return None


def _parts(steps: NDArray[np.float64], floor: NDArray[np.float64]) -> NDArray[np.float64]:
    """The growth in each of some equal stretches of the steps."""
    return np.diff(np.interp(np.linspace(steps[0], steps[-1], PARTS + 1), steps, floor))


def _is_slowing(parts: NDArray[np.float64]) -> bool:
    return bool((parts[1:] < SLOWING * parts[:-1]).all())


def _steady(steps: NDArray[np.float64], floor: NDArray[np.float64]) -> Growth | None:
    span = steps[-1] - steps[0]
    parts = _parts(steps, floor)
    usual = float(np.median(parts))
    if span < MIN_STEPS or usual * PARTS < MIN_BYTES:
        return None
    if parts.min() < MIN_PART * usual or parts[-1] < MIN_LAST_PART * usual:
        return None
    per_step = usual * PARTS / span
    if _has_levelled(steps, floor, usual):
        return None
    # The first part may have begun level, or with a jump.
    first = max(steps[0], steps[0] + span / PARTS - parts[0] / per_step)
    return Growth(round(first), int(steps[-1]), int(floor[-1] - floor[0]), per_step)


def _has_levelled(steps: NDArray[np.float64], floor: NDArray[np.float64], part: float) -> bool:
    """Whether it has stayed level for longer than it did between any two rises."""
    rises = steps[1:][np.diff((floor - floor[0]) // (part / 16)) > 0]
    longest = max((b - a for a, b in pairwise(rises)), default=0)
    return bool(steps[-1] - rises[-1] > 1.5 * longest)
