"""Says how a run stands, or how it ended."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from tracker.assessment import Status
from tracker.detectors.state import Process, RunState
from tracker.findings import Finding, Kind

_STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL}


@dataclass(frozen=True)
class Outcome:
    status: Status
    ended_at: float | None = None
    exit_code: int | None = None


def outcome(run: RunState, members: Sequence[Process], findings: Sequence[Finding]) -> Outcome:
    last = max(run.attempts)
    stalled = any(f.kind is Kind.HANG and f.attempt == last and not f.resolved for f in findings)
    if not run.over:
        return Outcome(Status.HUNG if stalled else Status.RUNNING)
    newest = max(members, key=lambda process: process.started, default=None)
    if run.ended and (newest is None or newest.started <= run.ended["time"]):
        code = run.ended["code"]
        return Outcome(_supervised(run, code, stalled), run.ended["time"], code)
    if newest is None:
        return Outcome(Status.LOST, run.supervisor.last_time if run.supervisor else None)
    # A run that was resumed, or imported again, ends as its latest processes did.
    latest = [
        process
        for process in members
        if process is newest
        or (process.rank is not None and newest.rank is not None and process.attempt == last)
        or (process.role == "driver" and process.last_time >= newest.started)
    ]
    ended_at = max(process.last_time for process in latest)
    codes = [process.exit_code for process in latest]
    if code := next(filter(None, codes), None):
        return Outcome(Status.KILLED if _was_stopped(code) else Status.FAILED, ended_at, code)
    if None in codes:
        return Outcome(Status.LOST, ended_at)
    return Outcome(Status.FINISHED, ended_at, 0)


def _supervised(run: RunState, code: int, stalled: bool) -> Status:
    if run.kill:
        return Status.HUNG if run.kill["reason"] == "hang" else Status.KILLED
    if code == 0:
        return Status.FINISHED
    if _was_stopped(code) or any(event["number"] in _STOPPING for event in run.signals):
        return Status.HUNG if stalled else Status.KILLED
    return Status.FAILED


def _was_stopped(code: int) -> bool:
    """A shell gives 128 + n for a child that signal n ended."""
    return -code in _STOPPING or code - 128 in _STOPPING
