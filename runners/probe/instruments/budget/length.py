"""Thins a long run where that hides no divergence: its steps keep what would show one."""

from __future__ import annotations

import math
import sys
from array import array
from collections.abc import Sequence

from ...checksums.gradient_marks import REAL
from ...events import ParameterRow
from ...log import pack
from ...models.placement import Placements
from ..replicas import readings
from .strides import detail_bytes

# A run is long from the first power of two at which it has both: steps, and all the ranks' detail.
LONG_STEPS, LONG_BYTES = 512, 128e6
FIRST_STRIDE, LAST_STRIDE = 16, 256
NEW_ROWS_STEPS = 64  # stay whole after the parameters have changed

_LOW = 0 if sys.byteorder == "little" else 1
_KIND_BY_LOW_BYTE = bytes(min(value, REAL) for value in range(256))
_KIND_BY_HIGH_BYTE = bytes(REAL if value else 0 for value in range(256))


class LengthStride:
    """It doubles as the run's length does, at the same steps on every rank."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._rows: Sequence[ParameterRow] | None = None
        self._long_from = self._whole_through = 0
        self.replicas: int | None = None  # of each shard; 0 if they differ, None until it matters

    def at(self, number: int, rows: Sequence[ParameterRow], placements: Placements) -> int:
        if rows is not self._rows:
            self._rows, self.replicas, self._whole_through = rows, None, number + NEW_ROWS_STEPS
            steps = max(LONG_STEPS, LONG_BYTES / self._world_size / detail_bytes(len(rows)))
            self._long_from = 1 << math.ceil(math.log2(steps))
        if number < self._long_from or number <= self._whole_through:
            return 1
        if self.replicas is None:
            self.replicas = _replicas(rows, placements.groups, self._world_size)
        doublings = number.bit_length() - self._long_from.bit_length()
        # A reading of the replicas' optimizer state is judged with their weights at that step.
        last = readings.MAX_STRIDE if self.replicas > 1 else LAST_STRIDE
        return min(FIRST_STRIDE << doublings, last) if self.replicas else 1


def _replicas(rows: Sequence[ParameterRow], groups: list[list[int]], world_size: int) -> int:
    """How many ranks hold all that this one does, or 0 if some may hold only a part of it.

    Only in the first case does the digest of all its weights tell whether its replicas agree.
    """
    if not rows or (world_size > 1 and not groups):
        return 0
    if any(row.tied or row.local for row in rows):
        return 0
    # With no optimizer here, the ranks may each update a share and exchange them after the step.
    if world_size > 1 and any(row.trainable and row.optimizer is None for row in rows):
        return 0
    axes, *others = set(map(_axes, rows))
    if others or math.prod(len(groups[group]) for group in dict(axes)) != world_size:
        return 0
    return math.prod(len(groups[group]) for group, is_replicated in axes if is_replicated)


def _axes(row: ParameterRow) -> frozenset[tuple[int, bool]]:
    """Each group of ranks that it is declared over, and whether they replicate it."""
    axes = {(axis.ranks, axis.placement == "replicate") for axis in row.mesh}
    return frozenset(axes if row.ddp is None else axes | {(row.ddp, True)})


class MarkChanges:
    """Finds the steps at which a gradient has come, gone, or become zero or not finite."""

    def __init__(self) -> None:
        self._kinds: dict[int, tuple[int, int]] = {}  # of the last two steps, by their numbers

    def packed(self, number: int, is_whole: bool, marks: array[int]) -> str | None:
        """None for a step that can do without. Each optimizer of a step may ask."""
        raw = marks.tobytes()
        low = int.from_bytes(raw[_LOW::2].translate(_KIND_BY_LOW_BYTE), "little")
        high = int.from_bytes(raw[1 - _LOW :: 2].translate(_KIND_BY_HIGH_BYTE), "little")
        kinds, before = (len(marks), low | high), self._kinds.get(number - 1)
        self._kinds = {number - 1: before, number: kinds} if before else {number: kinds}
        return pack(marks) if is_whole or kinds != before else None
