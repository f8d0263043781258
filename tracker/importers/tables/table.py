"""A file as named cells."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracker.errors import UsageError
from tracker.importers import limits

Cell = str | int | float
Row = tuple[int, dict[str, Cell]]  # its line, and the cells that are not empty


@dataclass(frozen=True)
class Table:
    path: Path
    format: str
    columns: list[str]
    rows: list[Row]
    # Whether `1.234` can be trusted to have a decimal point when no other cell shows it.
    decimal_point: bool = True
    place: str = "line"
    config: dict[str, Any] = field(default_factory=dict)  # what the file holds beside its rows

    @property
    def is_history(self) -> bool:
        """Keras keeps no step: a value's place in its list is the epoch."""
        return self.place == "item" and "loss" in self.columns and len(self.rows) > 1

    def at(self, line: int) -> str:
        return f"{self.path}, {self.place} {line}"

    def refusal(self, line: int, reason: str) -> UsageError:
        return UsageError(f"{self.at(line)}: {reason}")

    def cells(self, column: str) -> list[Cell]:
        return [cells[column] for _, cells in self.rows if column in cells]


def tabulated(
    path: Path, format: str, rows: Iterable[Row], header: Iterable[str] = (), **more: Any
) -> Table:
    kept = list(itertools.islice(rows, limits.TABLE_ROWS + 1))
    if len(kept) > limits.TABLE_ROWS:
        raise UsageError(f"{path} has over {limits.TABLE_ROWS:,} rows. Split it.")
    columns = list(header) or list({column: None for _, cells in kept for column in cells})
    return Table(path, format, columns, kept, **more)


def quoted(cell: Cell) -> str:
    text = str(cell)
    return f'"{text}"' if len(text) <= 40 else f'"{text[:40]}..."'
