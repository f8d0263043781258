"""Follows a running job: detects, tells the user, and responds as the user asked."""

import os
import socket
import time
from typing import TYPE_CHECKING

from tracker.assessment import Assessment
from tracker.logs.folder import RunFolder
from tracker.runners.probe.log import Log
from tracker.runners.supervisor.job import Job
from tracker.runners.supervisor.reach import unreached
from tracker.supervision.blind_spots import BlindSpots
from tracker.supervision.chores import Chore, Errand
from tracker.supervision.console import Console
from tracker.supervision.options import Options
from tracker.supervision.responses import Responses

if TYPE_CHECKING:
    from tracker.monitor import Monitor

_POLL_S = 0.25
_LOOK_S = 0.5


class Watch:
    def __init__(
        self, job: Job, log: Log, folder: RunFolder, options: Options, console: Console
    ) -> None:
        self.rank_pids: list[int] = []  # on this host
        self._job, self._log, self._folder, self._console = job, log, folder, console
        self._monitor: Monitor | None = None
        self._known_logs: set[str] = set()
        self._blind_spots = BlindSpots(job.obstacle)
        self._looked_at = 0.0
        self._responses = Responses(job, options, console.warn)
        self._detection = Errand("detection", self._detect, console.warn)
        self._live = Chore(self._detection, _POLL_S)

    def conclude(self, code: int) -> Assessment | None:
        """Record the job's end, and tell the whole story. None if detection fails."""
        self._live.stop()
        self._live.join()
        self._detection.attempt(self._catch_up)
        self._job.record_end(code)
        run = self._detection.attempt(self._poll)
        if not os.path.exists(self._folder.path):
            self._console.warn(f"{self._folder.path} was deleted, so this run's record is lost.")
        elif run is not None:
            self._detection.attempt(lambda: self._responses.respond(run))
            # A launcher reports a failure at length, below whatever was said before.
            buried = code != 0 and any(member.pid != self._job.pid for member in run.members)
            self._detection.attempt(lambda: self._console.show_ending(run, buried))
        return run

    def finish_responses(self) -> None:
        self._responses.finish()

    def _detect(self) -> None:
        run, now = self._poll(), time.monotonic()
        # First, since a write to stderr can block.
        self._responses.respond(run)
        self._console.show_news(run)
        if now - self._looked_at > _LOOK_S:
            self._looked_at = now
            self._blind_spots.see(unreached(self._job.processes()), now)
            self._warn(self._blind_spots.warning(run, now))

    def _catch_up(self) -> None:
        self._warn(self._blind_spots.warning(self._poll(), time.monotonic(), over=True))

    def _poll(self) -> Assessment:
        if self._monitor is None:
            from tracker.monitor import Monitor  # slow to import, so only once the job has started

            self._monitor = Monitor(self._folder, self._log)
        run, processes = self._monitor.poll(), self._monitor.analysis.processes
        for name in processes.keys() - self._known_logs:
            self._known_logs.add(name)
            process = processes[name]
            if process.role in ("rank", "driver") and process.host == socket.gethostname():
                self._job.follow(process.pid, process.parent)
                if process.role == "rank":
                    self.rank_pids.append(process.pid)
        return run

    def _warn(self, message: str | None) -> None:
        if message is not None:
            self._log.write("warning", {"message": message})
            self._console.warn(message)
