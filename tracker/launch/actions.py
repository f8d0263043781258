"""Acts on findings as the user asked: once per finding, and without holding up the detectors."""

import html
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial

import click

from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding
from tracker.analysis.phrases import printable
from tracker.errors import TrackerError
from tracker.launch.options import Options, Rule
from tracker.launch.tasks import Task, Warn
from tracker.render import terminal
from tracker.runners.process.job import Job

_WEBHOOK_WAIT_S, _COMMAND_WAIT_S = 3.0, 60.0  # once the job has ended
_POST_TIMEOUT_S = 10
_RETRY_PAUSES_S = (0.5, 1.0, 10.0, 30.0)
_BUSY = (429, 502, 503)  # only these say that the server did not take the post
_MAX_CHARACTERS = 3000


class Actions:
    def __init__(self, job: Job, options: Options, warn: Warn) -> None:
        self._job, self._options, self._warn = job, options, warn
        self._done: set[tuple[str, str, Rule | None]] = set()
        self._running: list[tuple[Task, float]] = []

    def act_on(self, run: Assessment) -> None:
        options = self._options
        if options.max_steps is not None and run.updates > options.max_steps:
            self._job.kill("doctor")
        for finding in run.findings:
            if options.webhook and finding.is_alarm and self._is_first(run, finding, None):
                post = partial(_post, options.webhook, finding, run)
                self._start("the webhook", post, _WEBHOOK_WAIT_S)
            if finding.resolved:
                continue
            for rule in options.on_finding:
                if rule.matches(finding) and self._is_first(run, finding, rule):
                    self._apply(rule, finding, run)
            if finding.kind == "hang" and finding.is_alarm and options.on_hang == "kill":
                self._job.kill("hang")

    def finish(self) -> None:
        """Give what is still running a bounded time, now that the job has ended."""
        start = time.monotonic()
        for task, longest in self._running:
            task.join(max(0.0, start + longest - time.monotonic()))

    def _is_first(self, run: Assessment, finding: Finding, rule: Rule | None) -> bool:
        is_first = (run.run_id, finding.id, rule) not in self._done
        self._done.add((run.run_id, finding.id, rule))
        return is_first

    def _apply(self, rule: Rule, finding: Finding, run: Assessment) -> None:
        if rule.action == "run":
            action = partial(_run_command, rule.command, finding, run)
            self._start("the --on-finding command", action, _COMMAND_WAIT_S)
        elif rule.action == "signal":
            self._job.send_signal(rule.signal_number)
        else:
            self._job.kill("hang" if finding.kind == "hang" else "finding")

    def _start(self, name: str, action: Callable[[], None], longest: float) -> None:
        self._running = [entry for entry in self._running if not entry[0].join(0)]
        self._running.append((Task(name, self._warn).start(action), longest))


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


def _post(webhook: str, finding: Finding, run: Assessment) -> None:
    """In the format that Slack and its likes accept. No error quotes the URL, which is a secret."""
    from http.client import HTTPException  # these would add 30 ms to every job's start
    from urllib.request import HTTPError, Request, urlopen

    head = printable(f"Run {run.description.name} ({run.run_id})")
    text = f"{head}: {click.unstyle(terminal.finding_text(finding, run.members))}"
    payload = {
        # Unescaped, a run named `<!channel>` would call everyone.
        "text": html.escape(text[:_MAX_CHARACTERS], quote=False),
        "mrkdwn": False,
        "run_id": run.run_id,
        "finding": {key: value for key, value in finding.to_json().items() if key != "evidence"},
    }
    body, headers = json.dumps(payload).encode(), {"Content-Type": "application/json"}
    for pause in (*_RETRY_PAUSES_S, None):
        try:
            urlopen(Request(webhook, body, headers), timeout=_POST_TIMEOUT_S).close()
            return
        except HTTPError as error:
            error.close()
            if pause is None or error.code not in _BUSY:
                raise TrackerError(f"the server answered {error.code}.") from None
            time.sleep(pause)
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            reason = getattr(cause, "strerror", "") or type(cause).__name__
            raise TrackerError(f"{reason}.") from None
