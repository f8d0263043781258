"""The fields of W&B's records that we read, and the JSON values in them."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.protobuf_schema import message_classes

_MESSAGES = {
    # For a first pass, which leaves the rows of history unparsed.
    "Outline": {
        "history": (2, "bytes"),
        "config": (5, "Changes"),
        "run": (17, "Run"),
        "exit": (18, "Exit"),
        "environment": (26, "Environment"),
    },
    "Record": {
        "history": (2, "History"),
        "summary": (3, "Changes"),
        "output": (4, "Output"),
        "stats": (7, "Stats"),
        "artifact": (8, "Artifact"),
        "alert": (10, "Alert"),
        "metric": (12, "Metric"),
        "output_raw": (13, "Output"),
        "output_logger": (27, "LoggerLine"),
    },
    "Run": {
        "id": (1, "string"),
        "entity": (2, "string"),
        "project": (3, "string"),
        "config": (4, "Changes"),
        "group": (6, "string"),
        "job_type": (7, "string"),
        "name": (8, "string"),
        "notes": (9, "string"),
        "tags": (10, "*string"),
        "sweep": (12, "string"),
        "host": (13, "string"),
        "started": (17, "Time"),
        "git": (21, "Git"),
    },
    "Artifact": {"type": (4, "string"), "name": (5, "string")},
    "Alert": {
        "title": (1, "string"),
        "text": (2, "string"),
        "level": (3, "string"),
        "wait_milliseconds": (4, "int64"),
    },
    "Git": {"remote": (1, "string"), "commit": (2, "string")},
    "Environment": {
        "os": (1, "string"),
        "python": (2, "string"),
        "arguments": (5, "*string"),
        "program": (6, "string"),
        "git": (9, "Git"),
    },
    "Exit": {"code": (1, "int32"), "seconds": (2, "int32"), "milliseconds": (4, "int64")},
    "Time": {"seconds": (1, "int64"), "nanoseconds": (2, "int32")},
    "History": {"items": (1, "*Item")},
    "Changes": {"updates": (1, "*Item"), "removals": (2, "*Item")},
    "Item": {"key": (1, "string"), "path": (2, "*string"), "json": (16, "string")},
    "Output": {"is_stdout": (1, "bool"), "time": (2, "Time"), "text": (3, "bytes")},
    "LoggerLine": {"text": (1, "bytes")},
    "Stats": {"time": (2, "Time"), "items": (3, "*Item"), "sample": (4, "Sample")},
    "Sample": {"time": (1, "Time"), "process": (6, "Process"), "devices": (8, "*Device")},
    # Read as lists, which are empty where a value was not measured. A number would be 0.
    "Process": {"cpu_share": (1, "*double"), "memory_bytes": (2, "*uint64")},
    "Device": {
        "kind": (1, "int32"),
        "index": (2, "uint32"),
        "busy_share": (20, "*double"),
        "memory_bytes": (23, "*uint64"),
    },
    "Metric": {
        "name": (1, "string"),
        "pattern": (2, "string"),
        "step_metric": (4, "string"),
        "options": (6, "MetricOptions"),
        "summary": (7, "Statistics"),
        "goal": (8, "int32"),
        "control": (9, "MetricControl"),
        "is_from_pattern": (10, "bool"),
    },
    "MetricOptions": {"step_sync": (1, "bool"), "hidden": (2, "bool")},
    "MetricControl": {"overwrite": (1, "bool")},
    "Statistics": {
        name: (number, "bool")
        for number, name in enumerate(
            ("min", "max", "mean", "best", "last", "none", "copy", "first"), 1
        )
    },
}


def message_class(name: str) -> Any:
    return _classes()[name]


@functools.cache
def _classes() -> dict[str, Any]:
    return message_classes(_MESSAGES, syntax="proto3")  # which refuses text that is not UTF-8


@contextlib.contextmanager
def refusing(path: Path) -> Iterator[None]:
    """For records that pass their checksum, and still hold what no client writes."""
    try:
        yield
    except (DecodeError, ValueError, RecursionError) as error:
        reason = f"over {limits.NESTING} levels" if isinstance(error, RecursionError) else error
        raise UsageError(f"{path} has a record that cannot be read: {reason}") from error


def seconds(time: Any) -> float:
    found: float = time.seconds + time.nanoseconds / 1e9
    return found


def path_of(item: Any) -> list[str]:
    """Older clients give a key and nested JSON, newer ones the path to each leaf."""
    path: list[str] = item.path[:] or [item.key]
    if len(path) > limits.NESTING:
        raise ValueError(f"a key has over {limits.NESTING} levels.")
    return path


def apply(items: Iterable[Any], tree: dict[str, Any]) -> dict[str, Any]:
    """Put each item's value at its place in `tree`."""
    for item in items:
        *parents, name = path_of(item)
        place = tree
        for parent in parents:
            if not isinstance(place.get(parent), dict):
                place[parent] = {}
            place = place[parent]
        place[name] = json.loads(item.json)
    return tree
