"""Counts a tensor's finite values into bins, in bounded memory and with no wait for its device."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..checksums.portable import cut
from .readback import fetch

BINS = 64
PIECE = 1 << 20  # values at a time


class Histogram(NamedTuple):
    edges: list[float]
    counts: list[int | float]


def histogram(tensor: Any) -> Any:
    """Of a dense, floating tensor that has values; None if none is finite. It may be `Late`."""
    torch, inf = sys.modules["torch"], math.inf
    low = torch.stack([own.nan_to_num(inf, inf, inf).min() for own in _pieces(tensor)]).min()
    high = torch.stack([own.nan_to_num(-inf, -inf, -inf).max() for own in _pieces(tensor)]).max()
    # Halved, so that the range cannot overflow. Where it is empty, all go into the first bin.
    start, width = low / 2, (high / 2 - low / 2).nan_to_num(1, 1, 1)
    width = torch.where(width > 0, width, 1)
    counts = 0
    for values in _pieces(tensor):
        bins = (values / 2).sub_(start).div_(width).mul_(BINS).clamp_(max=BINS - 1)
        counts += _count(torch.where(values.isfinite(), bins, BINS).to(torch.uint8))
    return fetch(_arrived, low, high, counts)


def _pieces(tensor: Any) -> Iterator[Any]:
    for piece in cut(tensor, PIECE):
        yield piece.reshape(-1) if piece.element_size() >= 4 else piece.reshape(-1).float()


def _count(bins: Any) -> Any:
    return bins.bincount(minlength=BINS)[:BINS] if bins.is_cpu else _count_by_sorting(bins)


def _count_by_sorting(bins: Any) -> Any:
    """On a GPU `bincount` waits, and `histc` is refused where the job asks for determinism."""
    torch = sys.modules["torch"]
    edges = torch.arange(BINS + 1, dtype=torch.uint8, device=bins.device)
    return torch.searchsorted(bins.sort().values, edges).diff()


def _arrived(low: Any, high: Any, counts: Any) -> Histogram | None:
    low, high, counts = float(low), float(high), counts.tolist()
    if not low <= high:
        return None
    if low == high:
        margin = max(0.5, math.ulp(low))
        return Histogram([low - margin, high + margin], counts[:1])
    shares = (edge / BINS for edge in range(BINS + 1))
    return Histogram([low * (1 - share) + high * share for share in shares], counts)
