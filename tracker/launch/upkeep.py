"""What is kept up beside a job without anyone waiting for it: git, resource use and the store."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tracker.launch.chores import Chore, Errand
from tracker.launch.gpus import RankGpus
from tracker.launch.pacing import LEAST_S, Pacing
from tracker.logs.compression import compress_logs
from tracker.logs.folder import DataFolder, RunFolder
from tracker.runners.probe.log import Log
from tracker.runners.probe.variables import WARNED
from tracker.runners.process.job import Job
from tracker.runners.process.provenance import git_provenance
from tracker.runners.process.resources import Resources

if TYPE_CHECKING:
    from tracker.store import Store

_SAMPLE_S = 10.0
_FIRST_SYNC_S = 1.0


class Upkeep:
    def __init__(
        self,
        log: Log,
        data: DataFolder,
        folder: RunFolder,
        warn: Callable[[str], None],
        leads: Callable[[], bool],
        reads_git: bool,
    ) -> None:
        """Of the nodes of a run, only the one that `leads` updates the store."""
        self._leads, self._reads_git = leads, reads_git
        self._log, self._data, self._folder, self._warn = log, data, folder, warn
        self._pacing = Pacing(time.monotonic())
        self._store: Store | None = None
        self._writing = threading.Lock()
        self._is_recording, self._has_warned = True, False
        self._git = threading.Thread(target=Errand("reading git", self._record_git, warn))
        self._git.start()
        self._sync = Errand("updating the store", self._sync_if_due, self._warn_of_folder)
        self._syncing = Chore(self._sync, LEAST_S, _FIRST_SYNC_S)
        self._chores = [self._syncing]

    def sample(self, job: Job, rank_pids: Sequence[int]) -> None:
        """Record the resources of these ranks, a list that grows, from now on."""
        resources, due = Resources(), 0.0
        gpus = RankGpus(RunFolder(Path(self._log.path).parent))

        def sample() -> None:
            nonlocal due
            if time.monotonic() < due:
                return
            ranks = [process for process in job.processes() if process.pid in rank_pids]
            samples = resources.sample(ranks, gpus.read)
            # A first sample has no share of CPU, so the second follows at once.
            if samples and all("cpu_percent" in values for values in samples.values()):
                due = time.monotonic() + _SAMPLE_S
            with self._writing:
                for pid, values in samples.items() if self._is_recording else ():
                    self._log.write("system", {"pid": pid, "values": values})

        self._chores.append(Chore(Errand("sampling resources", sample, self._warn), every=0.5))

    def stop_recording(self) -> None:
        for chore in self._chores:
            chore.stop()
        with self._writing:
            self._is_recording = False
        self._git.join()

    def put_away(self, compress: bool) -> None:
        """Bring the store up to the run's end, and compress its logs."""
        self._syncing.join()
        # Loading the store would cost a very short job more than its length. Readers sync too.
        if self._store is not None:
            self._sync.attempt(self._sync_store)
        if compress:
            tell = self._warn_of_folder
            Errand("compressing the logs", lambda: compress_logs(self._folder), tell)()

    def _warn_of_folder(self, message: str) -> None:
        """Nothing is lost by these failures, so one cause gets one warning: the logs', if any."""
        path = self._folder.path
        is_told = os.path.exists(path / WARNED) or not os.access(path, os.W_OK)
        if not (self._has_warned or is_told or self._folder.takes_no_more()):
            self._has_warned = True
            self._warn(message)

    def _record_git(self) -> None:
        if self._reads_git and (facts := git_provenance()):
            self._log.write("update", {"provenance": facts})

    def _sync_if_due(self) -> None:
        if not self._leads():
            return
        if self._pacing.take_turn(time.monotonic(), sum(log.size for log in self._folder.logs())):
            self._sync_store()

    def _sync_store(self) -> None:
        if self._store is None:
            from tracker.store import Store  # slow to import

            self._store = Store(self._data)
        self._store.sync(wait=False)
