"""Sketches flat ranges of a tensor as the whole tensor with zeros elsewhere, copying nothing.

A range of a matrix is at most three blocks: the end of a row, whole rows, and the start of a row.
Each is sketched where it lies in memory, and moved to its place on the host.
"""

from __future__ import annotations

import cmath
import functools
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..device.readback import fetch_number, then
from ..log import pack, unpack
from .definition import COMPONENTS, MODULUS, RECORD, frequencies, matrix_shape
from .kernel import sketch


class Range(NamedTuple):
    position: int  # several ranges may share one, if they do not overlap
    shape: Sequence[int]  # of the whole
    start: int
    values: Any  # a plain tensor


def sketch_ranges(ranges: Iterable[Range], divisor: Any = None) -> Any:
    """A packed record for each position, or a `Late` of them."""
    blocks: dict[int, Any] = {}
    places: list[tuple[int, int, int]] = []
    for own in ranges:
        columns = matrix_shape(own.shape)[1]
        for start, block in _blocks(own, columns):
            blocks[len(places)] = block
            places.append((own.position, columns, start))
    if not blocks:
        return ""
    divisor = 1.0 if divisor is None else fetch_number(divisor)
    return then(functools.partial(_assembled, places), sketch(blocks), divisor)


def _blocks(own: Range, columns: int) -> Iterator[tuple[int, Any]]:
    """Each with the flat index of its first value."""
    if list(own.values.shape) == list(own.shape):  # and perhaps not contiguous
        yield 0, own.values
        return
    flat = own.values.reshape(-1)
    head = min(-own.start % columns, len(flat))
    tail = len(flat) - (len(flat) - head) % columns
    for first, last in ((0, head), (head, tail), (tail, len(flat))):
        if first < last:
            yield own.start + first, flat[first:last].view(-1, min(columns, last - first))


def _assembled(places: list[tuple[int, int, int]], packed: str, divisor: float) -> str:
    stored = unpack("f", packed)
    totals: dict[int, tuple[float, float, list[complex]]] = {}
    for first in range(0, len(stored), RECORD):
        position, columns, start = places[int(stored[first])]
        norm, total, *parts = (one / (divisor or 1) for one in stored[first + 1 : first + RECORD])
        norms, sums, components = totals.get(position, (0.0, 0.0, [0j] * COMPONENTS))
        terms = zip(components, map(complex, parts[::2], parts[1::2]), _turns(columns, start))
        moved = [earlier + own * turn for earlier, own, turn in terms]
        totals[position] = math.hypot(norms, norm), sums + total, moved
    records = array("f")
    for position, (norm, total, components) in totals.items():
        records.extend((position, norm, total))
        records.extend(part for one in components for part in (one.real, one.imag))
    return pack(records)


@functools.lru_cache(maxsize=1024)
def _turns(columns: int, start: int) -> list[complex]:
    """What moving a block to this flat index does to each component."""
    top, left = divmod(start, columns)
    turns = ((down * top + across * left) % MODULUS for down, across in frequencies(columns))
    return [cmath.exp(2j * math.pi * turn / MODULUS) for turn in turns]
