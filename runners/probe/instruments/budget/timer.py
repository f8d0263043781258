"""Times the measuring of each step, on the device that does it."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from ...cuda import record_event, recycle_event

MAX_STEPS_WAITING = 64


class Timer:
    """On a GPU the host's clock would miss the kernels, and count waits for the job's own."""

    clock = staticmethod(time.perf_counter)

    def __init__(self, device: Any) -> None:
        self._gpu = device if device is not None and device.type == "cuda" else None
        self._spans: list[Any] = []  # seconds, or a stream and two events on it
        self._steps: deque[tuple[float, list[Any]]] = deque(maxlen=MAX_STEPS_WAITING)

    @contextlib.contextmanager
    def span(self) -> Iterator[None]:
        if self._gpu is None:
            began = self.clock()
            yield
            self._spans.append(self.clock() - began)
        elif len(self._steps) < MAX_STEPS_WAITING:
            stream = sys.modules["torch"].cuda.current_stream(self._gpu)
            start = record_event(stream)
            yield
            self._spans.append((stream, start, record_event(stream)))
        else:
            yield

    def lap(self, seconds: float) -> Iterator[tuple[float, float]]:
        """A step has taken `seconds`. For each that the device has now finished: that, and the
        part of it that was spent measuring."""
        if len(self._steps) < MAX_STEPS_WAITING:
            self._steps.append((seconds, self._spans))
        self._spans = []
        while self._steps and all(map(_has_ended, self._steps[0][1])):
            seconds, spans = self._steps.popleft()
            yield seconds, sum(map(_seconds, spans))


def _has_ended(span: Any) -> bool:
    return isinstance(span, float) or bool(span[2].query())


def _seconds(span: Any) -> float:
    if isinstance(span, float):
        return span
    stream, start, end = span
    seconds: float = start.elapsed_time(end) / 1000
    recycle_event(start, stream)
    recycle_event(end, stream)
    return seconds
