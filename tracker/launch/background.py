"""What the supervisor does beside the job with no one waiting: git, resource use and the store."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from tracker.analysis.assessment import Assessment
from tracker.launch.options import Options
from tracker.launch.supervisor_log import SupervisorLog
from tracker.launch.tasks import Task, Warn
from tracker.logs.cache import DecodeCache
from tracker.logs.compression import compress_logs
from tracker.logs.folder import DataFolder, RunFolder
from tracker.runners.probe.events import SystemEvent, UpdateEvent
from tracker.runners.probe.instruments.code import files
from tracker.runners.probe.instruments.code.launch import Launch
from tracker.runners.probe.variables import WARNED
from tracker.runners.process.job import Job
from tracker.runners.process.repository import Repository
from tracker.runners.process.resources import Resources

if TYPE_CHECKING:
    from tracker.store import Store

_SAMPLE_S = 10.0
_FIRST_SYNC_S, _MIN_SYNC_S, _MAX_SYNC_S = 1.0, 5.0, 60.0
# What a reader, or the end of the job, may be left to import: under a second's work.
BACKLOG_BYTES = 2 << 20
_M_MMAP_THRESHOLD, _USUAL_THRESHOLD = -3, 128 << 10  # of glibc


def record_repository(
    log: SupervisorLog, command: Sequence[str], options: Options, warn: Warn
) -> Task:
    """Writes the commit, and hands the diff and the files that the command names to the job."""

    def record() -> None:
        if (path := log.launch_file) is None:
            return
        launch, is_wanted = Launch(), "code" not in options.switched_off()
        is_wanted = is_wanted and not files.is_declined()
        try:
            named = tuple(files.of_command(command)) if is_wanted else ()
            repository = Repository.of(command)
            launch = Launch(repository.diff() if repository and is_wanted else None, named)
        finally:  # the job waits for it at its end
            launch.write(path)
        log.launch_code = launch.events()
        if repository and options.within is None:
            log.write(UpdateEvent(provenance=repository.provenance()))

    return Task("reading git", warn).start(record)


def sample_resources(job: Job, log: SupervisorLog, warn: Warn) -> Task:
    """No one need wait for nvidia-smi at the end: a trial that has ended takes no more samples."""
    resources, due = Resources(), 0.0

    def sample_if_due() -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        ranks = [process for process in job.processes() if process.pid in log.rank_pids]
        samples = resources.sample(ranks, log.gpus)
        # A first sample has no share of CPU, so the second follows at once.
        if samples and all("cpu_percent" in values for values in samples.values()):
            due = time.monotonic() + _SAMPLE_S
        for pid, values in samples.items():
            log.write(SystemEvent(pid=pid, values=values))

    return Task("sampling resources", warn).start(sample_if_due, every=0.5)


class SyncSchedule:
    """A sync takes about 0.2 s of CPU however little is new, which a job that uses every core
    would feel if it came every few seconds. Readers sync too, so the supervisor's can wait."""

    def __init__(self, now: float) -> None:
        self._began = self._due = now
        self._imported = 0

    def take_turn(self, now: float, log_bytes: int) -> bool:
        """Whether to sync. Pauses grow with the run's age."""
        if now < self._due and log_bytes - self._imported < BACKLOG_BYTES:
            return False
        self._due, self._imported = now + min(_MAX_SYNC_S, now - self._began), log_bytes
        return True


class StoreUpdater:
    """Gives the store the events that detection has decoded, and what it has concluded."""

    def __init__(
        self,
        data: DataFolder,
        folder: RunFolder,
        cache: DecodeCache,
        warn: Warn,
        known: Callable[[RunFolder], Assessment | None] | None = None,
        leads: Callable[[], bool] = lambda: True,
    ) -> None:
        """`known` is as for an `Assessor`. Of a run's nodes, only the one that `leads` syncs."""
        self._data, self._folder, self._cache, self._warn = data, folder, cache, warn
        self._known, self._leads, self._schedule = known, leads, SyncSchedule(time.monotonic())
        self._store: Store | None = None
        self._has_warned = False
        self._task = Task("updating the store", self._warn_once)
        self._task.start(self._sync_if_due, every=_MIN_SYNC_S, after=_FIRST_SYNC_S)

    def stop(self) -> None:
        self._task.stop()

    def finish(self, complete: Iterable[RunFolder] = ()) -> None:
        """Bring the store up to the job's end, and compress the logs that are `complete`."""
        self._task.stop()
        self._task.join()
        # Loading the store would cost a very short job more than its length.
        if self._store is not None:
            self._task.run(self._sync)
        compressing = Task("compressing the logs", self._warn_once)
        for folder in complete:
            compressing.run(partial(compress_logs, folder))

    def _sync_if_due(self) -> None:
        if self._leads():
            log_bytes = sum(log.size for log in self._folder.logs())
            if self._schedule.take_turn(time.monotonic(), log_bytes):
                self._sync()

    def _sync(self) -> None:
        if self._store is None:
            from tracker.monitor import Assessor  # both are slow to import
            from tracker.store import Store

            _keep_large_blocks_off_the_heap()
            self._store = Store(self._data, self._cache, Assessor(self._known))
        with self._cache.last_reading():
            self._store.sync(wait=False, about={self._folder.id, *self._cache.run_ids})

    def _warn_once(self, message: str) -> None:
        """Nothing is lost by these failures, so one cause gets one warning: the logs', if any."""
        path = self._folder.path
        is_told = os.path.exists(path / WARNED) or not os.access(path, os.W_OK)
        if not (self._has_warned or is_told or self._folder.takes_no_more()):
            self._has_warned = True
            self._warn(message)


def _keep_large_blocks_off_the_heap() -> None:
    """Unless it is set, glibc raises this threshold, and each sync leaves holes in the heap."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _USUAL_THRESHOLD)
