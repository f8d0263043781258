"""Runs the detectors beside the job, shows their findings, and acts on them as the user asked."""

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
from tracker.launch.actions import Actions
from tracker.launch.console import Console
from tracker.launch.options import Options
from tracker.launch.supervisor_log import SupervisorLog
from tracker.launch.tasks import Task
from tracker.launch.trial import Trial
from tracker.launch.unrecorded import UnrecordedRanks, obstacle, unrecorded_processes
from tracker.runners.probe.events import VanishedEvent, WarningEvent
from tracker.runners.process.job import Job

if TYPE_CHECKING:
    from tracker.launch.cluster.coordinator import Coordinator

_POLL_S = 0.25
# Most processes start early, so the pauses between two looks at them grow with the job's age.
_MIN_SCAN_S, _MAX_SCAN_S = 0.5, 5.0


class Detection:
    def __init__(
        self,
        job: Job,
        log: SupervisorLog,
        options: Options,
        console: Console,
        cluster: Coordinator | None,
    ) -> None:
        self._job, self._log, self._options, self._console = job, log, options, console
        self._cluster, self.actions = cluster, Actions(job, options, console.since, console.warn)
        expected = obstacle(job.command, job.environment, ".")
        self._unrecorded = UnrecordedRanks(expected, is_shipped=cluster is not None)
        self._vanished: dict[tuple[str, str], float] = {}  # by trial and node: its last event
        self._is_read_only, self._scanned_at = False, 0.0
        self._began = time.monotonic()
        self._task = Task("detection", console.warn).start(self._detect, every=_POLL_S)

    def leads(self) -> bool:
        """Whether this is the node that runs the detectors."""
        if self._options.is_automatic and not self._log.has_recorded:
            return False
        return self._cluster is None or self._cluster.leads

    def findings(self) -> list[Finding]:
        """Of this launch, in all of its trials."""
        runs = (trial.run for trial in self._log.trials if trial.run is not None)
        return [finding for run in runs for finding in self._of_this_launch(run).findings]

    def conclude(self, code: int) -> Assessment | None:
        """Record the job's end, and show findings and summary. None if this node does not."""
        log, cluster, task = self._log, self._cluster, self._task
        task.stop()
        task.join()
        task.run(partial(self._catch_up, code))
        self._job.record_end(code)
        if self._options.is_automatic and not log.has_recorded:
            return None
        folder = log.first.folder
        if cluster is not None:
            if not cluster.gather():
                if not cluster.node.launcher.is_one_of_tasks:  # whose output is shown together
                    self._console.show_elsewhere(folder.id, cluster.shares_folder)
                return None
            task.run(log.end_late_trials)
        runs = task.run(self._poll)
        if len(log.trials) == 1 and not os.path.exists(folder.path):
            self._console.warn(f"{folder.path} was deleted, so this run's record is lost.")
        elif runs:
            for trial, run in zip(log.trials, runs, strict=False):
                if os.path.exists(trial.folder.path):
                    task.run(partial(self._show_ending, run, code, len(runs) > 1))
            if cluster is not None and any(run.ended_at is None for run in runs):
                self._console.show_elsewhere(folder.id, cluster.shares_folder)
        return runs[0] if runs else None

    def _detect(self) -> None:
        self._scan(other_nodes=self.leads())
        if not self.leads():
            return
        runs, now = list(map(self._of_this_launch, self._poll())), time.monotonic()
        for run in runs:  # first, since a write to stderr can block
            self.actions.act_on(run)
        for run in runs:
            self._console.show_news(run, is_one_of_several=len(runs) > 1)
        if now - self._scanned_at > min(max(_MIN_SCAN_S, (now - self._began) / 20), _MAX_SCAN_S):
            self._scanned_at = now
            self._unrecorded.see(unrecorded_processes(self._job.processes()), now)
            self._warn(self._unrecorded.warning(runs[0], now))

    def _catch_up(self, code: int) -> None:
        cluster = self._cluster
        # The failure of an `srun` may be that of a task which is a run of its own.
        self._scan(other_nodes=bool(code and cluster and cluster.fetch_tasks()))
        # In a cluster nothing may hold up the last shipment, as a slow data folder would.
        if cluster is None and self.leads():
            self._warn(self._unrecorded.warning(self._poll()[0], time.monotonic(), over=True))
        if cluster and (cut := self._log.first.local.cut_logs()):  # their marks are not shipped
            message = f"the end of {phrases.count(len(cut), 'log')}: the spool took no more."
            self._log.write(WarningEvent(message=message))

    def _scan(self, other_nodes: bool) -> None:
        path = self._log.first.local.path
        is_read_only = not os.access(path, os.W_OK) and os.path.isdir(path)
        self._log.scan(other_nodes)
        if is_read_only and not self._is_read_only:
            self._is_read_only = True
            message = f"{path} has become read-only, so no process that starts now is recorded."
            self._log.write(WarningEvent(message=message))
            if self._log.has_recorded:  # otherwise the first rank says so
                self._console.warn(message)

    def _poll(self) -> list[Assessment]:
        trials = self._log.trials
        if self._cluster is None:
            return [trial.poll() for trial in trials]
        self._cluster.copy_own_logs()
        runs, silent = [trial.poll() for trial in trials], self._cluster.silent_nodes()
        hosts = {host for trial in trials for host in self._record_vanished(silent, trial)}
        if not hosts:
            return runs
        self._console.warn(f"nothing more has come from {phrases.listed(sorted(hosts))}.")
        return self._poll()

    def _record_vanished(self, silent: list[str], trial: Trial) -> Iterator[str]:
        """Yields the hosts that are newly missed. Only a supervisor can time a silence."""
        nodes = trial.monitor.analysis.state.nodes if trial.monitor else {}
        for node in filter(None, map(nodes.get, silent)):
            after = node.supervisor.last_time if node.supervisor else None
            key = (trial.label, node.key)
            if after and not (node.ended or node.has_vanished or self._vanished.get(key) == after):
                self._vanished[key] = after
                trial.log.write(VanishedEvent(node=node.key, after=after))
                yield node.host

    def _of_this_launch(self, run: Assessment) -> Assessment:
        """What went wrong before a requeue has been shown, and is no reason to end this job."""
        first_attempt = self._log.node.first_attempt if self._log.node else 0
        firsts = (trial.folder.id for trial in self._log.trials if trial.label.endswith(".1"))
        if not first_attempt or run.run_id not in firsts:
            return run
        return replace(run, findings=tuple(f for f in run.findings if f.attempt >= first_attempt))

    def _show_ending(self, run: Assessment, code: int, is_one_of_several: bool) -> None:
        news = self._of_this_launch(run)
        if self._cluster is None or self._cluster.acts_on_end:
            self.actions.act_on(news)
        # A launcher reports a failure at length, below whatever was shown before.
        is_buried = code != 0 and any(member.pid != self._job.pid for member in run.members)
        self._console.show_ending(run, news.findings, is_buried, is_one_of_several)

    def _warn(self, message: str | None) -> None:
        if message is not None:
            self._log.write(WarningEvent(message=message))
            self._console.warn(message)
