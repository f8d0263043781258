"""Says that the rank is alive and, once it makes no progress, where it stands."""

from __future__ import annotations

import signal
import sys
import threading
import time
from typing import Any

from ...cuda import adopt_thread
from ...instrument import Instrument
from ..script import Metrics
from . import frames
from .calls import Calls
from .collectives import Collectives
from .effort import Effort
from .errors import headline
from .graphs import Graphs
from .groups import Groups
from .phases import Phases
from .timeline import Position

TICK_S = 0.5
CLOSE_TICK_S = 0.02  # catches an evaluation that mostly sleeps or waits for a device
BEAT_S = 2.0
STEPPING_BEAT_S = 10.0  # each step says as much
LONG_PAUSE_S = 10.0  # it is described whatever the run's pace, and so is any wait

# Where a thread stands while C++ code waits for a collective on its behalf.
_WAITS_IN = ("autograd/", "distributed/", "nn/parallel/", "futures/", "_ops.py")


class Heartbeat(Instrument):
    name = "heartbeat"
    _running: tuple[threading.Thread, threading.Event] | None = None

    def on_rank(self) -> None:
        self._halt()
        stop = threading.Event()
        thread = threading.Thread(
            target=self.probe.guard.run,
            args=(self.name, self._run, stop),
            name="tracker-heartbeat",
            daemon=True,
        )
        thread.start()
        self._running = thread, stop

    def on_exit(self) -> None:
        self._halt()

    def on_fork(self) -> None:
        self._running = None

    def _halt(self) -> None:
        # A thread that is inside torch when the interpreter ends aborts the process.
        running, self._running = self._running, None
        if running is not None:
            running[1].set()
            running[0].join(timeout=5)

    def _run(self, stop: threading.Event) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the job's
        pulse, wait = Pulse(self), TICK_S
        while wait and not stop.wait(wait) and self.probe.journal.rank is not None:
            wait = self.probe.guard.run(self.name, pulse.tick)


class Pulse:
    """The state of the heartbeat's thread."""

    def __init__(self, owner: Instrument) -> None:
        probe = self._probe = owner.probe
        self._groups, self._calls = probe.instrument(Groups), probe.instrument(Calls)
        self._phases, self._collectives = probe.instrument(Phases), probe.instrument(Collectives)
        self._graphs, self._metrics = probe.instrument(Graphs), probe.instrument(Metrics)
        self._device: Any = None  # the GPU that this thread has been set up for
        self._ticked = self._checked = self._beaten = self._stepped = time.monotonic()
        self._marker: tuple[Any, ...] = (0, *self._finished(), [])
        self._progress = 0  # checks that found some
        self._idle = self._pace = 0.0
        self._incomplete = False
        self._effort: Effort | None = None
        self._issued: dict[str, int] = {}
        self._position: Position | None = None
        # What the last `stall` of this pause said, and how long the pause was by then.
        self._described: tuple[Any, list[frames.Place], float] | None = None

    def tick(self) -> float:
        """Returns the time until the next one."""
        now = time.monotonic()
        # Time that the whole job spent suspended is no pause of its own.
        seconds, self._ticked = min(now - self._ticked, BEAT_S), now
        self._idle += seconds
        if now - self._checked >= 0.9 * TICK_S:
            self._checked = now
            self._check(now)
        stack = frames.places_of(self._phases.thread) if self._idle >= 2 * TICK_S else []
        if self._idle >= 2 * TICK_S:
            self._probe.release_step()
        self._probe.write_arrived()  # the host may never come to another hook
        if self._idle >= 2 * TICK_S:
            self._effort = self._effort or Effort()
            self._effort.look(stack, self._phases.activity, seconds)
        every = STEPPING_BEAT_S if now - self._stepped < BEAT_S else BEAT_S
        if now - self._beaten >= every or self._idle - seconds < BEAT_S <= self._idle:
            self._beaten = now
            self._beat(stack)
        unclear = self._described and self._effort and not (self._effort.busy or self._incomplete)
        return CLOSE_TICK_S if unclear and not _is_interactive() else TICK_S

    def _check(self, now: float) -> None:
        status = self._probe.guard.run(Collectives.name, self._collectives.status)
        completed, incomplete = status or ([], False)
        self._incomplete = incomplete or self._phases.thread in self._calls.awaited
        marker: tuple[Any, ...] = (self._probe.completed, *self._finished(), completed)
        if marker[0] != self._marker[0]:
            self._stepped = now
        if marker != self._marker:
            if self._described is not None:
                self._beaten = now - STEPPING_BEAT_S  # readers must hear at once that it is over
            self._marker, self._pace = marker, max(self._idle, 0.9 * self._pace)
            self._idle, self._effort, self._described = 0.0, None, None
            self._progress += 1

    def _finished(self) -> tuple[Any, ...]:
        # Another thread, such as a monitor of memory, may go on logging through any hang.
        logged = self._metrics.calls[self._phases.thread]
        return self._calls.finished, self._graphs.finished, logged

    def _beat(self, stack: list[frames.Place]) -> None:
        self._probe.guard.run(Metrics.name, self._metrics.keep_summary_written)
        beat: dict[str, Any] = {"step": self._marker[0] + 1, "progress": self._progress}
        issued = self._probe.guard.run(Groups.name, self._groups.issued) or {}
        issued.update(self._calls.transferred.copy())
        if news := {name: n for name, n in issued.items() if n != self._issued.get(name, 0)}:
            beat["issued"] = news
        self._issued = issued
        if self._effort is not None:
            self._effort.measure()
            beat.update(idle=round(self._idle, 1), still=round(self._effort.still, 1))
            beat.update(cpu=round(self._effort.cpu, 2), site=frames.site(stack))
            if _is_interactive():
                beat["interactive"] = True
            else:
                with self._graphs.between_captures() as may_ask:
                    self._position = self._ask_gpu() if may_ask else None
                    if self._is_worth_describing(stack):
                        self._describe(stack, may_ask)
        self._probe.emit("heartbeat", **{key: one for key, one in beat.items() if one is not None})

    def _ask_gpu(self) -> Position | None:
        if (timeline := self._phases.timeline) is None or Phases.name in self._probe.guard.off:
            return None
        try:
            if self._device != timeline.device:
                self._device = timeline.device
                adopt_thread(timeline.device)
            return timeline.position()
        except RuntimeError:  # an error of the job's kernels, which the job is about to be told
            return None

    def _is_worth_describing(self, stack: list[frames.Place]) -> bool:
        if self._described is None:
            on_gpu = self._position is not None and self._position.doing != "idle"
            waits = self._incomplete or on_gpu or self._groups.joining(stack)
            return self._idle >= (
                BEAT_S if waits else min(max(BEAT_S, 2 * self._pace), LONG_PAUSE_S)
            )
        calls, described, idle = self._described
        if calls != self._call_state(stack):
            return True
        assert self._effort is not None
        settled = BEAT_S <= self._effort.still < 3 * BEAT_S
        return stack != described and (settled or self._idle >= 1.5 * idle)

    def _call_state(self, stack: list[frames.Place]) -> Any:
        awaited = self._calls.awaited.get(self._phases.thread)
        waits = self._incomplete, awaited, self._groups.joining(stack), _in_wait(stack)
        return self._issued, self._position, waits

    def _describe(self, stack: list[frames.Place], may_ask: bool) -> None:
        thread, phases = self._phases.thread, self._phases
        self._described = (self._call_state(stack), stack, self._idle)
        stall: dict[str, Any] = {"gpu": self._position and self._position.doing}
        if may_ask:
            standing = self._collectives.standing
            stall |= self._probe.guard.run(Collectives.name, standing, thread, self._position) or {}
        if stall.get("pending") and _synchronises(stack):
            stall["blocked"] = True
        if joining := self._groups.joining(stack):
            call = {"step": self._marker[0] + 1, "site": frames.site(stack), **joining}
            stall.update(pending=[call], blocked=True)
        stall.update(in_torch=_in_wait(stack), stack=frames.described(stack))
        stall["exhausted"] = phases.exhausted and not phases.began
        stall["handling"] = _handled_by(thread)
        told = {key: value for key, value in stall.items() if value}
        self._probe.emit("stall", step=self._marker[0] + 1, progress=self._progress, **told)


def _in_wait(stack: list[frames.Place]) -> bool:
    return bool(stack) and frames.within_torch(stack[0][0]).startswith(_WAITS_IN)


def _synchronises(stack: list[frames.Place]) -> bool:
    """With the whole device, and so with every call that is pending on any of its streams."""
    file = frames.within_torch(stack[0][0]) if stack else ""
    return file in ("cuda/__init__.py", "accelerator/__init__.py") and stack[0][2] == "synchronize"


def _is_interactive() -> bool:
    """A prompt or a notebook is idle for as long as its user likes."""
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def _handled_by(thread: int) -> str | None:
    """The exception whose `except` or `finally` block the thread is in."""
    if sys.version_info < (3, 10):
        return None
    found: Any = sys._current_exceptions().get(thread)
    error = found[1] if isinstance(found, tuple) else found
    return headline(error) if isinstance(error, Exception) else None
