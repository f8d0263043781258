"""Reads JSON lines, or one JSON document, as a table."""

import ast
import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.source_run import ImportContext
from tracker.importers.tables import column_names as names
from tracker.importers.tables.column import MAX_EXACT, Cell
from tracker.importers.tables.table import Row, Table, check_row_count, tabulate
from tracker.importers.text import as_json, lines
from tracker.runners.probe.flatten import flatten

_Object = dict[str, Any]  # of JSON
_NOT_SPACE = re.compile(r"\S")
_DOWNLOAD = ("Wall time", "Step", "Value")  # the lists in TensorBoard's JSON download
_CONSTANTS = {"true": True, "false": False, "null": None}
_MAX_PRINTED = 1 << 20  # characters that Python's parser is given
_TRAINER = "log_history"  # the rows in the trainer_state.json of Transformers
_HISTORY = ("history", "metrics", "logs", "results")  # sections that add nothing to a key
_SETTINGS = ("config", "params", "args", "hparams")


def read(path: Path, blocks: Iterable[str], context: ImportContext) -> Table:
    text = "".join(blocks)
    first, *more = list(itertools.islice(filter(None, map(str.strip, lines(text))), 2)) or [""]
    if first.startswith("[") or (first.startswith("{") and not first.endswith("}") and more):
        items = _documents(path, text)
    else:
        check_row_count(path, text.count("\n{") + 1)
        numbered = _json_lines(path, text, context)
        start = list(itertools.islice(numbered, 2))
        if len(start) > 1:
            return tabulate(path, "json", _rows(path, "line", itertools.chain(start, numbered)))
        items = [item for _, item in start]
    items, config = _rows_in(items[0], path, context) if len(items) == 1 else (items, {})
    rows = _rows(path, "item", enumerate(items, 1))
    return tabulate(path, "json", rows, line_noun="item", config=config)


def _documents(path: Path, text: str) -> list[Any]:
    found, position, decoder = [], 0, json.JSONDecoder()
    try:
        while start := _NOT_SPACE.search(text, position):
            document, position = decoder.raw_decode(text, start.start())
            found.append(document)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}.") from error
    return found


def _rows(path: Path, noun: str, items: Iterable[tuple[int, Any]]) -> Iterator[Row]:
    for number, item in items:
        if isinstance(item, list) and len(item) == len(_DOWNLOAD):
            item = dict(zip(_DOWNLOAD, item, strict=True))
        try:
            if not isinstance(item, dict):
                raise ValueError('expected an object, such as {"step": 1, "loss": 0.5}')
            yield number, cells_of(item)
        except ValueError as error:
            raise UsageError(f"{path}, {noun} {number}: {error}.") from error


def _json_lines(path: Path, text: str, context: ImportContext) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines(text), 1):
        if not line.strip() or line.lstrip().startswith(("#", "//", "```")):
            continue
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            if (printed := _printed(line)) is not None:
                yield number, printed
            elif number == 1 or line.endswith(("\n", "\r")):
                reason = getattr(error, "msg", error)
                raise UsageError(f"{path}, line {number} is not JSON: {reason}.") from error
            else:
                context.note(f"{path}: left out line {number}, which is cut short.")


class _Literals(ast.NodeTransformer):
    """What is no literal, such as `nan` or `tensor(0.5)`, is left to be read as a cell's text."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS.get(node.id, node.id))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return node if isinstance(node.operand, ast.Constant) else ast.Constant(ast.unparse(node))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return ast.Constant(ast.unparse(node))


def _printed(line: str) -> _Object | None:
    """A dict that `print` wrote, rather than `json.dump`. Nothing in it is run."""
    if len(line) > _MAX_PRINTED:
        return None
    try:
        tree = ast.parse(line.strip().removesuffix(","), mode="eval")
        value = ast.literal_eval(_Literals().visit(tree))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, dict) else None


def cells_of(item: _Object) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    if all(
        type(value) is float or (type(value) is int and -MAX_EXACT < value < MAX_EXACT)
        for value in item.values()
    ):
        return item if _are_ascii(*item) else {_storable(str(k)): v for k, v in item.items()}
    for key, value in flatten(item):
        if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1000):
            cells[_storable(key)] = value
        elif isinstance(value, list):
            cells[_storable(key)] = json.dumps(value, default=str)
        elif isinstance(value, dict):
            if value:
                raise ValueError(f"it is nested over {limits.NESTING} levels deep")
        elif value is not None and (text := str(value).strip()):
            cells[_storable(key)] = _storable(text)
    return cells


@functools.lru_cache(256)
def _are_ascii(*keys: object) -> bool:
    return all(isinstance(key, str) and key.isascii() for key in keys)


def _storable(text: str) -> str:
    """JSON can spell half a character, which the store cannot hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _rows_in(document: Any, path: Path, context: ImportContext) -> tuple[list[Any], _Object]:
    """The rows of one document, and the settings beside them."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document], {}
    if isinstance(document.get(_TRAINER), list):
        return document[_TRAINER], {}
    header, data = document.get("columns"), document.get("data")
    if isinstance(header, list) and _is_list_of(list, data):  # W&B's tables, and pandas' "split"
        return [dict(zip(map(str, header), row, strict=False)) for row in data or ()], {}
    has_step = any(names.is_counter(k) and isinstance(v, int) for k, v in document.items())
    if has_step and not any(_is_list_of(dict, value) for value in document.values()):
        return [document], {}  # a log of one line
    if "schema" in document and _is_list_of(dict, data):  # pandas' "table"
        return [{k: v for k, v in row.items() if k != "index"} for row in data or ()], {}
    if _is_numbered(document) and _is_list_of(dict, list(document.values())):  # and its "index"
        return _with_steps(document), {}
    if document and all(map(_is_numbered, document.values())):  # and its "columns"
        numbered: dict[str, _Object] = defaultdict(dict)
        for column, cells in document.items():
            for number, cell in cells.items():
                numbered[number][column] = cell
        return _with_steps(numbered), {}
    lists, config = _parts(document)
    if not lists:
        return [document], {}
    if tables := {name: rows for name, rows in lists.items() if _is_list_of(dict, rows)}:
        # As in {"train": [...], "val": [...]}.
        label = (lambda name: {"split": name}) if len(tables) > 1 else (lambda _: {})
        rows = [label(name) | row for name, table in tables.items() for row in table]
        config |= {name: cells for name, cells in lists.items() if name not in tables}
    else:
        if len(set(map(len, lists.values()))) > 1:
            context.note(f"{path}: its lists differ in length. Each starts at the first step.")
        by_row = itertools.zip_longest(*lists.values())
        rows = [dict(zip(lists, row, strict=True)) for row in by_row]
    try:
        return rows, as_json(config)
    except ValueError as error:
        raise UsageError(f"{path} cannot be read: {error}") from error


def _parts(section: _Object, prefix: str = "", depth: int = 1) -> tuple[_Object, _Object]:
    """The lists, of rows or of cells, and the rest."""
    lists: dict[str, list[Any]] = {}
    config: _Object = {}
    for name, part in section.items():
        key = f"{prefix}{name}"
        if isinstance(part, list):
            lists[key] = part
        elif isinstance(part, dict) and name in _SETTINGS:
            config |= part
        elif isinstance(part, dict) and depth < limits.NESTING:
            inner = _parts(part, prefix if name in _HISTORY else f"{key}.", depth + 1)
            lists, config = lists | inner[0], config | inner[1]
        else:
            config[key] = part
    return lists, config


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))


def _with_steps(rows: dict[str, _Object]) -> list[_Object]:
    """The number that a row is kept under is its step, unless it has its own."""
    has_own = any(names.is_counter(column) for row in rows.values() for column in row)
    return [row if has_own else {"step": number} | row for number, row in rows.items()]


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)
