"""One column of a table, in arrays. Empty cells take no room, and equal texts are held once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tracker.importers import groups
from tracker.importers.groups import Index, Mask

Cell = str | int | float
# The codes of numbers. `THOUSANDS` is such as `1.234`, until the file's decimal mark is known.
FLOAT, INT, THOUSANDS = -1, -2, -3
MAX_EXACT = 2**53  # a float holds every integer below it


@dataclass(frozen=True)
class Column:
    rows: Index  # those that have a cell, in rising order
    numbers: NDArray[np.float64]  # for each cell; NaN for a text
    codes: Index  # for each cell: its place in `spelled`, or else a negative code
    spelled: list[Cell] = field(default_factory=list)  # the cells that no float stands for
    # Of the numbers that were text: whether any was no whole number, or had a sure decimal mark.
    has_floats: bool = False
    has_point: bool = False
    has_comma: bool = False

    @classmethod
    def of(cls, rows: Index, cells: Sequence[Cell]) -> Self:
        places: dict[Cell, int] = {}
        codes = [
            FLOAT
            if type(cell) is float
            else INT
            if type(cell) is int and abs(cell) < MAX_EXACT
            else places.setdefault(cell, len(places))
            for cell in cells
        ]
        numbers = [np.nan if type(cell) is str else cell for cell in cells] if places else cells
        return cls(rows, np.array(numbers, float), np.array(codes, np.int32), list(places))

    @classmethod
    def joined(cls, parts: Sequence[Self], rows: Index | None = None) -> Self:
        """One below the other. `rows` are all of theirs, if the caller has them."""
        places: dict[Cell, int] = {}
        codes = []
        for part in parts:
            own = [places.setdefault(cell, len(places)) for cell in part.spelled]
            codes.append(_recoded(part.codes, np.array(own, np.int32)) if own else part.codes)
        return cls(
            np.concatenate([part.rows for part in parts]) if rows is None else rows,
            np.concatenate([part.numbers for part in parts]),
            np.concatenate(codes),
            list(places),
            any(part.has_floats for part in parts),
            any(part.has_point for part in parts),
            any(part.has_comma for part in parts),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def cell(self, position: int) -> Cell:
        code, number = self.codes.item(position), self.numbers.item(position)
        return self.spelled[code] if code >= 0 else int(number) if code == INT else number

    def cells(self) -> list[Cell]:
        return list(map(self.cell, range(len(self))))

    def in_row(self, row: int) -> Cell | None:
        position = int(self.rows.searchsorted(self.rows.dtype.type(row)))
        return self.cell(position) if position < len(self) and self.rows[position] == row else None

    def find(self, rows: Index) -> tuple[Index, Index]:
        """Which of these rising rows have a cell, and the positions of those cells."""
        if not len(rows) or not len(self) or self.rows[-1] < len(self) > rows[-1]:
            found = rows if len(self) else rows[:0]  # it has every row from the first on
            return np.arange(len(found)), found
        start, end = self.rows.searchsorted(np.array([rows[0], rows[-1] + 1], self.rows.dtype))
        if len(own := self.rows[start:end]) <= len(rows):
            places = rows.searchsorted(own)
            return places[is_in := rows[places] == own], start + np.flatnonzero(is_in)
        places = np.minimum(own.searchsorted(rows), len(own) - 1)
        return np.flatnonzero(is_in := own[places] == rows), start + places[is_in]

    @cached_property
    def texts(self) -> list[str]:
        return [cell for cell in self.spelled if isinstance(cell, str)]

    def where(self, test: Callable[[Cell], object]) -> Mask:
        """The cells of `spelled` that pass."""
        passes = [bool(test(cell)) for cell in self.spelled]
        if not any(passes):
            return np.zeros(len(self), bool)
        return np.array(passes + [False] * -THOUSANDS)[self.codes]

    def is_text(self) -> Mask:
        return self.where(lambda cell: isinstance(cell, str))

    def groups(self) -> Index:
        """Equal cells get one number. As in a set, NaN equals nothing."""
        if self.codes.min(initial=0) >= 0:
            return groups.numbered(self.codes)
        keys = (self.numbers + 0.0).view(np.int64)  # the sum has no negative zero
        if (is_odd := np.isnan(self.numbers) | (self.codes >= 0)).any():
            own = np.where(self.codes >= 0, self.codes, len(self.spelled) + np.arange(len(self)))
            keys = np.where(is_odd, ~own, keys)  # which are the bits of other NaNs
        return groups.numbered(keys)

    def count_different(self) -> int:
        return int(self.groups().max(initial=-1)) + 1

    def only(self, chosen: Index | Mask) -> Self:
        codes, spelled = self.codes[chosen], self.spelled
        if spelled:
            used = groups.distinct(codes[codes >= 0])
            codes = np.where(codes >= 0, used.searchsorted(codes), codes).astype(np.int32)
            spelled = [spelled[code] for code in used.tolist()]
        rows, numbers = self.rows[chosen], self.numbers[chosen]
        return replace(self, rows=rows, numbers=numbers, codes=codes, spelled=spelled)

    def without(self, cells: Mask) -> Self:
        return self.only(~cells) if cells.any() else self

    def respelled(self, cells: Sequence[Cell]) -> Self:
        """With these in place of those in `spelled`."""
        if cells == self.spelled:
            return self
        new = Column.of(self.rows[:0], cells)
        numbers = np.where(self.codes >= 0, new.numbers[np.maximum(self.codes, 0)], self.numbers)
        codes = _recoded(self.codes, new.codes)
        return replace(self, numbers=numbers, codes=codes, spelled=new.spelled)


def _recoded(codes: Index, new: Index) -> Index:
    return np.append(new, np.array([THOUSANDS, INT, FLOAT], np.int32))[codes]
