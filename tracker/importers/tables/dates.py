"""Finds a table's time column, and casts it to Unix time. A date without a zone is in UTC."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from tracker.importers import groups
from tracker.importers.source_run import Options
from tracker.importers.tables import column_names as names
from tracker.importers.tables.column import FLOAT, Cell, Column
from tracker.importers.tables.table import Table, quoted

EXAMPLE = "2024-03-25 14:30:00+01:00"

_CLOCK = re.compile(r"\d{1,2}:\d\d")
_YEAR_LAST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2\d")
_SPREADSHEET_EPOCH = 25_569  # 1970-01-01, in days as spreadsheets count them
_FIRST_DAY, _LAST_DAY = 30_000, 70_000  # that may be a date of a run: 1982 to 2091


def cast_times(table: Table, options: Options) -> tuple[Table, str | None]:
    """Also gives the column that tells when, rather than for how long, if there is one."""
    named = names.all_of(names.TIME, table.columns)
    firsts = {name: table.columns[name].cell(0) for name in named if len(table.columns[name])}
    name = next((c for c, cell in firsts.items() if _seconds(cell, _holds_days(c))), None)
    if name is None:
        return table, None
    clock = next((c for c, cell in firsts.items() if _CLOCK.match(str(cell))), None)
    column = table.columns[name]
    proven = [orders[0] for orders in set(map(_possible_orders, column.texts)) if len(orders) == 1]
    order = options.date_order or (proven[0] if len(proven) == 1 else None)
    if clock and ":" not in str(firsts[name]):  # the time of day has a column of its own
        cells, times = column.cells(), table.columns[clock]
        for position, at in zip(*map(np.ndarray.tolist, times.find(column.rows)), strict=True):
            cells[position] = f"{cells[position]} {times.cell(at)}"
        column = Column.of(column.rows, cells)
        table = table.with_columns({clock: times.without(np.isin(times.rows, column.rows))})
    seconds = _unix_seconds(column.numbers)
    left = np.flatnonzero(np.isnan(seconds))
    kinds, in_days, read = column.only(left).groups(), _holds_days(name), []
    for position in left[groups.firsts(kinds)].tolist():
        cell = column.cell(position)
        needs_order = isinstance(cell, str) and bool(_possible_orders(cell))
        if needs_order and not order:
            reason = "may start with the day or the month. Say which"
            raise table.refusal(name, position, f"{reason}: --date-order dmy or --date-order mdy")
        read.append(_seconds(cell, in_days, needs_order and order == "dmy"))
        if read[-1] is None:
            reason = f"is not a date that tracker can read. Write it as in {EXAMPLE}."
            raise table.with_columns({name: column}).refusal(name, position, reason)
    seconds[left] = np.array(read, float)[kinds]
    cast = Column(column.rows, seconds, np.full(len(column), FLOAT, np.int8))
    return table.with_columns({name: cast}), name


def doubts(table: Table, time: str | None) -> Iterator[str]:
    """About each column that is left as a duration, but may hold a spreadsheet's dates."""
    for name in names.all_of(names.TIME, table.columns) if time is None else ():
        numbers = table.columns[name].numbers
        if len(numbers) and ((numbers > _FIRST_DAY) & (numbers < _LAST_DAY)).all():
            yield (
                f"{table.path}: {quoted(name)} is kept as a metric, since it may hold durations. "
                'If it holds a spreadsheet\'s dates, rename it to "date".'
            )


def _unix_seconds(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of Unix times from seconds to nanoseconds; NaN for other numbers."""
    found = np.full(len(numbers), np.nan)
    for unit in (1, 1e3, 1e6, 1e9):
        seconds = numbers / unit
        np.copyto(found, seconds, where=(seconds > 3e8) & (seconds < 1e10))
    return found


def _holds_days(column: str) -> bool:
    """Under the other names, a number such as 45000 is a duration."""
    return names.bare(column) not in ("time", "walltime")


def _possible_orders(text: str) -> tuple[str, ...]:
    """Of day and month. Empty unless the text starts with the two, and they differ."""
    if not (found := _YEAR_LAST.match(text)) or int(found[1]) == int(found[3]):
        return ()
    if int(found[3]) > 12:
        return ("mdy",)
    return ("dmy",) if int(found[1]) > 12 or found[2] == "." else ("dmy", "mdy")


def _seconds(cell: Cell, in_days: bool, day_first: bool = False) -> float | None:
    if isinstance(cell, str):
        return _parse(cell, day_first) if len(cell) <= 80 else None
    if (seconds := _unix_seconds(np.array([cell], float)).item()) > 0:
        return float(seconds)
    if in_days and _FIRST_DAY < cell < _LAST_DAY:
        return round((cell - _SPREADSHEET_EPOCH) * 86_400.0, 3)
    if in_days and re.fullmatch(r"20\d{6}(\d{4}|\d{6})?", digits := f"{cell:.15g}"):
        return _parse(f"{digits[:8]}T{digits[8:] or '00'}", day_first)
    return None


def _parse(text: str, day_first: bool) -> float | None:
    """Not by DuckDB, which reads 01/02/03 as a day of the year 1."""
    try:
        return _timestamp(datetime.fromisoformat(text))  # fifty times as fast as dateutil
    except ValueError:
        # GMT+2 is two hours ahead, as in a browser; dateutil would take it for two behind.
        text = re.sub(r"(?:GMT|UTC)(?=[+-]\d)|\([A-Za-z ]+\)$", "", text)
    try:
        # What the text leaves out comes from the default, so two defaults show whether it is whole.
        one, other = (
            parser.parse(text, default=default, dayfirst=day_first, tzinfos=_offset)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        )
        return _timestamp(one) if one == other else None
    except (ValueError, ArithmeticError):
        return None


def _timestamp(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _offset(zone: str | None, offset: int | None) -> int:
    if offset is None and zone:
        raise ValueError("the abbreviation of a time zone means several")
    return offset or 0
