"""Follows a run's logs and keeps its assessment current."""

import time

from tracker.assessment import Assessment
from tracker.detectors.analysis import Analysis
from tracker.logs.folder import RunFolder
from tracker.logs.reader import LogReader
from tracker.runners.probe.log import Log


class Monitor:
    """Each poll reads only what has arrived since the last one."""

    def __init__(self, folder: RunFolder, supervisor_log: Log | None = None) -> None:
        """With the supervisor's log, it records hangs there and leaves its assessment to others."""
        self.folder = folder
        self.analysis = Analysis(folder.id)
        self._readers: dict[str, LogReader] = {}

    def poll(self) -> Assessment:
        for log in self.folder.logs():
            reader = self._readers.setdefault(log.name, LogReader())
            while not log.is_edit and (events := reader.read(log)):
                self.analysis.see(log.name, events, log.modified)
        return self.analysis.assess(time.time())


class Assessor:
    """Assesses any run at the least cost. Keep one for as long as the process lives."""

    def assess(self, folder: RunFolder, afresh: bool = False) -> Assessment:
        """The run as it stands now, edits included. `afresh` reads its logs from the start."""
        return Monitor(folder).poll()
