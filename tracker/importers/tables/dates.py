"""Dates as people write them. One without a time zone is in UTC."""

import contextlib
import re
from datetime import UTC, datetime

from dateutil import parser

EXAMPLE = "2024-03-25 14:30:00+01:00"

_YEAR_LAST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2\d")
_SPREADSHEET_EPOCH = 25_569  # 1970-01-01, in days as spreadsheets count them


def orders(text: str) -> set[str]:
    """The orders of day and month that `text` could have; none unless it starts with the two."""
    if not (found := _YEAR_LAST.match(text)) or int(found[1]) == int(found[3]):
        return set()
    if int(found[3]) > 12:
        return {"mdy"}
    return {"dmy"} if int(found[1]) > 12 or found[2] == "." else {"dmy", "mdy"}


def from_text(text: str, order: str | None = None) -> float | None:
    if len(text) > 80:
        return None
    with contextlib.suppress(ValueError):
        return _seconds(datetime.fromisoformat(text))
    # Here GMT+2 is two hours ahead, as in a browser; dateutil would take it for two behind.
    text = re.sub(r"(?:GMT|UTC)(?=[+-]\d)|\([A-Za-z ]+\)$", "", text)
    try:
        # What the text leaves out comes from the default, so two defaults show whether it is whole.
        one, other = (
            parser.parse(text, default=default, dayfirst=order == "dmy", tzinfos=_zone)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        )
        return _seconds(one) if one == other else None
    except (ValueError, ArithmeticError):
        return None


def from_number(value: float, in_days: bool) -> float | None:
    """Unix time in any usual unit. A small number is a duration, or with `in_days` a date."""
    if in_days and 30_000 < value < 70_000:
        return round((value - _SPREADSHEET_EPOCH) * 86_400, 3)
    if in_days and re.fullmatch(r"20\d{6}(\d{4}|\d{6})?", digits := f"{value:.15g}"):
        return from_text(f"{digits[:8]}T{digits[8:] or '00'}")
    return next((value / unit for unit in (1, 1e3, 1e6, 1e9) if 3e8 < value / unit < 1e10), None)


def _zone(name: str | None, offset: int | None) -> int:
    if offset is None and name:
        raise ValueError("the abbreviation of a time zone means several")
    return offset or 0


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
