"""Reads where a run that is being resumed had got to."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracker.analysis.description import Description, describe
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder, RunFolder, check_run_id
from tracker.logs.reader import all_events, writer_of
from tracker.runners.probe.events import MediaEvent, MetricsEvent, UpdateEvent
from tracker.runners.probe.masking import is_masked


def find_resumed(
    data: DataFolder, run_id: str, resume: object, rank: int | None
) -> tuple[Description | None, int]:
    """Its description, or None if it is new, and its next step. Raises if `resume` forbids it."""
    check_run_id(run_id)
    logs = data.run(run_id).logs()
    updates: list[UpdateEvent] = []
    next_step, exists = 0, False
    for log in logs:
        writer = (first := writer_of(log)) and first.rank
        if writer not in (None, 0, rank):
            continue
        # The logs of other ranks do not show an earlier attempt: they may have just started.
        exists |= writer == (rank or 0) or rank is None
        for event in all_events(log):
            if isinstance(event, UpdateEvent):
                # `run.config` did not hold arguments and a framework's settings then either.
                unasked = set(event.unasked)
                event.config = {k: v for k, v in (event.config or {}).items() if k not in unasked}
                updates.append(event)
            elif isinstance(event, MetricsEvent | MediaEvent) and writer in (None, rank or 0):
                next_step = max(next_step, (event.step or 0) + 1)
    if resume == "must" and not exists and not (rank and logs):
        raise UsageError(f"resume='must', but {data.path} holds no run with the id {run_id!r}.")
    if resume == "never" and exists:
        raise UsageError(f"resume='never', but a run with the id {run_id!r} exists.")
    description = describe(sorted(updates, key=lambda event: event.time))
    readable = replace(description, config=_unmasked(description.config))
    return (readable, next_step) if exists else (None, 0)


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
