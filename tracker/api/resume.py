"""Reads where a run that is being resumed had got to.

It reads the few lines that it needs by itself, since a job may lack the decoder's library.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracker.analysis.description import Description, describe
from tracker.errors import TrackerError, UsageError
from tracker.logs.folder import DataFolder, LogFile, RunFolder, check_run_id
from tracker.runners.probe.events import (
    FORMAT,
    MediaEvent,
    MetricsEvent,
    PackedMetricsEvent,
    RunEvent,
    UpdateEvent,
)
from tracker.runners.probe.log import unpack
from tracker.runners.probe.masking import is_masked

_START = re.compile(rb'\{"crc":"([0-9a-f]{8})",("type":"(\w+)")')
_STEP = re.compile(rb',"time":[^,]*,"step":(-?[0-9]+),')  # saves parsing a million lines
_UPDATES, _NUMBERS = (RunEvent.TYPE, UpdateEvent.TYPE), (MetricsEvent.TYPE, PackedMetricsEvent.TYPE)
_LOGGED = (*_NUMBERS, MediaEvent.TYPE)


class Unreadable(TrackerError):
    """A later version of tracker wrote the run."""


def find_resumed(
    data: DataFolder, run_id: str, resume: object, rank: int | None
) -> tuple[Description | None, int]:
    """Its description, or None if it is new, and its next step. Raises if `resume` forbids it."""
    check_run_id(run_id)
    logs = data.run(run_id).logs()
    updates: list[UpdateEvent] = []
    next_step, exists = 0, False
    for log in logs:
        writer = _writer(log).get("rank")
        if writer not in (None, 0, rank):
            continue
        # The logs of other ranks do not show an earlier attempt: they may have just started.
        exists |= writer == (rank or 0) or rank is None
        wanted = _UPDATES + _LOGGED if writer in (None, rank or 0) else _UPDATES
        for kind, line, end in _lines(log, wanted):
            if kind in _UPDATES:
                updates.append(_update(json.loads(line)))
            else:
                step = found[1] if (found := _STEP.match(line, end)) else _last_step(line)
                next_step = max(next_step, int(step or 0) + 1)
    if resume == "must" and not exists and not (rank and logs):
        raise UsageError(f"resume='must', but {data.path} holds no run with the id {run_id!r}.")
    if resume == "never" and exists:
        raise UsageError(f"resume='never', but a run with the id {run_id!r} exists.")
    description = describe(sorted(updates, key=lambda event: event.time))
    readable = replace(description, config=_unmasked(description.config))
    return (readable, next_step) if exists else (None, 0)


def logged_before(folder: Path, rank: int, own_log: str | None) -> Iterator[tuple[str, float]]:
    """The keys and values of a rank's earlier attempts, oldest first."""
    # The job may write in a spool, which holds this launch alone.
    homes = DataFolder.from_environment().run(folder.name), RunFolder(folder)
    named = {log.name: log for home in homes for log in home.logs()}
    named.pop(Path(own_log or "").stem, None)
    writers = ((_writer(log), log) for log in named.values())
    own = [(w["time"], log) for w, log in writers if w and (w.get("rank") or 0) == rank]
    for _, log in sorted(own, key=lambda entry: entry[0]):
        for kind, line, _ in _lines(log, _NUMBERS):
            fields = json.loads(line)
            if kind == PackedMetricsEvent.TYPE:
                keys, numbers = fields["keys"], unpack("d", fields["values"])
                cells = unpack("I", fields.get("cells") or "") or range(len(numbers))
                yield from zip((keys[cell % len(keys)] for cell in cells), numbers)
            else:
                values = (fields.get("values") or {}).items()
                yield from ((key, float(v) if isinstance(v, str) else v) for key, v in values)


def _last_step(line: bytes) -> Any:
    fields = json.loads(line)
    return max(0, *unpack("q", fields["steps"])) if "steps" in fields else fields.get("step")


def _lines(log: LogFile, kinds: tuple[str, ...]) -> Iterator[tuple[str, bytes, int]]:
    """The intact events of these types: the type, the line, and where the type ends in it."""
    with log.open() as file:
        for line in file:
            start = _START.match(line)
            if start is None or (kind := start[3].decode()) not in kinds:
                continue
            if zlib.crc32(line[start.start(2) : -1]) == int(start[1], 16):
                yield kind, line, start.end()


def _writer(log: LogFile) -> dict[str, Any]:
    """The fields of its `process` event. Empty if that is not there yet, or is damaged."""
    first: dict[str, Any] = next((json.loads(line) for _, line, _ in _lines(log, ("process",))), {})
    format = first.get("format", FORMAT)
    if not isinstance(format, int) or format > FORMAT:
        raise Unreadable(f"{log.path} has a later log format, {format}. Upgrade tracker.")
    return first


def _update(fields: dict[str, Any]) -> UpdateEvent:
    event = UpdateEvent(**fields)
    # `run.config` did not hold arguments and a framework's settings then either.
    unasked = set(event.unasked)
    event.config = {k: v for k, v in (event.config or {}).items() if k not in unasked}
    event.settings = None
    return event


def _unmasked(config: dict[str, Any]) -> dict[str, Any]:
    """A secret was never stored, and the script must not take `***` for it."""
    return {
        key: _unmasked(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if isinstance(value, dict) or not is_masked(value)
    }
