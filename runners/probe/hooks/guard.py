"""Every call of an instrument passes through here. One that fails is turned off, with a warning."""

from __future__ import annotations

import os
import signal
import threading
import time
import traceback
from functools import partial
from typing import Any, Callable

from .. import variables
from ..events import InstrumentFailedEvent
from ..log import warn
from ..process_log import ProcessLog

Action = Callable[..., Any]


class Guard:
    def __init__(self, log: ProcessLog) -> None:
        self._log = log
        self.switched_off = sorted(os.environ.get(variables.OFF, "").replace(",", " ").split())
        self.off = set(self.switched_off)
        self.failures: list[InstrumentFailedEvent] = []

    def run(self, instrument: str, action: Action, /, *args: Any, **kwargs: Any) -> Any:
        if instrument in self.off:
            return None
        try:
            return action(*args, **kwargs)
        except Exception as error:
            if not self.absorbs(instrument, error):
                raise
            return None

    def timed(self, instrument: str, action: Action) -> Action:
        """For the calls of every step, whose callers do what `run` does without its frame."""
        return action

    def absorbs(self, instrument: str, error: Exception) -> bool:
        """Turn off the instrument that has raised this, unless the error is the job's."""
        if is_from_signal_handler(error):
            return False
        self.turn_off(instrument, error)
        return True

    def turn_off(self, instrument: str, error: Exception) -> None:
        """Call it while the error is being handled."""
        if instrument in self.off:  # another thread has met the same fault
            return
        self.off.add(instrument)
        reason = f"{type(error).__name__}: {error}"
        warn(f"the {instrument} instrument failed and is now off ({reason}). The job goes on.")
        trace = traceback.format_exc()
        failure = InstrumentFailedEvent(instrument=instrument, reason=reason, traceback=trace)
        self.failures.append(failure)
        self._log.write(failure)


def is_from_signal_handler(error: Exception) -> bool:
    """The job's own handler can raise in the middle of an instrument; that error is the job's."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


class Stopwatch:
    """Times each instrument at the guard. That has a cost, so only `tracker doctor` asks for it."""

    def __init__(self, guard: Guard) -> None:
        self._run = guard.run
        self._inner: dict[int, float] = {}  # per thread: the time of calls inside the current one
        self._seconds: dict[str, float] = {}
        guard.run, guard.timed = self.run, self.timed  # type: ignore[method-assign]

    def timed(self, instrument: str, action: Action) -> Action:
        return partial(self.run, instrument, action)

    def run(self, instrument: str, action: Action, /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.current_thread()
        # The probe's own threads wait without holding the job up; only their work counts.
        clock = time.thread_time if thread.name.startswith("tracker") else time.perf_counter
        key = id(thread)
        outer, self._inner[key] = self._inner.get(key), 0.0
        began = clock()
        try:
            return self._run(instrument, action, *args, **kwargs)
        finally:
            elapsed = clock() - began
            own = elapsed - self._inner.pop(key, 0.0)
            self._seconds[instrument] = self._seconds.get(instrument, 0.0) + own
            if outer is not None:
                self._inner[key] = outer + elapsed

    def lap(self) -> dict[str, float]:
        """Each instrument's seconds since the last lap."""
        seconds, self._seconds = self._seconds, {}
        return seconds.copy()  # another thread may still be adding to the original
