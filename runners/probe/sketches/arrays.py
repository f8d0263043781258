"""Sketches NumPy arrays, for a job that has no torch. The sketches are those of `definition`."""

from __future__ import annotations

import functools
import math
import sys
from array import array
from collections.abc import Iterable
from typing import Any

from ..log import pack
from .definition import COMPONENTS, MODULUS, frequencies, matrix_shape

ROWS, COLUMNS = 512, 2048  # of a tile, which bounds the scratch memory


def sketch_arrays(arrays: Iterable[tuple[int, Any]]) -> str:
    """Packed records of arrays, each with its position."""
    records = array("f")
    with sys.modules["numpy"].errstate(all="ignore"):  # the job may have made NaNs an error
        for position, values in arrays:
            records.append(position)
            records.frombytes(_sketch(values.reshape(matrix_shape(values.shape))).tobytes())
    return pack(records)


def _sketch(matrix: Any) -> Any:
    numpy, (rows, columns) = sys.modules["numpy"], matrix.shape
    of_rows, of_columns = zip(*frequencies(columns))
    squares, total, components = 0.0, 0.0, numpy.zeros(COMPONENTS, "c16")
    for left in range(0, columns, COLUMNS):
        for top in range(0, rows, ROWS):
            tile = matrix[top : top + ROWS, left : left + COLUMNS].astype("f8")
            # As pairs of reals, which spares the tile a copy in complex numbers.
            by_rows = (tile @ _keys(left, tile.shape[1], of_columns).view("f8")).view("c16")
            components += (by_rows * _keys(top, len(tile), of_rows)).sum(0)
            squares, total = squares + numpy.vdot(tile, tile), total + tile.sum()
    return numpy.array([math.sqrt(squares), total, *components.view("f8")]).astype("f4")


@functools.lru_cache(maxsize=16)
def _keys(start: int, length: int, rates: tuple[int, ...]) -> Any:
    numpy = sys.modules["numpy"]
    # Whole turns are dropped in integers, so far indices are as precise as near ones.
    turns = numpy.outer(numpy.arange(start, start + length, dtype="i8"), rates) % MODULUS
    return numpy.exp(turns * (2j * math.pi / MODULUS))
