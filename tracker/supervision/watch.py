"""All that goes on beside a running job: detection, sampling and keeping the store fresh."""

import os
import socket
from typing import TYPE_CHECKING

from tracker.assessment import Assessment
from tracker.findings import Kind
from tracker.logs.folder import DataFolder, RunFolder
from tracker.runners.probe import variables
from tracker.runners.probe.log import Log
from tracker.runners.supervisor.job import Job
from tracker.runners.supervisor.provenance import git_provenance
from tracker.runners.supervisor.resources import Resources
from tracker.supervision.chores import Chore
from tracker.supervision.console import Console
from tracker.supervision.options import SYSTEM, Options

if TYPE_CHECKING:
    from tracker.monitor import Monitor


class Watch:
    def __init__(
        self, job: Job, log: Log, data: DataFolder, folder: RunFolder, options: Options
    ) -> None:
        self._job, self._log, self._options = job, log, options
        self._data, self._folder = data, folder
        self._console = Console(options.quiet)
        self._monitor: Monitor | None = None
        self._run: Assessment | None = None
        self._followed: set[str] = set()
        self._detection = Chore("detection", self._detect, self._console.warn, every=0.25)
        self._detection.start()

    def pause(self) -> None:
        self._detection.stop()
        Chore("detection", self._poll, self._console.warn, every=0).run_once()

    def conclude(self) -> Assessment | None:
        Chore("detection", self._poll, self._console.warn, every=0).run_once()
        if self._run is not None:
            self._console.show_ending(self._run, True)
        return self._run

    def _poll(self) -> Assessment:
        if self._monitor is None:
            from tracker.monitor import Monitor

            self._monitor = Monitor(self._folder, self._log)
        self._run = self._monitor.poll()
        for name, process in self._monitor.analysis.processes.items():
            if name not in self._followed:
                self._followed.add(name)
                if process.role in ("rank", "driver") and process.host == socket.gethostname():
                    self._job.follow(process.pid, process.parent)
        return self._run

    def _detect(self) -> None:
        run = self._poll()
        self._console.show_news(run)
        hung = any(f.kind is Kind.HANG and f.is_alarm and not f.resolved for f in run.findings)
        if hung and self._options.on_hang == "kill":
            self._job.kill("hang")
