"""Logs collectives: all of the first steps', and the latest on a stall, a failure and exit."""

from __future__ import annotations

import bisect
import math
import os
import sys
import threading
import time
from collections import deque

from ... import stacks
from ...core import Instrument, Step
from ...events import Collective, CollectivesEvent, StallEvent, WarningEvent
from ..timing.gpu_timeline import GpuPosition
from ..timing.phases import Phases
from .calls import MAX_KEPT, MAX_PENDING, Calls, channel_name
from .flight_recorder import Entry, FlightRecorder, is_incomplete, is_on_nccl
from .groups import FLIGHT_RECORDER_SIZES, Groups

FULLY_LOGGED_STEPS = 3
LATEST_CALLS = 24


class CollectiveHistory(Instrument):
    name = "collectives"

    def attach(self) -> None:
        self._groups, self._calls = self.probe.instrument(Groups), self.probe.instrument(Calls)
        self._recorder = FlightRecorder(self._groups)
        self.on_rank()

    def on_rank(self) -> None:
        self._step_ends_ns: deque[int] = deque(maxlen=MAX_KEPT)
        self._last_step, self._has_warned = 0, False
        self._recorded_ns = self._made_ns = time.time_ns()  # what came before is logged

    def after_update(self, step: Step) -> None:
        if step.number != self._last_step:
            self._step_ends_ns.append(time.time_ns())
            self._last_step = step.number
        if step.number <= FULLY_LOGGED_STEPS and self.probe.log.world_size > 1:
            entries = self._recorder.entries()
            self._log(entries, MAX_KEPT)
            self._unrecorded(entries)

    def log_latest(self) -> None:
        if self.probe.log.rank is not None and self.probe.log.world_size > 1:
            self._log(self._recorder.entries(), LATEST_CALLS)

    on_exit = log_latest

    def status(self) -> tuple[list[int], bool]:
        return self._recorder.status()

    def describe(self, stall: StallEvent, thread: int, position: GpuPosition | None) -> None:
        """Log the latest calls, and add to a stall each group's count and what is pending."""
        if self.probe.log.world_size == 1:
            return
        awaited = self._calls.awaited.get(thread)  # first: what came before it must be counted
        entries = self._recorder.entries()
        self._log(entries, LATEST_CALLS)
        collectives = [entry for entry in entries if not entry.get("is_p2p")]
        unrecorded = self._unrecorded(entries)
        reached = self._groups.issued() | unrecorded
        reached.update(map(self._recorder.position, collectives))
        incomplete = _of_training([entry for entry in entries if is_incomplete(entry)], thread)
        on_nccl = list(filter(is_on_nccl, incomplete))
        on_host = (entry for entry in incomplete if not (is_on_nccl(entry) or entry.get("is_p2p")))
        pending = list(map(self._call, on_host))
        if on_nccl:
            calls = [(entry["time_created_ns"], self._nccl_call(entry)) for entry in on_nccl]
            running, queued = _running_and_queued(calls, position, self.probe.log.rank)
            pending = running or pending
            timeouts = ((one["time_created_ns"] / 1e9, one["timeout_ms"] / 1e3) for one in on_nccl)
            due, timeout = min((created + seconds, seconds) for created, seconds in timeouts)
            stall.queued, stall.timeout = queued or None, (round(due, 1), round(timeout, 1))
        if awaited is not None and not (awaited.backend and on_nccl):
            pending = [call.record() for call in (awaited, *self._calls.unconfirmed.copy())]
            if not awaited.is_p2p:  # NCCL records none until it has connected to the peers
                reached[awaited.group] = max(awaited.seq, reached.get(awaited.group, 0))
        stall.reached, stall.pending = reached or None, pending[:MAX_PENDING] or ()
        stall.blocked, stall.unrecorded = awaited is not None, bool(unrecorded)

    def _unrecorded(self, entries: list[Entry]) -> dict[str, int]:
        """The counts of NCCL's groups, if the Flight Recorder shows none of their collectives."""
        groups = ((group, handle) for group, handle in self._groups.current() if group.nccl)
        counts = {one.name: one.issued(handle) for one, handle in groups if len(one.ranks) > 1}
        # One may be counted and not yet recorded, while the ranks connect.
        if max(counts.values(), default=0) < 2 or any(map(is_on_nccl, entries)):
            return {}
        if not self._has_warned:
            self._has_warned = True
            self.probe.emit(WarningEvent(message=_why_unrecorded()))
        return counts

    def _nccl_call(self, entry: Entry) -> Collective:
        """A send or receive is told as Python made it, with the number that its peer gives it."""
        if entry.get("is_p2p"):
            made = (call for call in reversed(self._calls.recent.copy()) if call.is_p2p)
            if call := next((one for one in made if one.time_ns <= entry["time_created_ns"]), None):
                return call.record()
        record, caller = self._call(entry), self.probe.instrument(Phases).backward_caller
        is_of_backward = entry.get("thread_name", "pt_autograd").startswith("pt_autograd")
        if not record.site and is_of_backward and caller:
            record.site = stacks.site([caller])
        return record

    def _call(self, entry: Entry) -> Collective:
        ends = list(self._step_ends_ns)
        later = len(ends) - bisect.bisect(ends, entry["time_created_ns"])
        return self._recorder.call(entry, self._last_step - later + 1)

    def _log(self, entries: list[Entry], most: int) -> None:
        """Each call once. Without a Flight Recorder, those made in Python stand in."""
        timed = ((entry["time_created_ns"], entry) for entry in entries)
        recorded = [(ns, entry) for ns, entry in timed if ns > self._recorded_ns]
        made = [call for call in self._calls.recent.copy() if call.time_ns > self._made_ns]
        calls = [(ns, self._call(one)) for ns, one in recorded[-most:] if not one.get("is_p2p")]
        own = [call for call in made if call.is_p2p or not entries]
        calls += [(call.time_ns, call.record()) for call in own[-most:]]
        if recorded:
            self._recorded_ns = recorded[-1][0]
        if made:
            self._made_ns = made[-1].time_ns
        if calls:
            calls.sort(key=lambda pair: pair[0])
            self.probe.emit(CollectivesEvent(entries=[call for _, call in calls]))


def _running_and_queued(
    calls: list[tuple[int, Collective]], position: GpuPosition | None, rank: int | None
) -> tuple[list[Collective], dict[str, int]]:
    """Of incomplete NCCL calls with their times: those that may be running, and the first `seq` of
    each channel that cannot be.

    The host issues calls long before the GPU starts them. For its peers, a call that the GPU has
    not come to is one that the rank has not made.
    """
    passed_ns, next_ns, _ = position or (0, math.inf, "")
    running: list[Collective] = []
    queued: dict[str, int] = {}
    groups: set[str] = set()  # a group runs its collectives one at a time
    holds_the_stream = False
    for time_ns, call in calls:
        channel, has_started, is_queued = call.group or "", time_ns < passed_ns, time_ns > next_ns
        if call.op in ("send", "recv"):
            channel = channel_name(channel, call.op, rank, call.peer)
        else:
            # With no mark between two collectives, take the order that NCCL asks ranks to keep.
            is_queued |= not has_started and (holds_the_stream or channel in groups)
            holds_the_stream |= not has_started
            groups.add(channel)
        if is_queued:
            queued.setdefault(channel, call.seq or 0)
        else:
            call.started = has_started or None
            running.append(call)
    return running, queued


def _of_training(entries: list[Entry], thread: int) -> list[Entry]:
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
