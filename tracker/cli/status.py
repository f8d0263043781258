"""`tracker status`: where every rank stands now."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import click

from tracker.analysis import phrases
from tracker.detectors.hang.detector import Hang
from tracker.detectors.waits import wording
from tracker.detectors.waits.explanation import stack_lines
from tracker.detectors.waits.places import Place, places
from tracker.launch.native_frames import Sighting, look_at
from tracker.logs.folder import DataFolder
from tracker.monitor import Monitor
from tracker.render import terminal
from tracker.store import Store

_MOST_LOOKED_AT = 8
_NATIVE_SHOWN = 12
# The ranks that hold the others up come first.
_HALTED = ("silent", "stalled", "waiting")


@click.command("status")
@click.argument("reference", metavar="RUN")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
def command(reference: str, as_json: bool) -> None:
    """Show where every rank of RUN stands now, with native frames where py-spy is installed."""
    data = DataFolder.from_environment()
    monitor = Monitor(data.run(Store(data).resolve(reference).id))
    monitor.poll()
    # Again, since the first reading of a long run leaves every rank's last word behind.
    now, run, latest = time.time(), monitor.poll(), monitor.analysis.latest
    reached = {
        one.rank: one.job_step for one in run.members if one.attempt == latest.attempt.number
    }
    job_step = latest.attempt.job_step
    ranks = [
        replace(
            place,
            doing=phrases.with_job_steps(place.doing, job_step),
            steps=reached.get(place.rank, 0),
        )
        for place in places(latest.attempt, latest.detector(Hang).standings, now)
    ]
    seen: dict[int, Sighting] = {}
    for place in (place for state in _HALTED for place in ranks if place.state == state):
        if len(seen) < _MOST_LOOKED_AT and (sighting := look_at(latest.attempt.ranks[place.rank])):
            seen[place.rank] = sighting
            if sighting.stopped:
                ranks[place.rank] = replace(place, state="stopped", doing="is stopped by a signal")
    native = {rank: sighting.frames for rank, sighting in seen.items()}
    if as_json:
        rows = [asdict(place) | {"native": native.get(place.rank, [])} for place in ranks]
        head = {"id": run.run_id, "status": run.status, "attempt": latest.attempt.number}
        click.echo(terminal.json_text(head | {"ranks": rows}))
        return
    click.echo(terminal.summary_text(run).partition("\n")[0])
    click.echo(_table(ranks) if ranks else "No rank has joined a process group or taken a step.")
    problems = dict.fromkeys(sighting.problem for sighting in seen.values() if sighting.problem)
    for line in (*_stacks(ranks, native), *problems):
        click.echo(phrases.printable(line))


def _table(ranks: list[Place]) -> str:
    def doing(place: Place) -> str:
        return place.doing + (f" for {phrases.ranks(place.waits_for)}" if place.waits_for else "")

    rows = []
    alike = wording.grouped((one.rank, (one.host, one.steps, doing(one))) for one in ranks)
    for (host, steps, text), numbers in alike.items():
        idle = min(ranks[number].idle or 0 for number in numbers)
        rows.append(
            (phrases.spans(numbers), host, steps, (idle and phrases.duration(idle)) or "", text)
        )
    return terminal.table(("rank", "host", "steps", "idle", "where"), rows)


def _stacks(ranks: list[Place], native: dict[int, list[dict[str, Any]]]) -> Iterator[str]:
    stacks = wording.grouped((one.rank, json.dumps(one.stack)) for one in ranks if one.stack)
    for stack, numbers in stacks.items():
        yield from stack_lines(numbers, json.loads(stack))
    shown = (
        (rank, tuple(map(_frame, own[-_NATIVE_SHOWN:]))) for rank, own in native.items() if own
    )
    for lines, numbers in wording.grouped(shown).items():
        yield f"Innermost frames of {phrases.ranks(numbers)}, from py-spy:"
        yield from lines


def _frame(frame: dict[str, Any]) -> str:
    line = f":{frame['line']}" if frame["line"] else ""
    return f"  {frame['file']}{line} in {frame['function'][:120]}"
