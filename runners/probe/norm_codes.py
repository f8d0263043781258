"""A norm in 16 bits, on a logarithmic scale. Codes are stored, so this definition never changes.

Rounding is at most 0.07%. The scale ends at 5e-20 and 1.8e19, about where a norm's square leaves
float32, and a norm beyond an end is stored as that end.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

from .log import pack, unpack

ABSENT, ZERO, NON_FINITE, LOWEST, HIGHEST = 0, 1, 2, 3, 65535
ONE, PER_DOUBLING = 32768, 512


def pack_norms(norms: Sequence[float | None]) -> str:
    return pack(array("H", map(code_of, norms)))


def unpack_norms(packed: str) -> list[float | None]:
    """NaN stands for any norm that is not finite."""
    special = {ABSENT: None, ZERO: 0.0, NON_FINITE: math.nan}
    codes = unpack("H", packed)
    return [special.get(code, 2 ** ((code - ONE) / PER_DOUBLING)) for code in codes]


def code_of(norm: float | None) -> int:
    if not norm:
        return ABSENT if norm is None else ZERO
    if not math.isfinite(norm):
        return NON_FINITE
    return min(max(int(math.log2(abs(norm)) * PER_DOUBLING + (ONE + 0.5)), LOWEST), HIGHEST)
