"""The cosines and sines that a sketch multiplies by, on one device."""

from __future__ import annotations

import math
import sys
from typing import Any

from .definition import FREQUENCIES, MODULUS

CACHE_BYTES = 4 << 20
# Column keys have the eight frequencies and 0. Row keys have those, then the eight times a width.
COLUMN_KEYS, ROW_KEYS = 9, 17
_ZERO, _FLAT = 8, 9

# Each component's (row key, column key), for a matrix and for a vector folded into rows.
_MATRIX = [
    *((k ^ 1, k) for k in range(8)),
    *((_FLAT + k, k) for k in range(4)),
    *((_ZERO, k) for k in range(3)),
    *((k, _ZERO) for k in range(3)),
]
_FOLDED = [*((_FLAT + k, k) for k in (*range(8), *range(4), *range(3))), *[(_ZERO, _ZERO)] * 3]


class Keys:
    def __init__(self, device: Any, dtype: Any) -> None:
        self.device, self.dtype = device, dtype
        self._frequencies = self._send([*FREQUENCIES, 0], sys.modules["torch"].int64)
        self.of_matrix = self._send(_selection(_MATRIX), dtype)
        self.of_folded = self._send(_selection(_FOLDED), dtype)
        self._cache: dict[tuple[int, int, int | None], Any] = {}
        self._cached_bytes = 0

    def span(self, start: int, length: int, width: int | None = None) -> Any:
        """Keys of consecutive columns, or of consecutive rows of a matrix that has this width."""
        keys = self._cache.get((start, length, width))
        if keys is None:
            indices = sys.modules["torch"].arange(start, start + length, device=self.device)
            keys = self.at(indices, width)
            size = keys.numel() * keys.element_size()
            if self._cached_bytes + size > CACHE_BYTES:
                self._cache.clear()
                self._cached_bytes = 0
            self._cache[start, length, width] = keys
            self._cached_bytes += size
        return keys

    def at(self, indices: Any, width: int | None = None) -> Any:
        torch = sys.modules["torch"]
        frequencies = self._frequencies
        if width is not None:
            frequencies = torch.cat([frequencies, frequencies[:_ZERO] * width & (MODULUS - 1)])
        # Whole turns are dropped in integers, so far indices are as precise as near ones.
        turns = (indices[:, None] * frequencies).bitwise_and_(MODULUS - 1)
        angles = turns.sub_(MODULUS // 2).to(self.dtype).mul_(2 * math.pi / MODULUS)
        return torch.cat([angles.cos(), angles.sin()], 1).neg_()

    def _send(self, values: Any, dtype: Any) -> Any:
        tensor = sys.modules["torch"].tensor(values, dtype=dtype, device="cpu")
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)


def _selection(components: list[tuple[int, int]]) -> list[list[float]]:
    """A matrix that turns the products of all row and column keys into the sum and components."""
    table = [[0.0] * (1 + 2 * len(components)) for _ in range(4 * ROW_KEYS * COLUMN_KEYS)]

    def product(row: int, column: int) -> list[float]:
        return table[row * 2 * COLUMN_KEYS + column]

    product(_ZERO, _ZERO)[0] = 1
    for index, (row, column) in enumerate(components):
        real, imaginary = 1 + 2 * index, 2 + 2 * index
        product(row, column)[real] = 1
        product(row + ROW_KEYS, column + COLUMN_KEYS)[real] = -1
        product(row, column + COLUMN_KEYS)[imaginary] = 1
        product(row + ROW_KEYS, column)[imaginary] = 1
    return table
