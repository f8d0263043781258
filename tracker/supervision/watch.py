"""Follows a running job: detects, tells the user, and responds as the user asked."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from tracker import phrases
from tracker.assessment import Assessment
from tracker.logs.folder import RunFolder
from tracker.runners.probe.lasting import LastingLog
from tracker.runners.supervisor.job import Job
from tracker.runners.supervisor.reach import unreached
from tracker.supervision.blind_spots import BlindSpots
from tracker.supervision.chores import Chore, Errand
from tracker.supervision.console import Console
from tracker.supervision.members import Members
from tracker.supervision.options import Options
from tracker.supervision.responses import Responses

if TYPE_CHECKING:
    from tracker.cluster.seats import Seat
    from tracker.monitor import Monitor
    from tracker.supervision.crew import Crew

_POLL_S = 0.25
_LOOK_S = 0.5


class Watch:
    def __init__(
        self,
        job: Job,
        log: LastingLog,
        own: RunFolder,
        folder: RunFolder,
        options: Options,
        console: Console,
        seat: Seat | None,
        crew: Crew | None,
    ) -> None:
        """The job writes in `own`: the run's folder, or with a crew its spool."""
        self._job, self._log, self._folder, self._console = job, log, folder, console
        self._own, self._is_read_only = own, False
        self._members = Members(job, own, seat.node if seat else None)
        self.rank_pids = self._members.rank_pids
        self._crew, self._is_unasked = crew, options.is_unasked
        self._is_in_a_step = bool(seat and seat.is_in_a_step)
        self._first_attempt = seat.first_attempt if seat else 0
        self._monitor: Monitor | None = None
        self._blind_spots = BlindSpots(job.obstacle, is_shipped=crew is not None)
        self._given_up: dict[str, float] = {}
        self._looked_at = 0.0
        self._responses = Responses(job, options, console.warn)
        self._detection = Errand("detection", self._detect, console.warn)
        self._live = Chore(self._detection, _POLL_S)

    @property
    def has_recorded(self) -> bool:
        return self._members.has_any

    @property
    def leads(self) -> bool:
        if self._is_unasked and not self.has_recorded:
            return False
        return self._crew is None or self._crew.leads

    def of_this_launch(self, run: Assessment) -> Assessment:
        """What went wrong before a requeue has been told, and is no reason to end this job."""
        news = (finding for finding in run.findings if finding.attempt >= self._first_attempt)
        return replace(run, findings=tuple(news)) if self._first_attempt else run

    def conclude(self, code: int) -> Assessment | None:
        """Record the job's end, and tell the whole story. None if it cannot be told here."""
        self._live.stop()
        self._live.join()
        self._detection.attempt(self._catch_up)
        self._job.record_end(code)
        if self._is_unasked and not self.has_recorded:
            return None
        if self._crew is not None and not self._crew.gather():
            if not self._is_in_a_step:
                self._console.show_elsewhere(self._folder.id, self._crew.shares_folder)
            return None
        run = self._detection.attempt(self._poll)
        if not os.path.exists(self._folder.path):
            self._console.warn(f"{self._folder.path} was deleted, so this run's record is lost.")
        elif run is not None:
            if self.leads:
                self._detection.attempt(lambda: self._responses.respond(self.of_this_launch(run)))
            # A launcher reports a failure at length, below whatever was said before.
            buried = code != 0 and any(member.pid != self._job.pid for member in run.members)
            self._detection.attempt(lambda: self._console.show_ending(run, buried))
            if run.ended_at is None and self._crew is not None:
                self._console.show_elsewhere(self._folder.id, self._crew.shares_folder)
        return run

    def finish_responses(self) -> None:
        self._responses.finish()

    def _look(self) -> None:
        self._log.look()
        path = self._own.path
        is_read_only = not os.access(path, os.W_OK) and os.path.isdir(path)
        self._members.look()
        if is_read_only and not self._is_read_only:
            self._is_read_only = True
            message = f"{path} has become read-only, so no process that starts now is recorded."
            self._log.write("warning", {"message": message})
            if self.has_recorded:  # otherwise the first rank says so
                self._console.warn(message)

    def _detect(self) -> None:
        self._look()
        if not self.leads:
            return
        run, now = self.of_this_launch(self._poll()), time.monotonic()
        # First, since a write to stderr can block.
        self._responses.respond(run)
        self._console.show_news(run)
        if now - self._looked_at > _LOOK_S:
            self._looked_at = now
            self._blind_spots.see(unreached(self._job.processes()), now)
            self._warn(self._blind_spots.warning(run, now))

    def _catch_up(self) -> None:
        self._look()
        if self._crew is not None and (cut := self._own.cut_logs()):  # their marks are not shipped
            logs = phrases.count(len(cut), "log")
            self._log.write("warning", {"message": f"the end of {logs}: the spool took no more."})
        # With a crew nothing may hold up the last shipment, as a slow data folder would.
        if self.leads and self._crew is None:
            self._warn(self._blind_spots.warning(self._poll(), time.monotonic(), over=True))

    def _poll(self) -> Assessment:
        if self._monitor is None:
            from tracker.monitor import Monitor  # slow to import, so only once the job has started

            self._monitor = Monitor(self._folder, self._log)
        if self._crew is None:
            return self._monitor.poll()
        self._crew.copy_own_logs()
        run = self._monitor.poll()
        return self._poll() if self._give_up(self._crew.vanished(), self._monitor) else run

    def _give_up(self, keys: list[str], monitor: Monitor) -> bool:
        """Whether any of these nodes is newly missed. Only a supervisor can time its silence."""
        nodes, hosts = monitor.analysis.state.nodes, set()
        for node in filter(None, map(nodes.get, keys)):
            after = node.supervisor.last_time if node.supervisor else None
            if after and not (
                node.ended or node.has_vanished or self._given_up.get(node.key) == after
            ):
                self._given_up[node.key] = after
                self._log.write("vanished", {"node": node.key, "after": after})
                hosts.add(node.host)
        if hosts:
            self._console.warn(f"nothing more has come from {phrases.listed(sorted(hosts))}.")
        return bool(hosts)

    def _warn(self, message: str | None) -> None:
        if message is not None:
            self._log.write("warning", {"message": message})
            self._console.warn(message)
