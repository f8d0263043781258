"""Decides a run's status: running, hung, or how it ended."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from tracker.analysis.assessment import Status
from tracker.analysis.findings import Finding
from tracker.analysis.state import Node, Process, RunState, exit_code, first_kill

_STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL}


class Outcome(NamedTuple):
    status: Status
    ended_at: float | None = None
    exit_code: int | None = None


def outcome(run: RunState, members: Sequence[Process], findings: Sequence[Finding]) -> Outcome:
    last = max(run.attempts)
    has_no_ranks_yet = run.attempts[last].is_superseded
    nodes = run.latest_launch if has_no_ranks_yet else run.attempts[last].nodes
    hangs = (f for f in findings if f.kind == "hang" and f.attempt == last and not f.resolved)
    stalled = not has_no_ranks_yet and any(hangs)
    if not run.over:
        return Outcome(Status.HUNG if stalled else Status.RUNNING)
    members = [process for process in members if process.node in nodes or not process.node.key]
    # Whoever started an actor or an inference server ends it by a signal.
    members = [p for p in members if p.rank is not None or not p.is_inference] or members
    newest = max(members, key=lambda process: process.started, default=None)
    if (code := exit_code(nodes)) is not None:
        ended_at = max(node.ended.time for node in nodes if node.ended)
        if newest is None or newest.node.key or newest.started <= ended_at:
            crashed = any(f.kind == "crash" and f.attempt == last for f in findings)
            return Outcome(_supervised(nodes, code, stalled, crashed), ended_at, code)
    if newest is None:
        heard = (node.supervisor.last_time for node in nodes if node.supervisor)
        return Outcome(Status.LOST, max(heard, default=None))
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


def _supervised(nodes: Sequence[Node], code: int, stalled: bool, crashed: bool) -> Status:
    if kill := first_kill(nodes):
        return Status.HUNG if kill.reason == "hang" else Status.KILLED
    if code == 0:
        return Status.FINISHED
    if crashed and len(nodes) > 1:  # a scheduler answers a crash by signalling the other nodes
        return Status.FAILED
    signals = (event.number for node in nodes for event in node.signals)
    if _was_stopped(code) or not _STOPPING.isdisjoint(signals):
        return Status.HUNG if stalled else Status.KILLED
    return Status.FAILED


def _was_stopped(code: int) -> bool:
    """A shell gives 128 + n for a child that signal n ended."""
    return -code in _STOPPING or code - 128 in _STOPPING
