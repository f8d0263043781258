"""A file's cells, by column, so that no step of an import need look at them one by one."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from tracker.errors import UsageError
from tracker.importers import groups, limits
from tracker.importers.groups import Index, Mask, Steps
from tracker.importers.tables.column import Cell, Column
from tracker.logs.metric_values import NO_STEP

Row = tuple[int, Mapping[str, Cell]]  # its line, and the cells that are not empty
_BATCH_CELLS = 1 << 18  # held as Python's objects


@dataclass(frozen=True)
class Table:
    path: Path
    format: str
    columns: dict[str, Column]
    lines: Index  # where each row is in the file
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

    def with_columns(self, columns: Mapping[str, Column]) -> Self:
        return replace(self, columns={**self.columns, **columns})

    def cell(self, name: str | None, row: int) -> Cell | None:
        return None if name is None else self.columns[name].in_row(row)

    def row(self, row: int, names: Iterable[str] | None = None) -> dict[str, Cell]:
        cells = (
            (name, self.cell(name, row)) for name in (self.columns if names is None else names)
        )
        return {name: cell for name, cell in cells if cell is not None}

    def has(self, name: str) -> Mask:
        """For each row, whether it has a cell in this column."""
        column = self.columns[name]
        return self._by_row(column, np.ones(len(column), bool), False)

    def groups(self, names: Iterable[str | None]) -> Index:
        """Rows that are equal in these columns get one number."""
        columns = [self.columns[name] for name in names if name is not None]
        if len(columns) == 1 and len(columns[0]) == self.row_count:
            return columns[0].groups()
        own = (self._by_row(column, column.groups(), -1) for column in columns)
        return groups.numbered(np.zeros(self.row_count, np.int8), *own)

    def integers(self, name: str | None) -> Steps:
        """A counter's value in each row."""
        if name is None:
            return np.broadcast_to(np.int64(NO_STEP), self.row_count)
        column = self.columns[name]
        with np.errstate(invalid="ignore"):
            values = column.numbers.astype(np.int64)
        if column.spelled:
            exact = np.array([NO_STEP if isinstance(c, str) else int(c) for c in column.spelled])
            values = np.where(column.codes >= 0, exact[np.maximum(column.codes, 0)], values)
        return self._by_row(column, values, NO_STEP)

    def floats(self, name: str | None) -> Any:
        """A column's number in each row, or 0."""
        if name is None:
            return np.broadcast_to(0.0, self.row_count)
        return self._by_row(self.columns[name], self.columns[name].numbers, 0.0)

    def _by_row(self, column: Column, values: Any, lacking: object) -> Any:
        if len(column) == self.row_count:
            return values
        padded = np.full(self.row_count, lacking, values.dtype)
        padded[column.rows] = values
        return padded

    def filled(self, skip: Container[str | None]) -> tuple[Index, list[tuple[str, ...]]]:
        """The different sets of columns in which rows have cells, after which one each row has."""
        columns = {name: own for name, own in self.columns.items() if name not in skip}
        partial = {name: own.rows for name, own in columns.items() if len(own) < self.row_count}
        kinds: Index = np.zeros(self.row_count, np.int64)
        count = 1
        for rows in partial.values():
            kinds[rows] = count + (own := groups.numbered(kinds[rows])).astype(np.int64)
            count += int(own.max(initial=0)) + 1
        kinds = groups.numbered(kinds)
        samples = groups.firsts(kinds)
        names: list[list[str]] = [[] for _ in samples]
        for name, column in columns.items():
            for kind in column.find(samples)[0].tolist():
                names[kind].append(name)
        return kinds, list(map(tuple, names))

    def where(self, row: int) -> str:
        return f"{self.path}, {self.line_noun} {self.lines[row]}"

    def refusal(self, name: str, position: int, reason: str) -> UsageError:
        """Names the cell at this position of a column."""
        column = self.columns[name]
        cell, where = column.cell(position), self.where(column.rows[position])
        return UsageError(f"{where}: {quoted(cell)} in column {quoted(name)} {reason}")


def tabulate(path: Path, format: str, rows: Iterable[Row], **more: Any) -> Table:
    """Of rows that each name their cells, of which a log may have thousands, and a few in each."""
    numbers: dict[str, int] = defaultdict(lambda: len(numbers))
    lines, widths, column_of = array("q"), array("q"), array("i")
    parts, nowhere = [], np.zeros(0, np.int32)
    cells: list[Cell] = []
    for line, row in itertools.islice(rows, limits.TABLE_ROWS + 1):
        lines.append(line)
        widths.append(len(row))
        column_of.extend(map(numbers.__getitem__, row))
        cells += row.values()
        if len(cells) >= _BATCH_CELLS:
            parts.append(Column.of(nowhere, cells))
            cells = []
    check_row_count(path, len(lines))
    row_of = np.arange(len(lines), dtype=np.int32).repeat(widths)
    every = Column.joined([*parts, Column.of(nowhere, cells)], row_of)
    parts.clear()
    columns = map(every.only, groups.members(np.asarray(column_of)))
    return Table(path, format, dict(zip(numbers, columns, strict=True)), np.asarray(lines), **more)


def stacked(parts: dict[str, list[Column]], row_count: int) -> dict[str, Column]:
    """Joins each column's parts, and lets go of them."""
    every_row, columns = np.arange(row_count, dtype=np.int32), {}
    for name in list(parts):
        own = parts.pop(name) or [Column.of(every_row[:0], [])]
        columns[name] = Column.joined(own, every_row if sum(map(len, own)) == row_count else None)
    return columns


def check_row_count(path: Path, rows: int) -> None:
    if rows > limits.TABLE_ROWS:
        raise UsageError(f"{path} has over {limits.TABLE_ROWS:,} rows. Split it.")


def quoted(cell: object) -> str:
    text = str(cell)
    return f'"{text}"' if len(text) <= 40 else f'"{text[:40]}..."'
