"""Does for a run with no supervisor what spares commands from reading it: publishes and syncs."""

import sys
import time
from pathlib import Path

from tracker.analysis.assessment import Assessment
from tracker.launch.background import StoreUpdater
from tracker.logs.cache import DecodeCache
from tracker.logs.folder import DataFolder, RunFolder
from tracker.monitor import Monitor, published

POLL_S = 0.5


class Follower:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._cache = folder, DecodeCache()
        self.monitor = Monitor(folder, cache=self._cache, leads=True)
        self._store: StoreUpdater | None = None

    def poll(self) -> Assessment:
        run, folder = self.monitor.poll(), self._folder
        is_live = run.ended_at is None
        if is_live and not self._store and published.size_of(folder.logs()) >= published.LARGE:
            self._cache.run_ids.add(folder.id)
            # A failure is left for the next command to report, which will sync too.
            data = DataFolder(folder.path.parents[1])
            self._store = StoreUpdater(data, folder, self._cache, warn=lambda _: None)
        return run

    def close(self) -> None:
        if self._store is not None:
            self._store.finish()


def follow(folder: RunFolder) -> None:
    """Until the run has ended or been deleted."""
    follower = Follower(folder)
    while folder.logs() and follower.poll().ended_at is None:
        time.sleep(POLL_S)
    follower.close()


if __name__ == "__main__":
    follow(RunFolder(Path(sys.argv[1])))
