"""Logs collectives: all of the first steps', and the latest on a stall, a failure and exit."""

from __future__ import annotations

import bisect
import time
from collections import deque
from typing import Any

from ..instrument import Instrument, Step
from .calls import MOST_KEPT, Calls
from .groups import Groups
from .recorder import Recorder, is_incomplete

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
        self._last_step = 0
        self._recorded_ns = self._made_ns = time.time_ns()  # what came before is logged

    def after_update(self, step: Step) -> None:
        if step.number != self._last_step:
            self._step_ends_ns.append(time.time_ns())
            self._last_step = step.number
        if step.number <= WHOLE_STEPS and self.probe.journal.world_size > 1:
            self._log(self._recorder.entries(), MOST_KEPT)

    def on_exit(self) -> None:
        self.log_latest()

    def log_latest(self) -> None:
        if self.probe.journal.rank is not None and self.probe.journal.world_size > 1:
            self._log(self._recorder.entries(), LATEST)

    def status(self) -> tuple[list[Any], bool]:
        return self._recorder.status()

    def standing(self, thread: int) -> dict[str, Any]:
        """Log the latest calls, and say how far each group has got and what is incomplete."""
        if self.probe.journal.world_size == 1:
            return {}
        awaited = self._calls.awaited.get(thread)  # first: what came before it must be counted
        entries = self._recorder.entries()
        self._log(entries, LATEST)
        collectives = [entry for entry in entries if not entry.get("is_p2p")]
        reached = self._groups.issued() | dict(map(self._recorder.position, collectives))
        incomplete = [entry for entry in entries if is_incomplete(entry)]
        own = [entry for entry in incomplete if str(entry.get("thread_id")) == str(thread)]
        pending = [self._call(entry) for entry in (own or incomplete)[:MOST_INCOMPLETE]]
        if awaited is not None:
            pending = [awaited.fields()]
        return {"reached": reached, "pending": pending, "blocked": awaited is not None}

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
