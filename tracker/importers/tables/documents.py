"""Finds the rows in one JSON document: a list of objects, or a list for each column."""

import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.records import Reading
from tracker.importers.tables import names
from tracker.importers.text_files import plain

_TRAINER = "log_history"  # the rows in the trainer_state.json of Transformers
_HISTORY = ("history", "metrics", "logs", "results")  # sections that add nothing to a key
_SETTINGS = ("config", "params", "args", "hparams")


def unwrapped(document: Any, path: Path, reading: Reading) -> tuple[list[Any], dict[str, Any]]:
    """The rows, and the settings beside them."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document], {}
    if isinstance(document.get(_TRAINER), list):
        return document[_TRAINER], {}
    header, data = document.get("columns"), document.get("data")
    if isinstance(header, list) and _is_list_of(list, data):  # W&B's tables, and pandas' "split"
        return [dict(zip(map(str, header), row, strict=False)) for row in data or ()], {}
    if any(names.surely_counts(k) and isinstance(v, int) for k, v in document.items()) and not any(
        _is_list_of(dict, value) for value in document.values()
    ):
        return [document], {}  # a log of one line
    if "schema" in document and _is_list_of(dict, data):  # pandas' "table"
        return [{k: v for k, v in row.items() if k != "index"} for row in data or ()], {}
    if _is_numbered(document) and _is_list_of(dict, list(document.values())):  # and its "index"
        return _stepped(document), {}
    if document and all(map(_is_numbered, document.values())):  # and its "columns"
        numbered: dict[str, dict[str, Any]] = defaultdict(dict)
        for column, cells in document.items():
            for number, cell in cells.items():
                numbered[number][column] = cell
        return _stepped(numbered), {}
    tables, columns, config = _parts(document)
    if tables:
        # As in {"train": [...], "val": [...]}.
        label = (lambda name: {"split": name}) if len(tables) > 1 else (lambda _: {})
        rows = [label(name) | row for name, table in tables.items() for row in table]
        config |= columns
    elif columns:
        if len(set(map(len, columns.values()))) > 1:
            reading.note(f"{path}: its lists differ in length. Each starts at the first step.")
        rows = [
            dict(zip(columns, row, strict=True)) for row in itertools.zip_longest(*columns.values())
        ]
    else:
        return [document], {}
    try:
        return rows, plain(config)
    except ValueError as error:
        raise UsageError(f"{path} cannot be read: {error}") from error


def _parts(
    document: dict[str, Any], prefix: str = "", depth: int = 1
) -> tuple[dict[str, list[dict[str, Any]]], dict[str, list[Any]], dict[str, Any]]:
    """Lists of rows, lists of cells, and the rest."""
    tables: dict[str, list[dict[str, Any]]] = {}
    columns: dict[str, list[Any]] = {}
    config: dict[str, Any] = {}
    for name, part in document.items():
        key = f"{prefix}{name}"
        if _is_list_of(dict, part):
            tables[key] = part
        elif isinstance(part, list):
            columns[key] = part
        elif isinstance(part, dict) and name in _SETTINGS:
            config |= part
        elif isinstance(part, dict) and depth < limits.NESTING:
            inner = _parts(part, prefix if name in _HISTORY else f"{key}.", depth + 1)
            tables, columns, config = tables | inner[0], columns | inner[1], config | inner[2]
        else:
            config[key] = part
    return tables, columns, config


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))


def _stepped(rows: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """The number that a row is kept under is its step, unless it has its own."""
    has_own = any(names.surely_counts(column) for row in rows.values() for column in row)
    return [row if has_own else {"step": number} | row for number, row in rows.items()]


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)
