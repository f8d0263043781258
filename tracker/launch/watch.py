"""Follows a running job: detects, tells the user, and responds as the user asked."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding
from tracker.launch.blind_spots import BlindSpots
from tracker.launch.chores import Chore, Errand
from tracker.launch.console import Console
from tracker.launch.options import Options
from tracker.launch.responses import Responses
from tracker.launch.trials import Trial, Trials
from tracker.runners.process.job import Job
from tracker.runners.process.reach import unreached

if TYPE_CHECKING:
    from tracker.launch.cluster.seats import Seat
    from tracker.launch.crew import Crew

_POLL_S = 0.25
_LOOK_S = 0.5


class Watch:
    def __init__(
        self,
        job: Job,
        trials: Trials,
        options: Options,
        console: Console,
        seat: Seat | None,
        crew: Crew | None,
    ) -> None:
        self._job, self._trials, self._console = job, trials, console
        trials.follow = job.follow
        self._own, self._folder = trials.first.own, trials.first.folder
        self._is_read_only = False
        self._crew, self._is_unasked = crew, options.is_unasked
        self._is_in_a_step = bool(seat and seat.is_in_a_step)
        self._first_attempt = seat.first_attempt if seat else 0
        self._blind_spots = BlindSpots(job.obstacle, is_shipped=crew is not None)
        self._given_up: dict[tuple[str, str], float] = {}
        self._looked_at = 0.0
        self._responses = Responses(job, options, console.warn)
        self._detection = Errand("detection", self._detect, console.warn)
        self._live = Chore(self._detection, _POLL_S)

    @property
    def leads(self) -> bool:
        if self._is_unasked and not self._trials.has_recorded:
            return False
        return self._crew is None or self._crew.leads

    def findings(self) -> list[Finding]:
        """Of this launch, in all of its trials."""
        runs = (trial.run for trial in self._trials.all if trial.run is not None)
        return [finding for run in runs for finding in self._of_this_launch(run).findings]

    def _of_this_launch(self, run: Assessment) -> Assessment:
        """What went wrong before a requeue has been told, and is no reason to end this job."""
        firsts = (trial.folder.id for trial in self._trials.all if trial.label.endswith(".1"))
        if not self._first_attempt or run.run_id not in firsts:
            return run
        news = (finding for finding in run.findings if finding.attempt >= self._first_attempt)
        return replace(run, findings=tuple(news))

    def conclude(self, code: int) -> Assessment | None:
        """Record the job's end, and tell the whole story. None if it cannot be told here."""
        self._live.stop()
        self._live.join()
        self._detection.attempt(lambda: self._catch_up(code))
        self._job.record_end(code)
        if self._is_unasked and not self._trials.has_recorded:
            return None
        if self._crew is not None and not self._crew.gather():
            if not self._is_in_a_step:
                self._console.show_elsewhere(self._folder.id, self._crew.shares_folder)
            return None
        if self._crew is not None:
            self._detection.attempt(self._trials.look_once_more)
        runs = self._detection.attempt(self._poll)
        if len(self._trials.all) == 1 and not os.path.exists(self._folder.path):
            self._console.warn(f"{self._folder.path} was deleted, so this run's record is lost.")
        elif runs:
            for trial, run in zip(self._trials.all, runs, strict=False):
                if os.path.exists(trial.folder.path):
                    self._detection.attempt(partial(self._tell_end, run, code, len(runs) > 1))
            if self._crew is not None and any(run.ended_at is None for run in runs):
                self._console.show_elsewhere(self._folder.id, self._crew.shares_folder)
        return runs[0] if runs else None

    def _tell_end(self, run: Assessment, code: int, is_one_of_several: bool) -> None:
        news = self._of_this_launch(run)
        if self.leads:
            self._responses.respond(news)
        # A launcher reports a failure at length, below whatever was said before.
        buried = code != 0 and any(member.pid != self._job.pid for member in run.members)
        self._console.show_ending(run, news.findings, buried, is_one_of_several)

    def finish_responses(self) -> None:
        self._responses.finish()

    def _look(self, elsewhere: bool) -> None:
        path = self._own.path
        is_read_only = not os.access(path, os.W_OK) and os.path.isdir(path)
        self._trials.look(elsewhere)
        if is_read_only and not self._is_read_only:
            self._is_read_only = True
            message = f"{path} has become read-only, so no process that starts now is recorded."
            self._trials.write("warning", {"message": message})
            if self._trials.has_recorded:  # otherwise the first rank says so
                self._console.warn(message)

    def _detect(self) -> None:
        self._look(elsewhere=self.leads)
        if not self.leads:
            return
        runs, now = list(map(self._of_this_launch, self._poll())), time.monotonic()
        for run in runs:  # first, since a write to stderr can block
            self._responses.respond(run)
        for run in runs:
            self._console.show_news(run, is_one_of_several=len(runs) > 1)
        if now - self._looked_at > _LOOK_S:
            self._looked_at = now
            self._blind_spots.see(unreached(self._job.processes()), now)
            self._warn(self._blind_spots.warning(runs[0], now))

    def _catch_up(self, code: int) -> None:
        # The failure of an `srun` may be that of a task which is a run of its own.
        self._look(elsewhere=bool(code and self._crew and self._crew.fetch_tasks()))
        if self._crew is not None and (cut := self._own.cut_logs()):  # their marks are not shipped
            message = f"the end of {phrases.count(len(cut), 'log')}: the spool took no more."
            self._trials.write("warning", {"message": message})
        # With a crew nothing may hold up the last shipment, as a slow data folder would.
        if self.leads and self._crew is None:
            self._warn(self._blind_spots.warning(self._poll()[0], time.monotonic(), over=True))

    def _poll(self) -> list[Assessment]:
        trials = self._trials.all
        if self._crew is None:
            return [trial.poll() for trial in trials]
        self._crew.copy_own_logs()
        runs, vanished = [trial.poll() for trial in trials], self._crew.vanished()
        hosts = {host for trial in trials for host in self._give_up(vanished, trial)}
        if not hosts:
            return runs
        self._console.warn(f"nothing more has come from {phrases.listed(sorted(hosts))}.")
        return self._poll()

    def _give_up(self, keys: list[str], trial: Trial) -> Iterator[str]:
        """The hosts of those nodes that are newly missed. Only a supervisor can time a silence."""
        nodes = trial.monitor.analysis.state.nodes if trial.monitor else {}
        for node in filter(None, map(nodes.get, keys)):
            after, key = (
                node.supervisor.last_time if node.supervisor else None,
                (trial.label, node.key),
            )
            if after and not (node.ended or node.has_vanished or self._given_up.get(key) == after):
                self._given_up[key] = after
                trial.log.write("vanished", {"node": node.key, "after": after})
                yield node.host

    def _warn(self, message: str | None) -> None:
        if message is not None:
            self._trials.write("warning", {"message": message})
            self._console.warn(message)
