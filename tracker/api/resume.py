"""Reads where a run that is being resumed had got to."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tracker.analysis.description import Description, describe
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder, RunFolder, check_run_id, is_run_id
from tracker.logs.reader import all_events, writer_of
from tracker.runners.probe.events import MediaEvent, MetricsEvent, UpdateEvent
from tracker.runners.probe.masking import is_masked


@dataclass(frozen=True)
class ResumedRun:
    description: Description
    next_step: int


def stored_id(given: str) -> str:
    """The id in the data folder. W&B takes ids such as `exp 1`, which are made fit for a path."""
    if is_run_id(given) or not re.fullmatch(r"[^:;,#?/']+", given):
        return given
    readable = "-".join(re.findall(r"[A-Za-z0-9_]+", given))[:100]
    digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()[:8]
    return f"{readable}-{digest}".lstrip("-")


def find_resumed(
    data: DataFolder, run_id: str, resume: object, rank: int | None
) -> ResumedRun | None:
    """None for an id that is new. Raises where `resume` asks for the opposite."""
    check_run_id(run_id)
    folder = data.run(run_id)
    resumed = _read(folder, rank)
    if resume == "must" and resumed is None and not (rank and folder.logs()):
        raise UsageError(f"resume='must', but {data.path} holds no run with the id {run_id!r}.")
    if resume == "never" and resumed is not None:
        raise UsageError(f"resume='never', but a run with the id {run_id!r} exists.")
    return resumed


def _read(folder: RunFolder, rank: int | None) -> ResumedRun | None:
    """The logs of other ranks do not show an earlier attempt: they may have just started."""
    updates: list[UpdateEvent] = []
    next_step, exists = 0, False
    for log in folder.logs():
        writer = (first := writer_of(log)) and first.rank
        if writer not in (None, 0, rank):
            continue
        exists |= writer == (rank or 0) or rank is None
        for event in all_events(log):
            if isinstance(event, UpdateEvent):
                # `run.config` did not hold arguments and a framework's settings then either.
                unasked = set(event.unasked)
                event.config = {k: v for k, v in (event.config or {}).items() if k not in unasked}
                updates.append(event)
            elif isinstance(event, MetricsEvent | MediaEvent) and writer in (None, rank or 0):
                next_step = max(next_step, (event.step or 0) + 1)
    description = describe(sorted(updates, key=lambda event: event.time))
    readable = replace(description, config=_unmasked(description.config))
    return ResumedRun(readable, next_step) if exists else None


def _unmasked(config: dict[str, Any]) -> dict[str, Any]:
    """A secret was never stored, and the script must not take `***` for it."""
    return {
        key: _unmasked(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if isinstance(value, dict) or not is_masked(value)
    }


def logged_before(folder: Path, rank: int, own_log: str | None) -> Iterator[dict[str, float]]:
    """The values of a rank's earlier attempts, oldest first."""
    # The job may write in a spool, which holds this launch alone.
    homes = DataFolder.from_environment().run(folder.name), RunFolder(folder)
    named = {log.name: log for home in homes for log in home.logs()}
    named.pop(Path(own_log or "").stem, None)
    own = [
        (w.time, log) for log in named.values() if (w := writer_of(log)) and (w.rank or 0) == rank
    ]
    for _, log in sorted(own, key=lambda entry: entry[0]):
        yield from (event.values for event in all_events(log) if isinstance(event, MetricsEvent))
