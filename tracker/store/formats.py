"""Query results as CSV and JSON."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import chain
from types import SimpleNamespace
from typing import Any, TextIO

from tracker.runners.probe.log import spell_non_finite
from tracker.store.user_query import QueryResult

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def plain(value: Any) -> Any:
    """A value of any SQL type as one that JSON has."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return spell_non_finite(value)
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, datetime):
        return (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)).isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    return value.hex() if isinstance(value, bytes) else str(value)


def write_json(parts: Iterable[QueryResult], file: TextIO) -> None:
    """A list with an object per row, each on a line."""
    file.write("[")
    lines = 0
    for lines, row in enumerate(chain.from_iterable(map(_objects, parts)), 1):
        file.write(f"{',' if lines > 1 else ''}\n  {json.dumps(row, allow_nan=False)}")
    file.write("\n]\n" if lines else "]\n")


def _objects(result: QueryResult) -> list[dict[str, Any]]:
    """JSON columns are nested, and a repeated name gets a number."""
    names: list[str] = []
    for column in result.columns:
        name, copies = column, 0
        while name in names or (copies and name in result.columns):
            copies += 1
            name = f"{column}_{copies}"
        names.append(name)
    return [
        {
            name: plain(_nested(value) if kind == "JSON" and value is not None else value)
            for name, kind, value in zip(names, result.types, row, strict=True)
        }
        for row in result.rows
    ]


def _nested(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # DuckDB's JSON is more lenient than Python's
        return text


def write_csv(
    columns: Sequence[str], rows: Iterable[Sequence[Any]], file: TextIO, ending: str = "\r\n"
) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    # Given another ending, the writer would leave a carriage return in a cell unquoted.
    lines = SimpleNamespace(write=lambda line: file.write(line.removesuffix("\r\n") + ending))
    csv.writer(lines).writerows(map(_cell, row) for row in chain([columns], rows))


def as_text(text: str) -> str:
    """So that a spreadsheet does not run it."""
    return f"'{text}" if _FORMULA.match(text) else text


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return as_text(value)
    value = plain(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else value
