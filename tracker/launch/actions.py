"""Acts on findings as the user asked: once per finding, and without holding up the detectors."""

import json
import os
import subprocess
import tempfile
import time
from functools import partial

from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding
from tracker.analysis.phrases import printable
from tracker.errors import TrackerError
from tracker.launch.notifications import Notifier, Outbox
from tracker.launch.options import Options, Rule
from tracker.launch.tasks import Task, Warn
from tracker.runners.process.job import Job

_COMMAND_WAIT_S = 60.0  # once the job has ended
_DETAIL_WAIT_S = 30.0  # for the ranks to hear of an alarm, on other nodes too, and take a step


class Actions:
    def __init__(self, job: Job, options: Options, since: float, warn: Warn) -> None:
        self._job, self._options, self._warn = job, options, warn
        self._done: set[tuple[str, str, Rule]] = set()
        self._first_seen: dict[tuple[str, str], float] = {}
        self._running: list[Task] = []
        outboxes = (Outbox(url, topics, warn) for url, topics in options.destinations().items())
        self._notifier = Notifier(outboxes, since, warn)

    def act_on(self, run: Assessment) -> None:
        options = self._options
        if options.max_steps is not None and run.updates > options.max_steps:
            self._job.kill("doctor")
        for finding in run.findings:
            if finding.resolved or self._can_wait(run, finding):
                continue
            for rule in options.on_finding:
                if rule.matches(finding) and self._is_first(run, finding, rule):
                    self._apply(rule, finding, run)
            if finding.kind == "hang" and finding.is_alarm and options.on_hang == "kill":
                self._job.kill("hang")
        self._notifier.see(run)

    def finish(self) -> None:
        """Give what is still running a bounded time, now that the job has ended."""
        deadline = time.monotonic() + _COMMAND_WAIT_S
        self._notifier.finish()
        for task in self._running:
            task.join(max(0.0, deadline - time.monotonic()))

    def _can_wait(self, run: Assessment, finding: Finding) -> bool:
        """Ending the job now would leave it unknown which parameters have diverged."""
        if not finding.awaits_detail or run.ended_at is not None:
            return False
        now = time.monotonic()
        return now - self._first_seen.setdefault((run.run_id, finding.id), now) < _DETAIL_WAIT_S

    def _is_first(self, run: Assessment, finding: Finding, rule: Rule) -> bool:
        is_first = (run.run_id, finding.id, rule) not in self._done
        self._done.add((run.run_id, finding.id, rule))
        return is_first

    def _apply(self, rule: Rule, finding: Finding, run: Assessment) -> None:
        if rule.action == "run":
            action = partial(_run_command, rule.command, finding, run)
            self._running = [task for task in self._running if not task.join(0)]
            self._running.append(Task("the --on-finding command", self._warn).start(action))
        elif rule.action == "signal":
            self._job.send_signal(rule.signal_number)
        else:
            self._job.kill("hang" if finding.kind == "hang" else "finding")


def _run_command(command: str, finding: Finding, run: Assessment) -> None:
    step = finding.step if finding.job_step is None else finding.job_step
    facts = {
        "TRACKER_RUN_ID": run.run_id,
        "TRACKER_RUN_NAME": run.description.name,
        "TRACKER_FINDING_ID": finding.id,
        "TRACKER_FINDING_KIND": finding.kind,
        "TRACKER_FINDING_SEVERITY": finding.severity,
        "TRACKER_FINDING_STEP": "" if step is None else str(step),
        "TRACKER_FINDING_RANKS": ",".join(map(str, finding.ranks)),
        "TRACKER_FINDING_SUMMARY": finding.summary,
    }
    environment = os.environ | {name: printable(value) for name, value in facts.items()}
    with tempfile.TemporaryFile("w+") as stdin:
        print(json.dumps(finding.to_json()), file=stdin, flush=True)
        stdin.seek(0)
        # Stdout is the job's alone.
        code = subprocess.call(command, shell=True, env=environment, stdin=stdin, stdout=2)
    if code:
        raise TrackerError(f"it exited with {code}.")
