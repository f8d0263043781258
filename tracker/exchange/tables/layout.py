"""Works out which column of a table is the step, the time, the run, the key and the value."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tracker import phrases
from tracker.errors import UsageError
from tracker.exchange.records import Reading
from tracker.exchange.tables import numbers
from tracker.exchange.tables import table as names
from tracker.exchange.tables.spelling import Spelling
from tracker.exchange.tables.table import Cell, Table, bare, first_of, quoted

_SAMPLE = 1000  # rows
_CLOCK = re.compile(r"\d{1,2}:\d\d")
_TENSORBOARD = re.compile(r"run[-_](?P<run>.*?)[-,]tag[-_](?P<key>.+)")
_BAND = ("__MIN", "__MAX")


@dataclass(frozen=True)
class Layout:
    step: str | None
    time: str | None = None
    clock: str | None = None  # the time of day, where `time` holds only the date
    run_id: str | None = None
    run_name: str | None = None
    # A long table has a row per value, and no `metrics`.
    key: str | None = None
    value: str | None = None
    metrics: Mapping[str, tuple[str | None, str]] = field(default_factory=dict)  # run and key
    name: str | None = None  # the run's, where the file's name holds it


def layout_of(table: Table, spelling: Spelling, reading: Reading) -> Layout:
    quietly = reading.quietly()
    sample: dict[str, list[Cell]] = {}
    for _, cells in itertools.islice(table.rows(quietly), _SAMPLE):
        for column, cell in cells.items():
            sample.setdefault(column, []).append(cell)
    columns = list(table.columns)

    def take(column: str | None) -> str | None:
        if column in columns:
            columns.remove(column)
        return column

    def textual(column: str) -> bool:
        return any(isinstance(c, str) and not numbers.number(c) for c in sample.get(column, ()))

    step = take(_step_column(table, sample, reading.options.step_column))
    times = [c for c in columns if c in sample and spelling.is_time(c, sample[c][0])]
    time = take(first_of(names.TIME, times))
    clocks = [c for c in columns if c in sample and _CLOCK.match(str(sample[c][0]))]
    dated = time is not None and ":" not in str(sample[time][0])
    layout = Layout(
        step,
        time,
        clock=take(first_of(("time",), clocks)) if dated else None,
        run_id=take(first_of(names.RUN_ID, columns)),
        run_name=take(first_of(names.RUN_NAME, columns)),
    )
    key, value = first_of(names.KEY, filter(textual, columns)), first_of(names.VALUE, columns)
    if key and value:
        return replace(layout, key=key, value=value)
    if value and len(columns) == 1 and (named := _TENSORBOARD.fullmatch(table.path.stem)):
        return replace(layout, metrics={value: (None, named["key"])}, name=named["run"].strip("."))
    if chart := _chart(columns):
        return replace(layout, metrics=chart)
    if not layout.run_name and not step:  # a table of results, with a row for each run
        layout = replace(layout, run_name=take(first_of(("name",), columns)))
    return replace(layout, metrics={column: (None, column) for column in columns})


def _step_column(table: Table, sample: dict[str, list[Cell]], asked: str | None) -> str | None:
    if asked:
        column = asked if asked in table.columns else first_of((bare(asked),), table.columns)
        if column is None:
            raise UsageError(
                f"{table.path} has no column {quoted(asked)}, only "
                f"{phrases.listed(table.columns, 12)}."
            )
        return column
    filled = [column for column in table.columns if column in sample]
    column = first_of(names.STEP, filled)
    if column and bare(column).startswith("epoch") and any(map(_is_fraction, sample[column])):
        return None
    return column


def _is_fraction(cell: Cell) -> bool:
    read = numbers.number(str(cell))
    return read is not None and not any(
        v is not None and v.is_integer() for v in (read.point, read.comma)
    )


def _chart(columns: list[str]) -> dict[str, tuple[str | None, str]]:
    """A chart saved from W&B has `RUN - KEY` for each line, and two more columns for its band."""
    present = set(columns)
    lines = [c for c in columns if " - " in c and all(c + edge in present for edge in _BAND)]
    if not lines:
        return {}
    parts = {column: column.rpartition(" - ") for column in lines}
    return {column: (run, key) for column, (run, _, key) in parts.items() if key != "_step"}
