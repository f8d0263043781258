"""Logs collectives: all of the first steps', and the latest on a stall, a failure and exit."""

from __future__ import annotations

import bisect
import os
import sys
import threading
import time
from collections import deque
from typing import Any

from ...instrument import Instrument, Step
from . import frames
from .calls import MOST_KEPT, Calls
from .groups import FLIGHT_RECORDER_SIZES, Groups
from .pending import UNKNOWN, sort_out
from .phases import Phases
from .recorder import Recorder, is_incomplete, is_on_nccl
from .timeline import Position

WHOLE_STEPS = 3
LATEST = 24
MOST_INCOMPLETE = 16


class Collectives(Instrument):
    name = "collectives"

    def attach(self) -> None:
        self._groups, self._calls = self.probe.instrument(Groups), self.probe.instrument(Calls)
        self._recorder = Recorder(self._groups)
        self.on_rank()

    def on_rank(self) -> None:
        self._step_ends_ns: deque[int] = deque(maxlen=MOST_KEPT)
        self._last_step, self._is_blind = 0, False
        self._recorded_ns = self._made_ns = time.time_ns()  # what came before is logged

    def after_update(self, step: Step) -> None:
        if step.number != self._last_step:
            self._step_ends_ns.append(time.time_ns())
            self._last_step = step.number
        if step.number <= WHOLE_STEPS and self.probe.journal.world_size > 1:
            entries = self._recorder.entries()
            self._log(entries, MOST_KEPT)
            self._unrecorded(entries)

    def on_exit(self) -> None:
        self.log_latest()

    def log_latest(self) -> None:
        if self.probe.journal.rank is not None and self.probe.journal.world_size > 1:
            self._log(self._recorder.entries(), LATEST)

    def status(self) -> tuple[list[Any], bool]:
        return self._recorder.status()

    def standing(self, thread: int, position: Position | None) -> dict[str, Any]:
        """Log the latest calls, and say how far each group has got and what is incomplete."""
        if self.probe.journal.world_size == 1:
            return {}
        awaited = self._calls.awaited.get(thread)  # first: what came before it must be counted
        entries = self._recorder.entries()
        self._log(entries, LATEST)
        collectives = [entry for entry in entries if not entry.get("is_p2p")]
        unrecorded = self._unrecorded(entries)
        reached = self._groups.issued() | unrecorded
        reached.update(map(self._recorder.position, collectives))
        stall = {"reached": reached, "blocked": awaited is not None, "unrecorded": bool(unrecorded)}
        incomplete = _of_training([entry for entry in entries if is_incomplete(entry)], thread)
        on_nccl = list(filter(is_on_nccl, incomplete))
        on_host = (entry for entry in incomplete if not (is_on_nccl(entry) or entry.get("is_p2p")))
        pending = list(map(self._call, on_host))
        if on_nccl:
            calls = [(entry["time_created_ns"], self._nccl_call(entry)) for entry in on_nccl]
            running, queued = sort_out(calls, position or UNKNOWN, self.probe.journal.rank)
            pending = running or pending
            due = min(
                (one["time_created_ns"] / 1e6 + one["timeout_ms"], one["timeout_ms"])
                for one in on_nccl
            )
            stall.update(queued=queued, timeout=[round(ms / 1000, 1) for ms in due])
        if awaited is not None and not (awaited.backend and on_nccl):
            pending = [awaited.fields()]
            if not awaited.is_transfer:  # NCCL records none until it has connected to the peers
                reached[awaited.group] = max(awaited.seq, reached.get(awaited.group, 0))
        return {**stall, "pending": pending[:MOST_INCOMPLETE]}

    def _unrecorded(self, entries: list[dict[str, Any]]) -> dict[str, int]:
        """The counts of NCCL's groups, if the Flight Recorder shows none of their collectives."""
        groups = ((group, handle) for group, handle in self._groups.current() if group.nccl)
        counts = {one.name: one.issued(handle) for one, handle in groups if len(one.ranks) > 1}
        # One may be counted and not yet recorded, while the ranks connect.
        if max(counts.values(), default=0) < 2 or any(map(is_on_nccl, entries)):
            return {}
        if not self._is_blind:
            self._is_blind = True
            self.probe.emit("warning", message=_why_unrecorded())
        return counts

    def _nccl_call(self, entry: dict[str, Any]) -> dict[str, Any]:
        """A send or receive is told as Python made it, with the number that its peer gives it."""
        if entry.get("is_p2p"):
            made = (call for call in reversed(self._calls.recent.copy()) if call.is_transfer)
            if call := next((one for one in made if one.time_ns <= entry["time_created_ns"]), None):
                return call.fields()
        fields, caller = self._call(entry), self.probe.instrument(Phases).backward_caller
        is_of_backward = entry.get("thread_name", "pt_autograd").startswith("pt_autograd")
        if "site" not in fields and is_of_backward and caller:
            fields["site"] = frames.site([caller])
        return fields

    def _call(self, entry: dict[str, Any]) -> dict[str, Any]:
        ends = list(self._step_ends_ns)
        later = len(ends) - bisect.bisect(ends, entry["time_created_ns"])
        return {"step": self._last_step - later + 1, **self._recorder.call(entry)}

    def _log(self, entries: list[dict[str, Any]], most: int) -> None:
        """Each call once. Without a Flight Recorder, those made in Python stand in."""
        recorded = [(entry["time_created_ns"], entry) for entry in entries]
        recorded = [pair for pair in recorded if pair[0] > self._recorded_ns]
        made = [call for call in self._calls.recent.copy() if call.time_ns > self._made_ns]
        calls = [(ns, self._call(one)) for ns, one in recorded[-most:] if not one.get("is_p2p")]
        own = [call for call in made if call.is_transfer or not entries]
        calls += [(call.time_ns, call.fields()) for call in own[-most:]]
        if recorded:
            self._recorded_ns = recorded[-1][0]
        if made:
            self._made_ns = made[-1].time_ns
        if calls:
            calls.sort(key=lambda pair: pair[0])
            self.probe.emit("collectives", entries=[call for _, call in calls])


def _of_training(entries: list[dict[str, Any]], thread: int) -> list[dict[str, Any]]:
    """Without those of the script's other threads, if any is left. Autograd's are its own."""
    started = (one for one in threading.enumerate() if type(one).__name__ != "_DummyThread")
    others = {str(one.ident) for one in started} - {str(thread)}
    return [entry for entry in entries if str(entry.get("thread_id")) not in others] or entries


def _why_unrecorded() -> str:
    torch = sys.modules["torch"]
    why = f"the Flight Recorder of torch {torch.__version__} does not show them"
    if name := next((one for one in FLIGHT_RECORDER_SIZES if os.environ.get(one) == "0"), None):
        why = f"{name} is 0"
    elif torch.version.hip:
        why = "reading the Flight Recorder can block a job on ROCm"
    return f"the NCCL collectives that torch itself issues: {why}. A hang names none of them."
