"""Gives a run what a process was holding back when it was killed."""

import os
from pathlib import Path

from tracker.logs.folder import LogFile, RunFolder
from tracker.logs.reader import all_events
from tracker.runners.probe.attempts import claim_attempt
from tracker.runners.probe.log import Log, stamp
from tracker.runners.probe.trials.buffer import PLACE, ROLE
from tracker.runners.probe.trials.sweep import Sweep, marks_of, name_of


def held_logs(first: RunFolder) -> list[LogFile]:
    marks = RunFolder(Path(marks_of(str(first.path))))
    return [log for log in marks.logs() if log.name.startswith(f"{ROLE}-")]


def adopt(held: LogFile, first: RunFolder, node: str | None) -> None:
    """As a log of the process's trial, or as the only one of the trial that it was beginning."""
    writer, *events = all_events(held)
    if places := [event for event in events if event["type"] == PLACE]:
        place, sweep = places[-1], Sweep(str(first.path))
        label = place.get("label") or sweep.claim_next(place["series"], place["key"])
        folder, is_new = sweep.open(label), not place.get("label")
        identity = {key: writer[key] for key in ("host", "pid", "parent")}
        identity |= {"node": node} if node else {}
        if is_rank := is_new and place["rank"] is not None:
            rank, size = place["rank"], place["world_size"]
            identity |= {"rank": rank, "world_size": size}
            identity["attempt"] = claim_attempt(folder, rank, size)
        log = Log(folder, "rank" if is_rank else "driver", **identity)
        if is_new and not place["rank"]:
            log.write("run", {"name": name_of(place["name"], label)})
        for event in events:
            if (kind := event.pop("type")) != PLACE:
                event.pop("crc", None)
                log.write(kind, event if kind != "update" else event | {"time": stamp()})
        if not is_new:
            log.write("handover", {})
        log.close()
    os.unlink(held.path)
