"""What a command costs beside a live run, at its step 100,000 and at its step 100."""

import json
import time
from functools import partial

from benchmarks.long_run import LongRun
from benchmarks.results import Row
from benchmarks.timing import interleave, seconds
from benchmarks.workspace import TRACKER, Workspace, environment, output
from tracker.monitor import published

_SHORT, _LONG = 100, 100_000
_CATCH_UP_S = 900
_MAX_STEPS_BEHIND = 3  # a step comes with each command, and what is published is a second old
_COMMANDS = {
    "status": (["status", "latest", "--json"], lambda said: said["ranks"][0]["steps"]),
    "runs": (["runs", "--json"], lambda said: said[0]["steps"]),
    "sql": (
        ["sql", "--format", "json", "SELECT max(step) AS step FROM steps"],
        lambda said: said[0]["step"],
    ),
}


def beside_a_live_run(workspace: Workspace) -> list[Row]:
    """No supervisor follows the runs, so the long one is left to the first command's follower."""
    runs = {steps: LongRun(workspace, "replicated", steps) for steps in (_SHORT, _LONG)}
    try:
        for steps, run in runs.items():
            run.train(steps)
        first = {steps: _time(run, "status") for steps, run in runs.items()}
        _wait_for_follower(runs[_LONG])
        turns = {
            f"{name} {steps}": partial(_time, run, name)
            for name in _COMMANDS
            for steps, run in runs.items()
        }
        took = interleave(turns, rounds=3)
    finally:
        for run in runs.values():
            run.finish()
    rows = []
    for name in _COMMANDS:
        early, late = took[f"{name} {_SHORT}"], took[f"{name} {_LONG}"]
        what = f"`tracker {name}` beside a live run at step 100,000"
        measured, beside = f"{late / early:.2f}× ({late:.2f} s)", f"at step 100: {early:.2f} s"
        rows.append(Row(what, measured, beside, "≤ 1.5×", late <= 1.5 * early))
    early, late = first[_SHORT], first[_LONG]
    what = "The first command after 100,000 steps that nothing has followed"
    measured, beside = f"{late / early:.0f}× ({late:.0f} s)", f"after 100: {early:.2f} s"
    return [*rows, Row(what, measured, beside, "≤ 1.5×", late <= 1.5 * early)]


def _time(run: LongRun, name: str) -> float:
    arguments, step_in = _COMMANDS[name]
    run.train(1)
    said: list[str] = []
    took = seconds(lambda: said.append(output([*TRACKER, *arguments], environment(run.data))))
    if not 0 <= run.steps - (step := step_in(json.loads(said[0]))) <= _MAX_STEPS_BEHIND:
        raise RuntimeError(f"`tracker {name}` gave step {step}, and not {run.steps}")
    return took


def _wait_for_follower(run: LongRun) -> None:
    deadline = time.monotonic() + _CATCH_UP_S
    while published.current(run.folder, run.folder.logs()) is None:
        if time.monotonic() > deadline:
            raise RuntimeError("no follower has published the run")
        time.sleep(0.5)
