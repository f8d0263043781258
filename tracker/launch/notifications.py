"""Tells people of a run's findings, alerts and end: each once, in order, and beside the job."""

from __future__ import annotations

import queue
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Self

import click

from tracker.analysis import phrases
from tracker.analysis.alerts import MAX_ALERTS, Alert
from tracker.analysis.assessment import Assessment, Status
from tracker.analysis.findings import Finding, Severity
from tracker.errors import UsageError
from tracker.launch.tasks import Task, Warn
from tracker.render import terminal
from tracker.runners.probe import variables

if TYPE_CHECKING:  # its libraries take 0.4 s to load, which only a job that notifies should pay
    from tracker.launch.destinations import Message

TOPICS = ("findings", "alerts", "failure", "success")
_WAIT_S = 15.0  # once the job has ended
_MAX_WAITING_ALERTS = 5  # more are sent as one message


def parse_topics(text: str | None) -> frozenset[str]:
    topics = frozenset((text or "").lower().replace(",", " ").split() or TOPICS)
    if wrong := topics.difference(TOPICS):
        raise UsageError(f"cannot notify on {min(wrong)!r}; choose from {', '.join(TOPICS)}.")
    return topics


class Outbox:
    """One destination, with a thread of its own, so that a slow one holds up no other."""

    def __init__(self, url: str, topics: Collection[str], warn: Warn) -> None:
        from tracker.launch.destinations import destination

        self.name, self._send = destination(url)
        self.topics = topics
        self.waiting: queue.Queue[Message] = queue.Queue()
        self.failures = 0  # only the first is reported at once
        self._task = Task(f"sending to {self.name}", warn)
        self._task.start(self._send_next, every=0.01)

    def close(self) -> None:
        self._task.stop()

    def _send_next(self) -> None:
        while True:
            try:
                message = self.waiting.get(timeout=1)
            except queue.Empty:
                return
            self._task.run(partial(self._send, message))
            self.failures += self._task.is_failing
            self.waiting.task_done()


class AlertNews:
    """Picks the alerts that have not been seen yet."""

    def __init__(self, since: float) -> None:
        self._since = since  # what came before a resume has been told
        self._seen: dict[str, dict[Alert, None]] = {}

    def of(self, run: Assessment) -> list[Alert]:
        seen = self._seen.setdefault(run.run_id, {})
        fresh = [one for one in run.alerts if one.time >= self._since and one not in seen]
        # Another rank's earlier word of the same thing may take an alert's place.
        news = [one for one in fresh if not any(map(one.repeats, seen))]
        if fresh:
            self._seen[run.run_id] = dict.fromkeys([*seen, *fresh][-2 * MAX_ALERTS :])
        return news


class Notifier:
    def __init__(self, outboxes: Iterable[Outbox], since: float, warn: Warn) -> None:
        self._outboxes, self._since, self._warn = list(outboxes), since, warn
        self._alerts = {outbox: AlertNews(since) for outbox in self._outboxes}
        self._told: set[tuple[str, str]] = set()

    @classmethod
    def of_script(cls, urls: Iterable[str], topics: str | None, since: float, warn: Warn) -> Self:
        """For a run with no supervisor, which a wrong address must not stop."""
        outboxes = []
        for url in urls:
            try:
                outboxes.append(Outbox(url, parse_topics(topics), warn))
            except UsageError as error:
                warn(f"{variables.NOTIFY} is not used: {error}")
        return cls(outboxes, since, warn)

    def see(self, run: Assessment) -> None:
        if not self._outboxes:
            return
        has_ended = run.ended_at is not None and run.ended_at >= self._since
        alarms = [one for one in run.findings if one.is_alarm and self._is_new(run, one.id)]
        is_last = has_ended and self._is_new(run, "end")
        for outbox in self._outboxes:
            messages = []
            if "findings" in outbox.topics:
                messages += [_of_finding(run, finding) for finding in alarms]
            # While a service is slow, alerts gather in the assessment, and not in its outbox.
            if "alerts" in outbox.topics and (has_ended or outbox.waiting.empty()):
                messages += _of_alerts(run, self._alerts[outbox].of(run))
            if is_last and _outcome(run) in outbox.topics:
                messages.append(_of_end(run))
            for message in messages:
                outbox.waiting.put(message)

    def finish(self) -> None:
        """Give what is under way a bounded time, now that the job has ended."""
        deadline = time.monotonic() + _WAIT_S
        for outbox in self._outboxes:
            while (left := outbox.waiting.unfinished_tasks) and time.monotonic() < deadline:
                time.sleep(0.02)
            outbox.close()
            if outbox.failures > 1:
                self._warn(f"sending to {outbox.name} failed for {outbox.failures} messages.")
            if left:
                lost = phrases.count(left, "message")
                self._warn(f"{outbox.name} did not take {lost} within {_WAIT_S:.0f} s of the end.")

    def _is_new(self, run: Assessment, what: str) -> bool:
        is_new = (run.run_id, what) not in self._told
        self._told.add((run.run_id, what))
        return is_new


def _outcome(run: Assessment) -> str:
    return "success" if run.status is Status.FINISHED else "failure"


def _message(run: Assessment, head: str, text: str, level: str, **fields: object) -> Message:
    from tracker.launch.destinations import Message

    title = phrases.printable(f"Run {run.description.name} ({run.run_id}){head}")
    return Message(
        click.unstyle(title), click.unstyle(text), level, {"run_id": run.run_id} | fields
    )


def _of_finding(run: Assessment, finding: Finding) -> Message:
    head, _, text = click.unstyle(terminal.finding_text(finding, run.members)).partition("\n")
    facts = {key: value for key, value in finding.to_json().items() if key != "evidence"}
    return _message(run, f": {head}", text, finding.severity, finding=facts)


def _of_alerts(run: Assessment, alerts: list[Alert]) -> Iterator[Message]:
    texts = [click.unstyle(terminal.alert_text(alert)) for alert in alerts]
    if len(alerts) > _MAX_WAITING_ALERTS:
        worst = next(level for level in Severity if any(a.severity is level for a in alerts))
        facts = list(map(vars, alerts))
        head = f": {'the latest ' * (len(alerts) == MAX_ALERTS)}{len(alerts)} alerts"
        # A service cuts a long message, so the gravest come first.
        ranked = sorted(zip(alerts, texts, strict=True), key=lambda one: one[0].severity != worst)
        yield _message(run, head, "\n".join(text for _, text in ranked), worst, alerts=facts)
        return
    for alert, whole in zip(alerts, texts, strict=True):
        head, _, text = whole.partition("\n")
        yield _message(run, f": {head}", text, alert.severity, alerts=[vars(alert)])


def _of_end(run: Assessment) -> Message:
    head, _, checked = terminal.summary_text(run).partition("\n")
    cause = next((one for one in run.findings if one.is_alarm and not one.resolved), None)
    lines = [phrases.printable(f"{cause.kind}: {cause.summary}")] if cause else []
    lines += [f"Exit code {run.exit_code}."] if run.exit_code else []
    level = "error" if _outcome(run) == "failure" else "warning" if cause else "success"
    facts = {"status": run.status, "exit_code": run.exit_code, "steps": run.steps}
    return replace(_message(run, "", "\n".join([*lines, checked]), level, end=facts), title=head)
