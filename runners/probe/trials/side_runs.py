"""Runs that a process keeps open beside the one that gets its steps. They hold what it logs."""

from __future__ import annotations

import functools
import itertools
import signal
import threading
from typing import Any

from ..core import Instrument, Probe
from ..events import Event, ExitEvent, HeartbeatEvent
from ..instruments.code.environment import Environment
from ..instruments.code.sources import Sources
from ..instruments.script.description import DescriptionWriter
from ..instruments.script.metrics import Metrics

_BEAT_S = 2.0


class _Alive(Instrument):
    """A rank that fell silent would look frozen. A real hang is for the main run to report."""

    name = "heartbeat"
    _stop: threading.Event | None = None

    def on_rank(self) -> None:
        if self._stop is None:
            self._stop = threading.Event()
            run = functools.partial(self.probe.guard.run, self.name, self._run, self._stop)
            self._thread = threading.Thread(target=run, name="tracker-heartbeat", daemon=True)
            self._thread.start()

    def on_exit(self) -> None:
        if self._stop is not None:
            self._stop.set()
            self._thread.join(timeout=5)
        self._stop = None

    def on_fork(self) -> None:
        self._stop = None

    def _run(self, stop: threading.Event) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the job's
        beats, metrics = itertools.count(1), self.probe.instrument(Metrics)
        while not stop.wait(_BEAT_S):
            self.probe.write_arrived()
            self.probe.guard.run(metrics.name, metrics.keep_summary_written)
            self.probe.emit(HeartbeatEvent(step=1, progress=next(beats)))


class SideRun(Probe):
    """A probe that hooks nothing, and counts steps by the process's own."""

    def __init__(self, folder: str, main: Probe, is_own: bool) -> None:
        """`is_own`: this process has opened the run, and was not handed it by its parent."""
        self._main = main
        super().__init__(folder, (Metrics, DescriptionWriter, Sources, Environment, _Alive))
        self.instrument(Sources).project = main.instrument(Sources).project
        self._imports = main._imports
        metrics = self.instrument(Metrics)
        metrics.reset(alone=is_own)
        metrics.calls = main.instrument(Metrics).calls  # logging here is progress there

    @property
    def completed(self) -> int:
        return self._main.completed

    @completed.setter
    def completed(self, _: int) -> None:
        pass

    def tell(self, hook: str, *args: Any, backend: str | None = None) -> None:
        if hook == "catch_up":
            self._main.tell(hook)
        else:
            super().tell(hook, *args, backend=backend)

    def end(self, code: int, dismissed: bool, wait: bool = True) -> None:
        self.guard.run("readback", self.flush, wait)
        self.tell("on_exit")
        if self.log.is_open:
            self.emit(ExitEvent(code=code, dismissed=dismissed))
        self.log.move_to(None)


class SideRuns:
    """Those that are open. They end with the process."""

    def __init__(self, main: Probe) -> None:
        self._main = main
        self._open: dict[SideRun, None] = {}

    def open(self, folder: str, is_own: bool = True) -> SideRun:
        run = SideRun(folder, self._main, is_own)
        self._open[run] = None
        return run

    def finish(self, run: SideRun, code: int) -> None:
        self._open.pop(run, None)
        run.end(code, dismissed=True)

    def __bool__(self) -> bool:
        return bool(self._open)

    def emit(self, event: Event) -> None:
        for run in list(self._open):
            if run.log.is_open:
                run.emit(event)

    def end(self, code: int, dismissed: bool = False, wait: bool = True) -> None:
        runs, self._open = self._open, {}
        for run in list(runs):
            run.end(code, dismissed, wait)

    def forked(self) -> None:
        for run in self._open:
            run.forked()
