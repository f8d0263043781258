"""A few integers for each step of a long run, in little more memory than their entropy."""

import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

BLOCK_ROWS = 1024


class StepColumns:
    """The first column ascends. Past `max_rows`, the oldest rows are forgotten."""

    def __init__(self, width: int, max_rows: int) -> None:
        self._width, self._max_blocks = width, max_rows // BLOCK_ROWS
        self._firsts: list[int] = []  # of each block's first column, the open one's included
        self._blocks: list[bytes] = []
        self._open = array("q")

    def append(self, row: Sequence[int]) -> None:
        """A row with a number that does not fit in 64 bits is left out."""
        try:
            values = array("q", row)
        except OverflowError:
            return
        if not self._open:
            self._firsts.append(row[0])
        self._open += values
        if len(self._open) == BLOCK_ROWS * self._width:
            # Most columns count up or stay the same, so their differences compress to nothing.
            differences = np.diff(self._columns(len(self._blocks)), prepend=0)
            self._blocks.append(zlib.compress(differences.tobytes(), 1))
            self._open = array("q")
            if len(self._blocks) > self._max_blocks:
                del self._blocks[0], self._firsts[0]

    def blocks(self) -> Iterator[NDArray[np.int64]]:
        """All of its columns, some rows at a time."""
        return map(self._columns, range(len(self._firsts)))

    def between(self, after: float, until: float) -> NDArray[np.int64]:
        """The columns, where the first is above `after` and no more than `until`."""
        first, end = (bisect_right(self._firsts, edge) for edge in (after, until))
        parts = map(self._columns, range(max(first - 1, 0), end))
        columns = np.hstack([np.zeros((self._width, 0), np.int64), *parts])
        return columns[:, (after < columns[0]) & (columns[0] <= until)]

    def nearest(self, value: int) -> list[int] | None:
        """The last row that begins with `value` or less, or else the first row."""
        if not self._firsts:
            return None
        columns = self._columns(max(bisect_right(self._firsts, value) - 1, 0))
        return list(columns[:, max(bisect_right(columns[0], value) - 1, 0)].tolist())

    def _columns(self, block: int) -> NDArray[np.int64]:
        if block == len(self._blocks):
            return np.array(self._open, np.int64).reshape(-1, self._width).T
        differences = np.frombuffer(zlib.decompress(self._blocks[block]), np.int64)
        return differences.reshape(self._width, -1).cumsum(1)
