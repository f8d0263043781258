"""Turns the measures of many tensors into marks and norm codes: in one call, with the C kernel."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..log import pack
from ..norm_codes import code_of
from .definition import Measures
from .dispatch import host_kernel
from .gradient_marks import NONE, mark


class Norms(NamedTuple):
    """Those at some positions, which have yet to be divided."""

    positions: array[int]  # typecode q
    values: array[float]  # typecode d, by position
    divisor: float = 1.0

    def each(self) -> Iterator[tuple[int, float]]:
        return ((at, self.values[at] / self.divisor) for at in self.positions)

    def at(self, positions: Iterable[int]) -> Norms:
        return Norms(array("q", positions), self.values, self.divisor)


def norms_from(by_position: dict[int, float], divisor: float = 1.0) -> Norms:
    values = array("d", bytes(8 * (max(by_position, default=0) + 1)))
    for position, norm in by_position.items():
        values[position] = norm
    return Norms(array("q", by_position), values, divisor)


def pack_codes(count: int, parts: Iterable[Norms]) -> str:
    """As `pack_norms`, of `count` positions. A later part replaces an earlier one."""
    codes, kernel = array("H", bytes(2 * count)), host_kernel().loaded
    for part in parts:
        if kernel:
            kernel.encode(*part, codes)
        else:
            for position, norm in part.each():
                codes[position] = code_of(norm)
    return pack(codes)


def mark_all(measures: Measures, present: bytes) -> array[int]:
    """`present` is 0 where there is no gradient."""
    if kernel := host_kernel().loaded:
        marks: array[int] = kernel.mark(measures, present)
        return marks
    each = zip(measures.digests, measures.norms, present)
    return array("H", [mark(digest, norm) if has else NONE for digest, norm, has in each])
