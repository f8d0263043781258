"""Says that the rank is alive and, once it makes no progress, where it is."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import signal
import sys
import threading
import time
from typing import Any

from .. import stacks
from ..core import Instrument, Probe
from ..device.cuda import adopt_thread
from ..events import HeartbeatEvent, StallEvent
from .collectives.calls import Calls
from .collectives.groups import Groups
from .collectives.history import CollectiveHistory
from .copies.instrument import Copies
from .exceptions import headline
from .script.metrics import Metrics
from .timing.cuda_graphs import CudaGraphs
from .timing.gpu_timeline import GpuPosition
from .timing.phases import Phases

TICK_S = 0.5
FAST_TICK_S = 0.02  # catches an evaluation that mostly sleeps or waits for a device
BEAT_S = 2.0
STEPPING_BEAT_S = 10.0  # each step says as much
LONG_PAUSE_S = 10.0  # it is described whatever the run's pace, and so is any wait
BUSY_SHARE = 0.05  # of one core; a rank that waits in gloo uses a tenth of that
BUSY_BYTES_PER_S = 1 << 16
MAX_STACKS = 4096
MAX_CHILDREN = 256

# Where a thread is while C++ code waits for a collective on its behalf.
_WAITS_IN = ("autograd/", "distributed/", "nn/parallel/", "futures/", "_ops.py")


class Heartbeat(Instrument):
    name = "heartbeat"
    _running: tuple[threading.Thread, threading.Event] | None = None

    def on_rank(self) -> None:
        self.on_exit()
        stop = threading.Event()
        run = functools.partial(self.probe.guard.run, self.name, self._run, stop)
        thread = threading.Thread(target=run, name="tracker-heartbeat", daemon=True)
        thread.start()
        self._running = thread, stop

    def on_exit(self) -> None:
        # A thread that is inside torch when the interpreter ends aborts the process.
        running, self._running = self._running, None
        if running is not None:
            running[1].set()
            running[0].join(timeout=5)

    def on_fork(self) -> None:
        self._running = None

    def _run(self, stop: threading.Event) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the job's
        watchdog, wait = _Watchdog(self.probe), TICK_S
        while wait and not stop.wait(wait) and self.probe.log.rank is not None:
            wait = self.probe.guard.run(self.name, watchdog.tick)


class _Watchdog:
    """The heartbeat's thread: it looks for progress at each tick, and describes a stall."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._groups, self._calls = probe.instrument(Groups), probe.instrument(Calls)
        self._phases, self._history = probe.instrument(Phases), probe.instrument(CollectiveHistory)
        self._graphs, self._metrics = probe.instrument(CudaGraphs), probe.instrument(Metrics)
        self._device: Any = None  # the GPU that this thread has been set up for
        self._ticked = self._checked = self._beaten = self._stepped = time.monotonic()
        self._step = 1  # the one in progress
        self._marker = self._counts(1, [])
        self._progress = 0  # checks that found some
        self._idle = self._pace = 0.0
        self._incomplete = False
        self._activity: Activity | None = None
        self._issued: dict[str, int] = {}
        self._position: GpuPosition | None = None
        # What the last `stall` of this pause said, and how long the pause was by then.
        self._described: tuple[Any, stacks.Stack, float] | None = None

    def tick(self) -> float:
        """Returns the time until the next one."""
        now = time.monotonic()
        # Time that the whole job spent suspended is no pause of its own.
        seconds, self._ticked = min(now - self._ticked, BEAT_S), now
        self._idle += seconds
        if now - self._checked >= 0.9 * TICK_S:
            self._checked = now
            self._check(now)
        stack = []
        if self._idle >= 2 * TICK_S:
            self._probe.release_step()
            stack = stacks.of_thread(self._phases.thread)
            self._activity = self._activity or Activity()
            self._activity.sample(stack, self._phases.activity, seconds)
        self._probe.write_arrived()  # the host may never come to another hook
        every = STEPPING_BEAT_S if now - self._stepped < BEAT_S else BEAT_S
        if now - self._beaten >= every or self._idle - seconds < BEAT_S <= self._idle:
            self._beaten = now
            self._beat(stack)
        unclear = self._activity and not (self._activity.busy or self._incomplete)
        return FAST_TICK_S if self._described and unclear and not _is_interactive() else TICK_S

    def _check(self, now: float) -> None:
        status = self._probe.guard.run(CollectiveHistory.name, self._history.status)
        completed, incomplete = status or ([], False)
        self._incomplete = incomplete or self._phases.thread in self._calls.awaited
        if (step := self._probe.completed + 1) != self._step:
            self._step, self._stepped = step, now
        marker = self._counts(step, completed)
        if marker != self._marker:
            if self._described is not None:
                self._beaten = now - STEPPING_BEAT_S  # readers must hear at once that it is over
            self._marker, self._pace = marker, max(self._idle, 0.9 * self._pace)
            self._idle, self._activity, self._described = 0.0, None, None
            self._progress += 1

    def _counts(self, step: int, collectives: list[int]) -> tuple[Any, ...]:
        """A change in any of them is progress."""
        # Another thread, such as a monitor of memory, may go on logging through any hang.
        logged = self._metrics.calls[self._phases.thread]
        served = self._probe.instrument(Copies).served
        return step, collectives, self._calls.finished, self._graphs.finished, logged, served

    def _beat(self, stack: stacks.Stack) -> None:
        self._probe.guard.run(Metrics.name, self._metrics.keep_summary_written)
        beat = HeartbeatEvent(step=self._step, progress=self._progress)
        issued = self._calls.issued()
        beat.issued = {key: n for key, n in issued.items() if n != self._issued.get(key, 0)} or None
        self._issued = issued
        if self._activity is not None:
            self._activity.measure()
            beat.idle, beat.still = round(self._idle, 1), round(self._activity.still, 1)
            beat.cpu, beat.site = round(self._activity.cpu, 2), stacks.site(stack)
            if _is_interactive():
                beat.interactive = True
            else:
                with self._graphs.between_captures() as may_query:
                    self._position = self._query_gpu() if may_query else None
                    if self._is_worth_describing(stack):
                        self._describe(stack, may_query)
        self._probe.emit(beat)

    def _query_gpu(self) -> GpuPosition | None:
        if (timeline := self._phases.timeline) is None or Phases.name in self._probe.guard.off:
            return None
        try:
            if self._device != timeline.device:
                self._device = timeline.device
                adopt_thread(timeline.device)
            return timeline.position()
        except RuntimeError:  # an error of the job's kernels, which the job is about to be told
            return None

    def _is_worth_describing(self, stack: stacks.Stack) -> bool:
        if self._described is None:
            on_gpu = self._position is not None and self._position.doing != "idle"
            waits = self._incomplete or on_gpu or self._groups.joining(stack, self._step)
            unusual = 0 if waits else min(2 * self._pace, LONG_PAUSE_S)
            return self._idle >= max(BEAT_S, unusual)
        calls, described, idle = self._described
        if calls != self._call_state(stack):
            return True
        assert self._activity is not None
        settled = BEAT_S <= self._activity.still < 3 * BEAT_S
        return stack != described and (settled or self._idle >= 1.5 * idle)

    def _call_state(self, stack: stacks.Stack) -> Any:
        awaited = self._calls.awaited.get(self._phases.thread)
        joining = self._groups.joining(stack, self._step)
        return self._issued, self._position, self._incomplete, awaited, joining, _in_wait(stack)

    def _describe(self, stack: stacks.Stack, may_query: bool) -> None:
        thread, phases = self._phases.thread, self._phases
        self._described = (self._call_state(stack), stack, self._idle)
        stall = StallEvent(step=self._step, progress=self._progress)
        stall.gpu = self._position.doing if self._position else None
        if may_query:
            describe = self._history.describe
            self._probe.guard.run(CollectiveHistory.name, describe, stall, thread, self._position)
        if stall.pending and _synchronises(stack):
            stall.blocked = True
        if joining := self._groups.joining(stack, self._step):
            stall.pending, stall.blocked = [joining], True
        stall.in_torch, stall.stack = _in_wait(stack), stacks.as_frames(stack) or ()
        stall.exhausted = phases.exhausted and not phases.began
        stall.handling = _handled_by(thread)
        self._probe.emit(stall)


def _in_wait(stack: stacks.Stack) -> bool:
    return bool(stack) and stacks.within_torch(stack[0][0]).startswith(_WAITS_IN)


def _synchronises(stack: stacks.Stack) -> bool:
    """With the whole device, and so with every call that is pending on any of its streams."""
    file = stacks.within_torch(stack[0][0]) if stack else ""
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


class Activity:
    """Signs that a rank is working although it completes no step and no collective.

    It lives for one pause. Only the heartbeat's thread may use it, whose own work is left out.
    """

    def __init__(self) -> None:
        self.cpu = 0.0  # cores in use, lately
        self.still = 0.0  # seconds since the last sign of getting anywhere
        self._seen: set[int] = set()
        self._last: tuple[int, int] | None = None
        self._measured = _measure()

    @property
    def busy(self) -> bool:
        return self.cpu >= BUSY_SHARE

    def sample(self, stack: stacks.Stack, batches: int, seconds: float) -> None:
        """A loop that sleeps and polls soon shows no new line; an evaluation calls modules."""
        key = hash(tuple(stack))
        changed = self._last is not None and key != self._last[0]
        drew = self._last is not None and batches != self._last[1]
        in_module = any(stacks.within_torch(file).startswith("nn/modules") for file, _, _ in stack)
        moved = drew or (changed and (self.busy or in_module or key not in self._seen))
        self.still = 0.0 if moved else self.still + seconds
        self._last = key, batches
        if len(self._seen) < MAX_STACKS:
            self._seen.add(key)

    def measure(self) -> None:
        before, self._measured = self._measured, _measure()
        seconds, own, children, moved = (new - old for new, old in zip(self._measured, before))
        if seconds > 0:
            self.cpu = max(0.0, own / seconds)
            if children / seconds >= BUSY_SHARE or moved / seconds >= BUSY_BYTES_PER_S:
                self.still = 0.0


def _measure() -> tuple[float, float, float, float]:
    own = time.process_time() - time.thread_time()
    return time.monotonic(), own, _children_cpu(), _bytes("self") - _bytes("thread-self")


def _bytes(whose: str) -> int:
    """Read and written so far; 0 where there is no /proc."""
    with contextlib.suppress(OSError, ValueError, IndexError), open(f"/proc/{whose}/io") as file:
        words = file.read().split()
        return int(words[1]) + int(words[3])
    return 0


def _children_cpu() -> float:
    """Seconds used by descendants, such as a DataLoader's workers or a compiler."""
    ticks, family = 0, [str(os.getpid())]
    for pid in family:
        with contextlib.suppress(OSError, ValueError):
            with open(f"/proc/{pid}/stat", "rb") as stat:
                times = stat.read().rpartition(b")")[2].split()[11:15]
            ticks += sum(map(int, times[2:] if pid == family[0] else times))
            for path in glob.glob(f"/proc/{pid}/task/*/children"):
                with open(path) as file:
                    family += file.read().split()[: max(0, MAX_CHILDREN - len(family))]
    return ticks / os.sysconf("SC_CLK_TCK")
