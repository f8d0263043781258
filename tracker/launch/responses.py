"""Acts on findings as the user asked: once per finding, and never in the detectors' way."""

import json
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial

from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding, Kind
from tracker.analysis.phrases import printable
from tracker.errors import TrackerError
from tracker.launch.chores import Errand
from tracker.launch.options import Options, Rule
from tracker.runners.process.job import Job

_WEBHOOK_WAIT_S = 3.0
_COMMAND_WAIT_S = 60.0


class Responses:
    def __init__(self, job: Job, options: Options, warn: Callable[[str], None]) -> None:
        self._job, self._options, self._warn = job, options, warn
        self._done: set[tuple[str, str, Rule | None]] = set()
        self._under_way: list[tuple[threading.Thread, float]] = []

    def respond(self, run: Assessment) -> None:
        if self._options.most_steps is not None and run.updates > self._options.most_steps:
            self._job.kill("doctor")
        for finding in run.findings:
            if self._options.webhook and finding.is_alarm and self._is_first(run, finding, None):
                post = partial(_post, self._options.webhook, finding, run)
                self._start("the webhook", post, _WEBHOOK_WAIT_S)
            if finding.resolved:
                continue
            for rule in self._options.rules:
                if rule.matches(finding) and self._is_first(run, finding, rule):
                    self._apply(rule, finding, run)
            if finding.kind is Kind.HANG and finding.is_alarm and self._options.on_hang == "kill":
                self._job.kill("hang")

    def finish(self) -> None:
        """Give what is still under way a bounded time, now that the job has ended."""
        start = time.monotonic()
        for thread, longest in self._under_way:
            thread.join(max(0.0, start + longest - time.monotonic()))

    def _is_first(self, run: Assessment, finding: Finding, rule: Rule | None) -> bool:
        is_first = (run.run_id, finding.id, rule) not in self._done
        self._done.add((run.run_id, finding.id, rule))
        return is_first

    def _apply(self, rule: Rule, finding: Finding, run: Assessment) -> None:
        if rule.action == "run":
            action = partial(_run, rule.command, finding, run)
            self._start("the --on-finding command", action, _COMMAND_WAIT_S)
        elif rule.action == "signal":
            self._job.send_signal(rule.signal_number)
        else:
            self._job.kill("hang" if finding.kind is Kind.HANG else "finding")

    def _start(self, what: str, action: Callable[[], None], longest: float) -> None:
        thread = threading.Thread(target=Errand(what, action, self._warn), daemon=True)
        thread.start()
        self._under_way = [entry for entry in self._under_way if entry[0].is_alive()]
        self._under_way.append((thread, longest))


def _post(url: str, finding: Finding, run: Assessment) -> None:
    from tracker.launch.webhook import post

    post(url, finding, run)


def _run(command: str, finding: Finding, run: Assessment) -> None:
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
