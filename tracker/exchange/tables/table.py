"""A file as named cells, and the column names that mean something."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tracker.errors import UsageError
from tracker.exchange.records import Reading

Cell = str | int | float
Row = tuple[int, dict[str, Cell]]  # its line, and the cells that are not empty

# The better name comes first.
STEP = (
    *("step", "globalstep", "trainerglobalstep", "trainglobalstep", "trainstep", "steps"),
    *("iteration", "iter", "trainingiteration", "epoch", "epochs"),
)
TIME = ("timestamp", "walltime", "datetime", "date", "time", "createdat", "created")
KEY = ("key", "metric", "metricname", "metrickey", "tag", "variable", "name")
VALUE = ("value", "metricvalue")
RUN_ID = ("runid", "runuuid")
RUN_NAME = ("runname", "run")
KNOWN = frozenset(STEP + TIME + KEY + VALUE + RUN_ID + RUN_NAME)


def bare(column: str) -> str:
    """`Wall time`, `wall_time` and `WallTime` are one name."""
    return re.sub(r"[\s_./-]+", "", column).casefold()


def first_of(names: Sequence[str], columns: Iterable[str]) -> str | None:
    found = {bare(column): column for column in reversed(list(columns))}
    return next((found[name] for name in names if name in found), None)


@dataclass(frozen=True)
class Table:
    path: Path
    format: str
    columns: Sequence[str]
    rows: Callable[[Reading], Iterator[Row]]  # each call reads the file again
    # Whether `1.234` can be trusted to have a decimal point when no other cell shows it.
    decimal_point: bool = True
    place: str = "line"

    def at(self, line: int) -> str:
        return f"{self.path}, {self.place} {line}"

    def refusal(self, line: int, reason: str) -> UsageError:
        return UsageError(f"{self.at(line)}: {reason}")


def quoted(cell: Cell) -> str:
    text = str(cell)
    return f'"{text}"' if len(text) <= 40 else f'"{text[:40]}..."'
