"""Follows a GPU through each step's phases, by events on the stream that trains.

The host runs ahead of the device, so its own clock shows neither how long a phase takes nor where
a stalled rank is.
"""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from typing import Any, NamedTuple

from ...device.cuda import capturing, record_event, recycle_event, stream_of
from ..budget.strides import stride_for
from .spent import FORWARD, PHASE_NAMES, WAITING, Spent

MAX_MARKS = 256  # before those that the device has passed are added up
# A step with more waits than these, or than one each few milliseconds, is not always timed.
FEW_WAITS, S_PER_WAIT = 32, 0.005


class Mark(NamedTuple):
    time_ns: int  # on the Flight Recorder's clock
    step: int
    phase: int  # the one that begins here
    event: Any
    was_forward: bool | None  # for `Spent.settle`; None at either end of a wait


class GpuPosition(NamedTuple):
    """How far the device has come, by the times at which the host gave it its work."""

    passed_ns: float  # it has come to all that was given before
    next_ns: float  # and to nothing that was given after
    doing: str  # "idle", "busy", or a phase's name


class GpuTimeline:
    """`position` is for the heartbeat's thread; the rest, for those that train."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._marks: deque[Mark] = deque()
        self.follow_current_stream()

    def follow_current_stream(self) -> None:
        while self._marks:
            recycle_event(self._marks.pop().event, self._stream)
        self._raw = stream_of(self.device)
        self._stream: Any = sys.modules["torch"].cuda.current_stream(self.device)
        self._step = 0  # no step, until one has been seen to begin
        self._phase = self._before_wait = FORWARD
        self._waits, self._stride, self._began = 0, 1, time.monotonic()
        self._whole: set[int] = set()  # steps with all of their waits marked, not yet added up
        self._spent = Spent()
        self._timed: list[tuple[int, Spent]] = []

    def is_current(self) -> bool:
        return stream_of(self.device) == self._raw

    def is_on(self, stream: Any) -> bool:
        return bool(stream.cuda_stream == self._raw and stream.device == self.device)

    def enter(self, phase: int, was_forward: bool | None = None) -> None:
        if not self.is_current() or capturing():
            return
        self._phase = phase
        self._marks.append(
            Mark(time.time_ns(), self._step, phase, record_event(self._stream), was_forward)
        )
        if len(self._marks) % MAX_MARKS == 0:
            self._add_up()

    def begin_wait(self, always: bool = False) -> None:
        self._waits += 1
        if self._phase != WAITING and (always or self._step % self._stride == 0):
            self._before_wait = self._phase
            self.enter(WAITING)

    def end_wait(self) -> None:
        if self._phase == WAITING and self._step % self._stride == 0:
            self.enter(self._before_wait)

    def end_step(self, number: int, was_forward: bool) -> list[tuple[int, Spent]]:
        """Each step that the device has now finished: its number, and its milliseconds by phase."""
        now = time.monotonic()
        allowed = max(FEW_WAITS, (now - self._began) / S_PER_WAIT)
        self._stride = stride_for(self._waits / allowed, self._stride)
        self._step, self._waits, self._began = number + 1, 0, now
        if self._step % self._stride == 0:
            self._whole.add(self._step)
        self.enter(FORWARD, was_forward)
        self._add_up()
        timed, self._timed = self._timed, []
        return timed

    def _add_up(self) -> None:
        marks = self._marks
        while len(marks) > 1 and marks[1].event.query():
            first, second = marks.popleft(), marks[0]
            self._spent.times[first.phase] += first.event.elapsed_time(second.event)
            if second.was_forward is not None:
                self._spent.settle(second.was_forward)
            recycle_event(first.event, self._stream)
            if second.step != first.step:
                spent, self._spent = self._spent, Spent()
                if first.step in self._whole:
                    self._timed.append((first.step, spent))
                self._whole.discard(first.step)

    def position(self) -> GpuPosition:
        """It asks CUDA, so no graph may be being captured."""
        if self._stream.query():
            return GpuPosition(math.inf, math.inf, "idle")
        passed, next_ns = None, math.inf
        for mark in self._marks.copy():
            if not mark.event.query():
                next_ns = mark.time_ns
                break
            passed = mark
        if passed is None:
            return GpuPosition(0, next_ns, "busy")
        # No work of its own lies between the mark of a wait and the call.
        passed_ns = next_ns if passed.phase == WAITING else passed.time_ns
        return GpuPosition(passed_ns, next_ns, PHASE_NAMES[passed.phase])
