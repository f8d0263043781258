"""Measures NumPy arrays, for a job that has no torch. The digests are those of `definition`."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Sequence
from typing import Any

from ..log import warn
from .c_kernel import KINDS, CKernelLoader, agree, measure_table, table_row
from .definition import BLOCK, MASK, SCALES, Measures, block_keys, norm_of

PIECE = 256 * BLOCK  # values at a time, which bounds the scratch memory

Values = tuple[Any, str]  # a flat, contiguous array and its kind; bfloat16 comes as 16-bit integers


def measure_arrays(arrays: Sequence[Values]) -> Measures:
    library = _KERNEL.get()
    return _with_kernel(library, arrays) if library else _with_numpy(arrays)


class _ArrayKernel(CKernelLoader):
    def _checked(self, loaded: Any) -> Any:
        values = (sys.modules["numpy"].arange(2 * BLOCK + 5) * 7919 % 251) / 3
        samples = [(values.astype(kind.replace("bfloat", "int")), kind) for kind in KINDS]
        if agree(_with_kernel(loaded, samples), _with_numpy(samples)):
            return loaded
        warn("the C checksum kernel disagrees with NumPy, so the slower NumPy path is used.")
        return None


_KERNEL = _ArrayKernel()


def _with_kernel(library: Any, arrays: Sequence[Values]) -> Measures:
    table = b"".join(table_row(kind, values.shape) for values, kind in arrays)
    addresses = array("Q", [values.ctypes.data for values, _ in arrays])
    return measure_table(library, table, array("q", range(len(arrays))), len(arrays), addresses)


def _with_numpy(arrays: Sequence[Values]) -> Measures:
    with sys.modules["numpy"].errstate(all="ignore"):  # the job may have made NaNs an error
        return Measures(
            array("Q", (_digest(values) for values, _ in arrays)),
            array("d", (_norm(values, kind) for values, kind in arrays)),
        )


def _digest(values: Any) -> int:
    numpy = sys.modules["numpy"]
    words = values.view(f"i{min(values.itemsize, 4)}")
    columns = (block_keys(numpy.arange(-BLOCK, 0, dtype="i8")) >> 32) | 1
    digest = 0
    for start in range(0, len(words), PIECE):
        piece = words[start : start + PIECE].astype("i8")
        blocks = numpy.pad(piece, (0, -len(piece) % BLOCK)).reshape(-1, BLOCK)
        keys = block_keys(numpy.arange(len(blocks), dtype="i8") + start // BLOCK)
        digest += int((blocks @ columns) @ keys)
    return digest & MASK


def _norm(values: Any, kind: str) -> float:
    squares = dict.fromkeys(SCALES if kind == "float64" else SCALES[:1], 0.0)
    for start in range(0, len(values), PIECE):
        piece = values[start : start + PIECE]
        if kind == "bfloat16":
            piece = (piece.astype("i4") << 16).view("f4")
        for scale in squares:
            squares[scale] += float(((piece.astype("f8") * scale) ** 2).sum())
    return norm_of(list(squares.values()))
