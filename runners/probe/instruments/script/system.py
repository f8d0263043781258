"""A process's own use of CPU and memory, for runs that have no supervisor to measure it."""

from __future__ import annotations

import os
import sys
import threading
import time

from ... import variables
from ...core import Instrument
from ...events import SystemEvent

SAMPLE_EVERY_S = 10.0


class System(Instrument):
    name = "system"
    _thread: threading.Thread | None = None

    def on_rank(self) -> None:
        if self._thread is None and variables.UNSUPERVISED in os.environ:
            self._stop = threading.Event()
            self._last = time.monotonic(), time.process_time()
            self._thread = threading.Thread(target=self._watch, name="tracker-system", daemon=True)
            self._thread.start()

    def on_exit(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stop.set()
            thread.join(timeout=SAMPLE_EVERY_S)
            self._sample()

    def on_fork(self) -> None:
        self._thread = None

    def _watch(self) -> None:
        stop = self._stop
        while not stop.wait(SAMPLE_EVERY_S):
            self.probe.guard.run(self.name, self._sample)

    def _sample(self) -> None:
        then, used = self._last
        self._last = now, using = time.monotonic(), time.process_time()
        percent = round(100 * (using - used) / max(now - then, 1e-6), 1)
        self.probe.emit(SystemEvent(values={"cpu_percent": percent, "memory_bytes": _memory()}))


def _memory() -> int:
    """Resident bytes; where there is no /proc, the most so far."""
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024
