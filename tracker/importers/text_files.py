"""Reads text and YAML files that someone else wrote, within the limits."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from tracker.errors import UsageError
from tracker.importers import limits


def lines(
    path: Path, encoding: str | None = None, advance: Callable[[int], None] | None = None
) -> Iterator[str]:
    """With their ends. Without `encoding`, the file is UTF-8, UTF-16 or UTF-32."""
    with path.open("rb") as start:
        encoding = encoding or json.detect_encoding(start.read(4))
    with path.open(encoding=encoding, newline="") as file:
        try:
            while line := file.readline(limits.RECORD_BYTES + 1):
                if len(line) > limits.RECORD_BYTES:
                    raise UsageError(f"{path} has a line of over {size(limits.RECORD_BYTES)}.")
                if advance:
                    advance(len(line))
                yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            raise UsageError(
                f"{path} is not {encoding} text. Name its encoding, as in --encoding cp1252."
            ) from error


def size(amount: int) -> str:
    if amount >= limits.GIB:
        return f"{amount / limits.GIB:,.4g} GiB"
    return f"{amount / limits.MIB:.4g} MiB"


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


def yaml_mapping(path: Path, encoding: str | None = None) -> dict[str, Any]:
    if path.stat().st_size > limits.RECORD_BYTES:
        raise UsageError(f"{path} is over {size(limits.RECORD_BYTES)}.")
    try:
        loaded = plain(yaml.load("".join(lines(path, encoding)), _DataLoader) or {})
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UsageError(f"{path} cannot be read as YAML: {reason}") from error
    if not isinstance(loaded, dict):
        raise UsageError(f"{path} does not hold names and values.")
    return loaded


def plain(root: Any) -> Any:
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
