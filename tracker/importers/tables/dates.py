"""Finds a table's time column, and casts it to Unix time. A date without a zone is in UTC."""

import re
from datetime import UTC, datetime

import numpy as np
from dateutil import parser

from tracker.importers.source_run import Options
from tracker.importers.tables import column_names as names
from tracker.importers.tables.table import Cell, Table

EXAMPLE = "2024-03-25 14:30:00+01:00"

_CLOCK = re.compile(r"\d{1,2}:\d\d")
_YEAR_LAST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2\d")
_SPREADSHEET_EPOCH = 25_569  # 1970-01-01, in days as spreadsheets count them


def cast_times(table: Table, options: Options) -> tuple[Table, str | None]:
    """Also gives the column that tells when, rather than for how long, if there is one."""
    named = names.all_of(names.TIME, table.columns)
    firsts = {c: table.cells[at[0]] for c in named if len(at := table.positions[c])}
    column = next((c for c, cell in firsts.items() if _seconds(cell, _holds_days(c))), None)
    if column is None:
        return table, None
    clock = next((c for c, cell in firsts.items() if _CLOCK.match(str(cell))), None)
    cells = table.column(column)
    possible = {_possible_orders(cell) for cell in cells if isinstance(cell, str)}
    proven = [orders[0] for orders in possible if len(orders) == 1]
    order = options.date_order or (proven[0] if len(proven) == 1 else None)
    if clock and ":" not in str(firsts[column]):  # the time of day has a column of its own
        rows, times = table.row_of[table.positions[column]], table.by_row(clock)
        pairs = zip(cells, (times[row] for row in rows), strict=True)
        cells = [day if time is None else f"{day} {time}" for day, time in pairs]
        joined = table.in_columns({clock})
        joined[joined] = np.isin(table.row_of[joined], rows)
        table = table.without(joined)
    in_days = _holds_days(column)
    for position, cell in zip(table.positions[column].tolist(), cells, strict=True):
        needs_order = isinstance(cell, str) and bool(_possible_orders(cell))
        if needs_order and not order:
            reason = "may start with the day or the month. Say which"
            raise table.refusal(position, f"{reason}: --date-order dmy or --date-order mdy")
        if (seconds := _seconds(cell, in_days, needs_order and order == "dmy")) is None:
            table.cells[position] = cell
            reason = f"is not a date that tracker can read. Write it as in {EXAMPLE}."
            raise table.refusal(position, reason)
        table.cells[position] = seconds
    return table, column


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
    for unit in (1, 1e3, 1e6, 1e9):  # Unix time, from seconds to nanoseconds
        if 3e8 < cell / unit < 1e10:
            return cell / unit
    if in_days and 30_000 < cell < 70_000:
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
