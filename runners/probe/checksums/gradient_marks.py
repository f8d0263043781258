"""A gradient in 16 bits: enough to tell whether ranks agree on it, and whether it is real."""

from __future__ import annotations

import math

NONE, ZERO, NON_FINITE, REAL = 0, 1, 2, 3  # a mark from REAL up is part of the digest
_PRIME = 65521


def mark(digest: int, norm: float) -> int:
    if not norm:
        return ZERO
    return REAL + digest % _PRIME if math.isfinite(norm) else NON_FINITE
