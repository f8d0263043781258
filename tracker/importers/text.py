"""Reads text and YAML files that someone else wrote, within the limits."""

import codecs
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer.utils import identify_sig_or_bom

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import limits

# Only these can be told for certain. A guess at a code page would change letters in silence.
_UNICODE = ["utf_8", "utf_16", "utf_32"]
_BLOCK_BYTES = 1 << 21
_LINE = re.compile(r"\ufeff?([^\r\n]*(?:\r\n?|\n)|[^\r\n]+)")  # joined files have several marks


def read_text(path: Path, encoding: str | None = None) -> str:
    return "".join(blocks(path, encoding))


def blocks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """A file's text, some whole lines at a time."""
    with path.open("rb") as file:
        data = file.read(size := min(_BLOCK_BYTES, limits.RECORD_BYTES))
        marked, _ = identify_sig_or_bom(data)
        usual = marked if marked in _UNICODE else "utf_8"
        decoder = codecs.getincrementaldecoder(encoding or usual)()
        try:
            text = decoder.decode(data).removeprefix("\ufeff")
            while data := file.read(size):
                # A last `\r` may be half of a line's end.
                if end := max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1:
                    yield text[:end]
                text = text[end:] + decoder.decode(data)
                if len(text) > limits.RECORD_BYTES and _starts_with_long_line(text):
                    limit = phrases.size(limits.RECORD_BYTES)
                    raise UsageError(f"{path} has a line of over {limit}.")
            if text := text + decoder.decode(b"", final=True):
                yield text
        except UnicodeError as error:
            raise UsageError(
                f"{path} is not {encoding or 'utf-8'} text. "
                "Name its encoding, as in --encoding cp1252."
            ) from error


def _starts_with_long_line(text: str) -> bool:
    return all(text.find(end, 0, limits.RECORD_BYTES) < 0 for end in "\r\n")


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def lines(text: str) -> Iterator[str]:
    """With their ends. `str.splitlines` would also split at characters that a cell may hold."""
    return (line[1] for line in _LINE.finditer(text))


def after_lines(text: str, count: int) -> str:
    *_, last = itertools.islice(_LINE.finditer(text), count)
    return text[last.end() :]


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
