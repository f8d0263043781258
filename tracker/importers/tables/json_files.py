"""Reads JSON lines, or one JSON document, as a table."""

import ast
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.records import Reading
from tracker.importers.tables import documents
from tracker.importers.tables.table import Cell, Row, Table, tabulated
from tracker.importers.text_files import lines

_FILLED = re.compile(r"\S")
_DOWNLOAD = ("Wall time", "Step", "Value")  # the lists in TensorBoard's JSON download
_CONSTANTS = {"true": True, "false": False, "null": None}


def read(path: Path, reading: Reading) -> Table:
    filled = (line.strip() for line in lines(path, reading.options.encoding) if line.strip())
    first, *more = list(itertools.islice(filled, 2)) or [""]
    if first.startswith("[") or (first.startswith("{") and not first.endswith("}") and more):
        items = _documents(path, reading)
    else:
        numbered = _lines(path, reading)
        start = list(itertools.islice(numbered, 2))
        if len(start) > 1:
            return tabulated(path, "json", _rows(path, "line", itertools.chain(start, numbered)))
        items = [item for _, item in start]
    config: dict[str, Any] = {}
    if len(items) == 1:
        items, config = documents.unwrapped(items[0], path, reading)
    rows = _rows(path, "item", enumerate(items, 1))
    return tabulated(path, "json", rows, place="item", config=config)


def _documents(path: Path, reading: Reading) -> list[Any]:
    text = "".join(lines(path, reading.options.encoding, reading.advance))
    found, position, decoder = [], 0, json.JSONDecoder()
    try:
        while start := _FILLED.search(text, position):
            document, position = decoder.raw_decode(text, start.start())
            found.append(document)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}.") from error
    return found


def _rows(path: Path, place: str, items: Iterable[tuple[int, Any]]) -> Iterator[Row]:
    for number, item in items:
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
                reading.note(f"{path}: left out line {number}, which is cut short.")


class _Literals(ast.NodeTransformer):
    """What is no literal, such as `nan` or `tensor(0.5)`, is left to be read as a cell's text."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS.get(node.id, node.id))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return node if isinstance(node.operand, ast.Constant) else ast.Constant(ast.unparse(node))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return ast.Constant(ast.unparse(node))


def _printed(line: str) -> dict[str, Any] | None:
    """A dict that `print` wrote, rather than `json.dump`. Nothing in it is run."""
    if len(line) > limits.MIB:
        return None
    try:
        tree = ast.parse(line.strip().removesuffix(","), mode="eval")
        value = ast.literal_eval(_Literals().visit(tree))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, dict) else None


def flattened(item: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Cell]]:
    if depth > limits.NESTING:
        raise ValueError(f"it is nested over {limits.NESTING} levels deep")
    for name, value in item.items():
        key = prefix + str(name).encode(errors="replace").decode()
        if isinstance(value, dict):
            yield from flattened(value, f"{key}.", depth + 1)
        elif isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1000):
            yield key, value
        elif isinstance(value, list):
            yield key, json.dumps(value, default=str)
        elif value is not None and (text := str(value).strip()):
            yield key, text.encode(errors="replace").decode()
