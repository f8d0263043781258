"""Times every instrument. It has a cost of its own, so it runs only when someone asks."""

from __future__ import annotations

import threading
import time
from typing import Any, Callable

from ...guard import Guard


class Stopwatch:
    """Stands in front of the guard, through which each call of an instrument passes."""

    def __init__(self, guard: Guard) -> None:
        self._run = guard.run
        self._inner: dict[int, float] = {}  # per thread: the time of calls inside the current one
        self._seconds: dict[str, float] = {}
        guard.run = self.run  # type: ignore[method-assign]

    def run(self, instrument: str, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
