"""What a digest and a norm are. Digests are stored, so this definition never changes.

A tensor is read in logical, row-major order as signed integer words: one per element of up to four
bytes, two (low, then high) per eight bytes, and a complex number as its two parts. Word `i` lies in
column `i % BLOCK` of block `i // BLOCK`, and

    digest = sum(word[i] * column_key(i % BLOCK) * block_key(i // BLOCK))  mod 2**64

Keys are odd and words have at most 32 bits, so any change to one word changes the digest. So does a
swap within a block, whose column keys all differ. Any order of adding gives the same sum.

A tensor subclass with several inner tensors has the sum of their digests, each times an odd number
(1, 3, 5, ...), and the norm of the largest, which comes first.
"""

from __future__ import annotations

import functools
import math
import sys
import zlib
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..device.cuda import stream_of

BLOCK = 1024
MASK = 2**64 - 1
# Squares of float64 values can leave float64's range, so those are also summed at two other scales.
SCALES = (1.0, 2.0**-600, 2.0**600)
SMALLEST_SAFE_SUM = 1e-280


class Measures(NamedTuple):
    """A digest (typecode Q) and an L2 norm (typecode d) per tensor."""

    digests: array[int]
    norms: array[float]


def zeros(count: int) -> Measures:
    blank = bytes(8 * count)
    return Measures(array("Q", blank), array("d", blank))


def whole_digest(digests: array[int]) -> str:
    """One digest for a list of them."""
    return f"{zlib.crc32(digests):08x}{sum(digests) % 4294967291:08x}"


def block_keys(blocks: Any) -> Any:
    """SplitMix64 of an int64 tensor of block numbers, made odd."""
    keys = (blocks + 1) * _signed(0x9E3779B97F4A7C15)
    keys = _fold(keys, 30) * _signed(0xBF58476D1CE4E5B9)
    keys = _fold(keys, 27) * _signed(0x94D049BB133111EB)
    return _fold(keys, 31) | 1


def column_keys(device: Any) -> Any:
    """Signed 32-bit keys, which a processor multiplies fastest: the top of blocks -1024 to -1."""
    return _column_keys(device, stream_of(device))


@functools.cache
def _column_keys(device: Any, stream: int) -> Any:
    torch = sys.modules["torch"]
    return (block_keys(torch.arange(-BLOCK, 0, device=device)) >> 32) | 1


def norm_of(squares: Sequence[float]) -> float:
    """The norm, from the sum of squares at the first of the `SCALES` or at each of them."""
    chosen = 0
    if len(squares) > 1:
        chosen = 1 if squares[0] == math.inf else 2 if squares[0] < SMALLEST_SAFE_SUM else 0
    root = math.sqrt(abs(squares[chosen]))  # a faulty device may leave any bits there
    return min(root / SCALES[chosen], sys.float_info.max) if math.isfinite(root) else root


def word_dtype(dtype: Any) -> Any:
    torch = sys.modules["torch"]
    return {1: torch.int8, 2: torch.int16}.get(dtype.itemsize, torch.int32)


@functools.cache
def value_dtype(dtype: Any) -> Any:
    """The real dtype whose values make the norm. Packed and raw bits count as integers."""
    torch = sys.modules["torch"]
    if dtype.is_complex:
        return {4: torch.float16, 8: torch.float32, 16: torch.float64}[dtype.itemsize]
    if dtype is torch.bool:
        return torch.uint8
    try:
        torch.zeros(1, dtype=word_dtype(dtype), device="cpu").repeat(8).view(dtype).double()
    except RuntimeError:
        return word_dtype(dtype)
    return dtype


def _signed(number: int) -> int:
    return number - 2**64 if number >> 63 else number


def _fold(keys: Any, shift: int) -> Any:
    return keys ^ ((keys >> shift) & (MASK >> shift))
