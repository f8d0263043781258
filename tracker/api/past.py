"""What a run that is being resumed had come to."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tracker.analysis.description import Description
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder, RunFolder, check_run_id, is_run_id
from tracker.logs.reader import all_events, header
from tracker.runners.probe.events import Event
from tracker.runners.probe.masking import is_masked


@dataclass(frozen=True)
class Past:
    description: Description
    next_step: int


def stored_id(given: str) -> str:
    """The id in the data folder. W&B takes ids such as `exp 1`, which are made fit for a path."""
    if is_run_id(given) or not re.fullmatch(r"[^:;,#?/']+", given):
        return given
    readable = "-".join(re.findall(r"[A-Za-z0-9_]+", given))[:100]
    digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()[:8]
    return f"{readable}-{digest}".lstrip("-")


def find_past(data: DataFolder, run_id: str, resume: object, rank: int | None) -> Past | None:
    """None for an id that is new. Raises where `resume` asks for the opposite."""
    check_run_id(run_id)
    folder = data.run(run_id)
    past = _read(folder, rank)
    if resume == "must" and past is None and not (rank and folder.logs()):
        raise UsageError(f"resume='must', but {data.path} holds no run with the id {run_id!r}.")
    if resume == "never" and past is not None:
        raise UsageError(f"resume='never', but a run with the id {run_id!r} exists.")
    return past


def _read(folder: RunFolder, rank: int | None) -> Past | None:
    """The logs of other ranks are no sign of a past: those ranks may have just started."""
    said: list[Event] = []
    next_step, was_here = 0, False
    for log in folder.logs():
        events = all_events(log)
        writer = next(events, {}).get("rank")
        if writer not in (None, 0, rank):
            continue
        was_here |= writer == (rank or 0) or rank is None
        for event in events:
            if event["type"] in ("run", "update"):
                said.append(_as_the_script_gave_it(event))
            elif writer in (None, rank or 0) and event["type"] in ("metrics", "media"):
                next_step = max(next_step, (event.get("step") or 0) + 1)
    description = Description()
    for event in sorted(said, key=lambda event: event["time"]):
        description = description.after(event)
    readable = replace(description, config=_unmasked(description.config))
    return Past(readable, next_step) if was_here else None


def _as_the_script_gave_it(event: Event) -> Event:
    """Without arguments and a framework's settings, which `run.config` did not hold then either."""
    unasked = set(event.get("unasked", ()))
    return event | {
        "config": {k: v for k, v in event.get("config", {}).items() if k not in unasked}
    }


def _unmasked(config: dict[str, Any]) -> dict[str, Any]:
    """A secret was never stored, and the script must not take `***` for it."""
    return {
        key: _unmasked(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if isinstance(value, dict) or not is_masked(value)
    }


def logged_before(folder: Path, rank: int, own_log: str | None) -> Iterator[dict[str, Any]]:
    """The values of a rank's earlier attempts, oldest first."""
    # The job may write in a spool, which holds this launch alone.
    homes = DataFolder.from_environment().run(folder.name), RunFolder(folder)
    named = {log.name: log for home in homes for log in home.logs()}
    named.pop(Path(own_log or "").stem, None)
    logs = [(header(log), log) for log in named.values()]
    for first, log in sorted(logs, key=lambda entry: entry[0].get("time", 0)):
        if first.get("rank", 0) == rank:
            yield from (event["values"] for event in all_events(log) if event["type"] == "metrics")
