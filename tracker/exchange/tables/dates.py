"""Dates as people write them. One without a time zone is in UTC."""

import contextlib
import re
from datetime import UTC, datetime

from dateutil import parser

EXAMPLE = "2024-03-25 14:30:00+01:00"

_NUMERIC = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d\d)(?!\d)")
_YEAR_FIRST = re.compile(r"\d{4}([./-])\d{1,2}\1\d{1,2}(?!\d)")
_COMPACT = re.compile(r"(20\d{6})(\d{4}|\d{6})?")  # 20240325, and perhaps 1430 or 143000
_MONTH = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_SPREADSHEET_EPOCH = 25_569  # 1970-01-01, in days as spreadsheets count them


def is_date(text: str) -> bool:
    return bool(_NUMERIC.match(text)) or from_text(text, "dmy") is not None


def orders(text: str) -> set[str]:
    """The orders of day and month that `text` could have; none unless it starts with the two."""
    if not (found := _NUMERIC.match(text)):
        return set()
    first, second = int(found[1]), int(found[3])
    if first == second:
        return set()
    if second > 12:
        return {"mdy"}
    return {"dmy"} if first > 12 or found[2] == "." else {"dmy", "mdy"}


def from_text(text: str, order: str | None) -> float | None:
    if len(text) > 80:
        return None
    with contextlib.suppress(ValueError):
        return _seconds(datetime.fromisoformat(text))
    if found := _NUMERIC.match(text):
        day, month = (found[3], found[1]) if order == "mdy" else (found[1], found[3])
        text = f"{found[4] if len(found[4]) == 4 else f'20{found[4]}'}-{month}-{day}"
        text += found.string[found.end() :]
    elif not (_YEAR_FIRST.match(text) or _MONTH.search(text)):
        return None
    # Here GMT+2 is two hours ahead, as in a browser; dateutil would take it for two behind.
    text = re.sub(r"(?:GMT|UTC)(?=[+-]\d)|\([A-Za-z ]+\)$", "", text)
    try:
        # What the text leaves out comes from the default, so two defaults show whether it is whole.
        one, other = (
            parser.parse(text, default=default, tzinfos=_zone)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        )
        return _seconds(one) if one == other else None
    except (ValueError, ArithmeticError):
        return None


def from_number(value: float, in_days: bool) -> float | None:
    """Unix time in any usual unit. A small number is a duration, or with `in_days` a date."""
    if in_days and 30_000 < value < 70_000:
        return round((value - _SPREADSHEET_EPOCH) * 86_400, 3)
    if in_days and (found := _COMPACT.fullmatch(f"{value:.15g}")):
        return from_text(f"{found[1]}T{found[2] or '00'}", None)
    for unit in (1, 1e3, 1e6, 1e9):
        if 3e8 < value / unit < 1e10:  # from 1979 to 2286
            return value / unit
    return None


def _zone(name: str | None, offset: int | None) -> int:
    if offset is None and name:
        raise ValueError("the abbreviation of a time zone means several")
    return offset or 0


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
