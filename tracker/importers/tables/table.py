"""A file's cells, in arrays, so that whole columns can be converted at once."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracker.errors import UsageError
from tracker.importers import limits

Cell = str | int | float
Row = tuple[int, Mapping[str, Cell]]  # its line, and the cells that are not empty
Mask = NDArray[np.bool_]  # one flag for each of `Table.cells`


@dataclass(frozen=True)
class Table:
    """Empty cells take no room: a log may have thousands of keys, and a few in each row."""

    path: Path
    format: str
    columns: list[str]
    lines: Sequence[int]  # where each row is in the file
    cells: NDArray[np.object_]  # row after row
    row_of: NDArray[np.intc]  # each cell's row
    column_of: NDArray[np.intc]  # and its column
    # Whether `1.234` can be trusted to have a decimal point when no other cell shows it.
    decimal_point: bool = True
    line_noun: str = "line"  # what `lines` count
    config: dict[str, Any] = field(default_factory=dict)  # what the file holds beside its rows

    @property
    def row_count(self) -> int:
        return len(self.lines)

    @property
    def is_keras_history(self) -> bool:
        """Keras keeps no step: a value's place in its list is the epoch."""
        return self.line_noun == "item" and "loss" in self.columns and self.row_count > 1

    @cached_property
    def positions(self) -> dict[str, NDArray[np.intc]]:
        """Where each column's cells are in `cells`."""
        ends = np.bincount(self.column_of, minlength=len(self.columns)).cumsum()
        parts = np.split(np.argsort(self.column_of, kind="stable").astype(np.intc), ends[:-1])
        return dict(zip(self.columns, parts, strict=False))

    @cached_property
    def filled(self) -> list[tuple[str, ...]]:
        """For each row, the columns in which it has a cell."""
        names = map(self.columns.__getitem__, self.column_of.data)
        rows = (tuple(itertools.islice(names, width)) for width in np.diff(self._starts).tolist())
        shared: dict[tuple[str, ...], tuple[str, ...]] = {}
        return [shared.setdefault(row, row) for row in rows]

    @cached_property
    def _starts(self) -> NDArray[np.intp]:
        return np.searchsorted(self.row_of, np.arange(self.row_count + 1))

    def span(self, row: int) -> slice:
        """Where a row's cells are in `cells`."""
        return slice(self._starts.item(row), self._starts.item(row + 1))

    def row(self, row: int) -> dict[str, Cell]:
        return dict(zip(self.filled[row], self.cells[self.span(row)].tolist(), strict=True))

    def column(self, name: str) -> list[Cell]:
        """Its cells that are not empty."""
        return list(self.cells[self.positions[name]].tolist())

    def by_row(self, name: str | None) -> list[Cell | None]:
        """A column's cell in each row, or None."""
        padded = np.full(self.row_count, None)
        if name is not None:
            padded[self.row_of[self.positions[name]]] = self.cells[self.positions[name]]
        return list(padded.tolist())

    def is_text(self) -> Mask:
        return np.fromiter(map(isinstance, self.cells, itertools.repeat(str)), bool)

    def integers(self, name: str | None) -> list[int | None]:
        return [cell if isinstance(cell, int) else None for cell in self.by_row(name)]

    def in_columns(self, names: Container[str | None]) -> Mask:
        return np.array([name in names for name in self.columns], bool)[self.column_of]

    def in_a_column_with(self, cells: Mask) -> Mask:
        return (np.bincount(self.column_of[cells], minlength=len(self.columns)) > 0)[self.column_of]

    def without(self, cells: Mask) -> Self:
        if not cells.any():
            return self
        kept = ~cells
        return replace(
            self, cells=self.cells[kept], row_of=self.row_of[kept], column_of=self.column_of[kept]
        )

    def where(self, row: int) -> str:
        return f"{self.path}, {self.line_noun} {self.lines[row]}"

    def refusal(self, position: int, reason: str) -> UsageError:
        """Names the cell at this position of `cells`."""
        cell, column = self.cells[position], self.columns[self.column_of[position]]
        where = self.where(self.row_of[position])
        return UsageError(f"{where}: {quoted(cell)} in column {quoted(column)} {reason}")


def tabulate(
    path: Path, format: str, rows: Iterable[Row], header: Iterable[str] = (), **more: Any
) -> Table:
    numbers: dict[str, int] = defaultdict(lambda: len(numbers))
    numbers.update(zip(header, itertools.count()))
    lines, widths, column_of = array("q"), array("q"), array("i")
    cells: list[Cell] = []
    for line, row in itertools.islice(rows, limits.TABLE_ROWS + 1):
        lines.append(line)
        widths.append(len(row))
        column_of.extend(map(numbers.__getitem__, row))
        cells += row.values()
    check_row_count(path, len(lines))
    row_of = np.arange(len(lines), dtype=np.intc).repeat(widths)
    arrays = np.array(cells, object), row_of, np.asarray(column_of)
    return Table(path, format, list(numbers), lines, *arrays, **more)


def check_row_count(path: Path, rows: int) -> None:
    if rows > limits.TABLE_ROWS:
        raise UsageError(f"{path} has over {limits.TABLE_ROWS:,} rows. Split it.")


def quoted(cell: object) -> str:
    text = str(cell)
    return f'"{text}"' if len(text) <= 40 else f'"{text[:40]}..."'
