"""A pool's worker that has handed in its result is done: it then waits, until it is killed."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from ...instrument import Instrument
from ...like_importlib_bootstrap import surrounded
from ...trials import Trials
from ..script import Metrics
from .frames import places
from .heartbeat import Heartbeat

_EXECUTORS = ("concurrent.futures.process", "joblib.externals.loky.process_executor")


class Pools(Instrument):
    name = "pools"

    def attach(self) -> None:
        self._done: tuple[str | None, int] | None = None  # a log, and its steps by then
        self.probe.when_imported(self, "multiprocessing.queues", self._hook_pool)
        for name in _EXECUTORS:
            self.probe.when_imported(self, name, self._hook_executor)

    def _hook_pool(self, module: Any) -> None:
        self._precede(module.SimpleQueue, "put", self._putting)

    def _hook_executor(self, module: Any) -> None:
        if hasattr(module, "_sendback_result"):
            self._precede(module, "_sendback_result", self._sending)

    def _precede(self, holder: Any, name: str, action: Callable[..., None]) -> None:
        """Not `probe.wrap`, which needs torch: this may happen half-way through its import."""
        guarded = functools.partial(self.probe.guard.run, self.name, action)
        setattr(holder, name, surrounded(getattr(holder, name), guarded))

    def _putting(self, queue: Any, obj: Any = None) -> None:
        if self._has_trained() and type(obj) is tuple and len(obj) == 3:
            file, _, function = places(sys._getframe())[0]
            if function == "worker" and file.endswith("multiprocessing/pool.py"):
                self._hand_in(has_failed=not obj[2][0])

    def _sending(self, *args: Any, exception: Any = None, **kwargs: Any) -> None:
        if self._has_trained():
            self._hand_in(has_failed=exception is not None)

    def _has_trained(self) -> bool:
        journal = self.probe.journal
        is_alone = journal.rank is not None and journal.world_size == 1
        return is_alone and self._done != (journal.path, self.probe.completed)

    def _hand_in(self, has_failed: bool) -> None:
        probe, trials = self.probe, self.probe.instrument(Trials)
        probe.tell("catch_up")
        probe.flush(wait=True)
        probe.guard.run(Metrics.name, probe.instrument(Metrics).write_summary)
        probe.guard.run(Heartbeat.name, probe.instrument(Heartbeat).on_exit)
        if has_failed:
            trials.finished = 1
        probe.emit("exit", code=trials.finished or 0, dismissed=True)
        self._done = probe.journal.path, probe.completed
