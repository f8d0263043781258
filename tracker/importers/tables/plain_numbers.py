"""Casts the numbers that programs write, such as `-1.5e-05`, while a CSV file is being read.

All other cells stay text for `numbers`, which would read these alike, at many times the cost.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow
from pyarrow import compute

from tracker.importers import groups
from tracker.importers.groups import Index, Mask
from tracker.importers.tables.column import FLOAT, INT, MAX_EXACT, THOUSANDS, Column

_SAMPLE = 16  # cells that are tried first, since a cast is slow to fail
_MAX_LENGTH, _MAX_DIGITS = 40, 19


def cast_cells(cells: Any, rows: Index, clean: Callable[[str], str], is_label: bool) -> Column:
    """Of an Arrow array of strings. `clean` gives a text as it is kept, or nothing."""
    data, ends, lengths = _bytes_of(cells)
    is_number = (lengths > 0) & (lengths <= _MAX_LENGTH) & (not is_label)
    if not is_label:
        is_number &= _is_digit(data.take(ends - 1, mode="clip"))
        if (is_exponent := data.take(ends - 3, mode="clip") == ord("e")).any():
            # `1.234e-2` and `1,234e-2` may group thousands too. Both marks sort below the digits.
            is_number &= ~is_exponent | (data.take(ends - 7, mode="clip") > ord("."))
    plain = None
    if is_number.any():
        chosen = _only(cells, rows, is_number)
        plain = _cast(*chosen) or _cast_with_commas(*chosen)
    is_text = lengths > 0 if plain is None else (lengths > 0) & ~is_number
    if plain is not None and not is_text.any():
        return plain
    text = _text(*_only(cells, rows, is_text), clean)
    if plain is None:
        return text
    both = Column.joined([plain, text])
    return both.only(np.argsort(both.rows, kind="stable"))


def _cast(cells: Any, rows: Index) -> Column | None:
    """None unless all are such numbers."""
    try:
        cells[:_SAMPLE].cast(pyarrow.float64())
        numbers = groups.as_numpy(cells.cast(pyarrow.float64()))
    except pyarrow.ArrowInvalid:
        return None
    data, ends, lengths = _bytes_of(cells)
    points = np.count_nonzero(data == ord("."))
    codes = np.full(len(rows), FLOAT, np.int8)
    if points < len(rows):
        is_whole = groups.as_numpy(compute.ascii_is_decimal(cells).cast(pyarrow.uint8())) > 0
        codes[is_whole := is_whole & (lengths <= _MAX_DIGITS)] = INT
        if numbers.max(where=is_whole, initial=0) >= MAX_EXACT:
            return None
    if not np.isfinite(numbers).all():
        return None
    at = np.flatnonzero(data.take(ends - 4, mode="clip") == ord(".")) if points else ends[:0]
    size, end = np.abs(numbers[at]), ends[at]
    is_signed = ~_is_digit(data[end - lengths[at]])
    is_bare = lengths[at] - is_signed == 5 + (size >= 10) + (size >= 100)  # with no zero in front
    has_three = _is_digit(data.take(end - 3, mode="clip")) & _is_digit(data[end - 2])
    codes[at := at[is_bare & has_three & (size >= 1) & (size < 1000)]] = THOUSANDS
    return Column(rows, numbers, codes, [], bool((codes != INT).any()), bool(points > len(at)))


def _cast_with_commas(cells: Any, rows: Index) -> Column | None:
    """None also if one of the commas may group thousands."""
    swapped = compute.replace_substring(compute.replace_substring(cells, ".", "_"), ",", ".")
    if (column := _cast(swapped, rows)) is None or (column.codes == THOUSANDS).any():
        return None
    return replace(column, has_point=False, has_comma=column.has_point)


def _text(cells: Any, rows: Index, clean: Callable[[str], str]) -> Column:
    codes, different = groups.codes_of(cells)
    written = Column(rows, np.full(len(rows), np.nan), codes, different.to_pylist())
    cleaned = [clean(text) for text in written.texts]
    column = written if cleaned == written.spelled else written.respelled(cleaned)
    return column.without(column.where(lambda text: text == "")) if "" in cleaned else column


def _only(cells: Any, rows: Index, chosen: Mask) -> tuple[Any, Index]:
    if chosen.all():
        return cells, rows
    return cells.take(groups.as_arrow(at := np.flatnonzero(chosen))), rows[at]


def _bytes_of(cells: Any) -> tuple[Any, Index, Index]:
    """All cells' bytes in a row, where each cell ends, and its length."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    own = np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]] if data else np.zeros(0, np.uint8)
    ends = np.subtract(bounds[1:], bounds[0], dtype=np.intp)
    return own if len(own) else np.zeros(1, np.uint8), ends, np.diff(bounds)


def _is_digit(characters: Any) -> Mask:
    found: Mask = characters - np.uint8(ord("0")) < 10
    return found
