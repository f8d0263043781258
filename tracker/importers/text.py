"""Reads text and YAML files that someone else wrote, within the limits."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import limits

# Only these can be told for certain. A guess at a code page would change letters in silence.
_UNICODE = ["utf_8", "utf_16", "utf_32"]
_LINE = re.compile(r"\ufeff?([^\r\n]*(?:\r\n?|\n)|[^\r\n]+)")  # joined files have several marks


def read_text(path: Path, encoding: str | None = None) -> str:
    data = path.read_bytes()
    if _has_long_line(data):
        raise UsageError(f"{path} has a line of over {phrases.size(limits.RECORD_BYTES)}.")
    try:
        if encoding:
            return data.decode(encoding).removeprefix("\ufeff")
        matches = charset_normalizer.from_bytes(data, cp_isolation=_UNICODE, threshold=math.inf)
        return str(matches[0])
    except (UnicodeError, IndexError) as error:
        raise UsageError(
            f"{path} is not {encoding or 'utf-8'} text. Name its encoding, as in --encoding cp1252."
        ) from error


def _has_long_line(data: bytes) -> bool:
    end = -1
    while (limit := end + 1 + limits.RECORD_BYTES) < len(data):
        end = max(data.rfind(newline, end + 1, limit) for newline in b"\r\n")
        if end < 0:
            return True
    return False


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def lines(text: str) -> Iterator[str]:
    """With their ends. `str.splitlines` would also split at characters that a cell may hold."""
    return (line[1] for line in _LINE.finditer(text))


def readable(path: Path | str) -> str:
    """A file's name as text, whatever bytes it is made of."""
    return os.fsencode(path).decode(errors="replace")


class _DataLoader(yaml.SafeLoader):
    """Reads the Python objects in a pickled config as plain data, and constructs none of them."""

    def untagged(self, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or tag.rpartition(":")[2]

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > limits.KEYS:  # merge keys can double it on every line
            raise ValueError(f"it has over {limits.KEYS:,} keys")


_DataLoader.add_multi_constructor("", _DataLoader.untagged)


def read_yaml(path: Path, encoding: str | None = None) -> dict[str, Any]:
    if path.stat().st_size > limits.RECORD_BYTES:
        raise UsageError(f"{path} is over {phrases.size(limits.RECORD_BYTES)}.")
    try:
        loaded = as_json(yaml.load(read_text(path, encoding), _DataLoader) or {})
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UsageError(f"{path} cannot be read as YAML: {reason}") from error
    if not isinstance(loaded, dict):
        raise UsageError(f"{path} does not hold names and values.")
    return loaded


def as_json(root: Any) -> Any:
    """As JSON can hold it. Aliases are counted each time, since a few can stand for billions."""
    seen = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal seen
        seen += 1
        if seen > limits.KEYS or depth > limits.NESTING:
            raise ValueError(f"it has over {limits.KEYS:,} values or {limits.NESTING} levels.")
        if isinstance(value, dict):
            return {str(key): convert(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item, depth + 1) for item in value]
        if isinstance(value, set):
            return sorted(map(str, value))
        return value if isinstance(value, str | int | float | None) else str(value)

    return convert(root, 0)
