"""What a sketch is. Sketches are stored, so this definition never changes.

A tensor is read as a matrix W. A component of its sketch is

    sum(W[i, j] * exp(2 * pi * 1j * (a * i + b * j) / MODULUS))

for a row frequency a and a column frequency b. Indices are the shard's own. Moving a shard only
turns each component by a known angle, so a comparison can work out afterwards where it belongs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

MODULUS = 2**31
# Well apart, and near no simple fraction of a turn, so that no likely offset goes unnoticed.
FREQUENCIES = tuple(
    int((slot + math.sqrt(prime) % 1) / 19 * MODULUS) | 1
    for slot, prime in zip((3, 7, 1, 5, 8, 2, 6, 4), (2, 3, 5, 7, 11, 13, 17, 19))
)

# The complex components, in four families:
GRID = slice(0, 8)  # (f[k ^ 1], f[k]); transposing swaps neighbours
FLAT = slice(8, 12)  # (f[k] * columns, f[k]); follows the flat index, whatever the shape
COLUMN_SUMS = slice(12, 15)  # (0, f[k]); blind to the order of rows
ROW_SUMS = slice(15, 18)  # (f[k], 0); blind to the order of columns
COMPONENTS = 18

# A stored record is float32: a position, the L2 norm, the sum, then (real, imaginary) pairs.
RECORD = 3 + 2 * COMPONENTS

SAMPLE_MODULUS = 2**48  # sums of data add up modulo this
INPUT = "(input)"  # stands among the names of modules for what the outermost one was given


def row_axes(shape: Sequence[int]) -> int:
    """Up to three axes, the last gives the columns; beyond that, the first gives the rows."""
    return 1 if len(shape) > 3 else max(len(shape) - 1, 0)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    split = row_axes(shape)
    return math.prod(shape[:split]), math.prod(shape[split:])


def frequencies(columns: int) -> list[tuple[int, int]]:
    """The (row, column) frequencies of each component, for a matrix this wide."""
    return [
        *((FREQUENCIES[k ^ 1], FREQUENCIES[k]) for k in range(8)),
        *((f * columns % MODULUS, f) for f in FREQUENCIES[:4]),
        *((0, f) for f in FREQUENCIES[:3]),
        *((f, 0) for f in FREQUENCIES[:3]),
    ]


def rates_of_components() -> list[tuple[int, int, int]]:
    """For any width: a row frequency, what each column of width adds to it, and a column's."""
    pairs = zip(frequencies(0), frequencies(1))
    return [(by_row, wider - by_row, by_column) for (by_row, by_column), (wider, _) in pairs]
