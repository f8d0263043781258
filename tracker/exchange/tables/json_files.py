"""Reads JSON lines, or one JSON list, as a table with an object for each row."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracker.errors import UsageError
from tracker.exchange import limits
from tracker.exchange.records import Reading
from tracker.exchange.tables.table import Cell, Row, Table
from tracker.exchange.text_files import lines

_FILLED = re.compile(r"\S")
_DOWNLOAD = ("Wall time", "Step", "Value")  # the lists in TensorBoard's JSON download
_HISTORY = "log_history"  # the rows in the trainer_state.json of Transformers


def read(path: Path, reading: Reading) -> Table:
    quietly = reading.quietly()
    listed = _list(path, quietly)
    rows = functools.partial(_rows, path, listed)
    columns = {column: None for _, cells in rows(quietly) for column in cells}
    return Table(path, "json", list(columns), rows, place="line" if listed is None else "item")


def _list(path: Path, reading: Reading) -> list[Any] | None:
    """The rows of a file that is not an object per line."""
    filled = (line.strip() for line in lines(path, reading.options.encoding) if line.strip())
    first = next(filled, "")
    if not (first.startswith("[") or first == "{" or f'"{_HISTORY}"' in first):
        return None
    text = "".join(lines(path, reading.options.encoding))
    documents, position, decoder = [], 0, json.JSONDecoder()
    try:
        while start := _FILLED.search(text, position):
            document, position = decoder.raw_decode(text, start.start())
            documents.append(document)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}.") from error
    if len(documents) > 1:
        return documents
    if isinstance(only := documents[0], dict):
        only = only.get(_HISTORY)
    return only if isinstance(only, list) else documents


def _rows(path: Path, listed: list[Any] | None, reading: Reading) -> Iterator[Row]:
    place = "line" if listed is None else "item"
    for number, item in _lines(path, reading) if listed is None else enumerate(listed, 1):
        if isinstance(item, list) and len(item) == len(_DOWNLOAD):
            item = dict(zip(_DOWNLOAD, item, strict=True))
        if not isinstance(item, dict):
            raise UsageError(
                f'{path}, {place} {number}: expected an object, such as {{"step": 1, "loss": 0.5}}.'
            )
        try:
            yield number, dict(flattened(item))
        except ValueError as error:
            raise UsageError(f"{path}, {place} {number}: {error}.") from error


def _lines(path: Path, reading: Reading) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines(path, reading.options.encoding, reading.advance), 1):
        if not line.strip() or line.lstrip().startswith(("#", "//")):
            continue
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            if number == 1 or line.endswith(("\n", "\r")):
                reason = getattr(error, "msg", error)
                raise UsageError(f"{path}, line {number} is not JSON: {reason}.") from error
            reading.note(f"{path}: left out line {number}, which is cut short.")


def flattened(item: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Cell]]:
    if depth > limits.NESTING:
        raise ValueError(f"it is nested over {limits.NESTING} levels deep")
    for name, value in item.items():
        key = prefix + name.encode(errors="replace").decode()
        if isinstance(value, dict):
            yield from flattened(value, f"{key}.", depth + 1)
        elif isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1000):
            yield key, value
        elif isinstance(value, list):
            yield key, json.dumps(value, default=str)
        elif value is not None and (text := str(value).strip()):
            yield key, text.encode(errors="replace").decode()
