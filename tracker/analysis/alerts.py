"""A run's alerts: those that its script raised, and the thresholds that its metrics crossed."""

from __future__ import annotations

import contextlib
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tracker.analysis.findings import Severity
from tracker.errors import UsageError
from tracker.runners.probe.events import AlertEvent, MetricsEvent, StepEvent

if TYPE_CHECKING:
    from tracker.analysis.state import Process
    from tracker.logs.metric_values import MetricValues

MAX_ALERTS = 200  # the latest of a run; the view `events` has all that a script raised
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_THRESHOLD = re.compile(r"\s*(.*?\S)\s*([<>]=?)\s*([^<>=\s]+)\s*")


@dataclass(frozen=True)
class Threshold:
    """One `--alert`."""

    key: str
    comparison: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := _THRESHOLD.fullmatch(text):
            with contextlib.suppress(ValueError):
                if math.isfinite(limit := float(match[3])):
                    return cls(match[1], match[2], limit)
        raise UsageError(
            f"--alert takes a metric, one of < <= > >=, and a number, in quotes as in "
            f"'eval/loss>2.5', not {text!r}."
        )

    def __str__(self) -> str:
        return f"{self.key} {self.comparison} {self.limit:.15g}"


@dataclass(frozen=True)
class Alert:
    time: float
    attempt: int
    rank: int | None
    step: int | None  # as it was logged, or the job's for a value that the probe recorded
    source: str  # "script" or "threshold"
    severity: Severity
    title: str
    text: str
    wait: float = 0.0  # seconds in which the same title is not raised again

    def repeats(self, other: Alert) -> bool:
        if (self.source, self.title) != (other.source, other.title):
            return False
        if self.source == "threshold":
            return self.attempt == other.attempt
        earlier = min(self, other, key=lambda alert: alert.time)
        return self == other or abs(self.time - other.time) < earlier.wait


class Alerts:
    def __init__(self) -> None:
        self.raised: list[Alert] = []  # oldest first
        self._thresholds: list[Threshold] = []
        self._logged: set[str] = set()  # of the thresholds' keys
        self._recorded: set[str] = set()
        self._crossed: set[tuple[Threshold, str]] = set()  # with the log that crossed it

    def watch(self, thresholds: Sequence[str]) -> None:
        self._thresholds = []
        for text in thresholds:
            with contextlib.suppress(UsageError):  # only in a damaged log
                self._thresholds.append(Threshold.parse(text))

    def see_alert(self, process: Process, event: AlertEvent) -> None:
        severity = Severity(event.severity) if event.severity in {*Severity} else Severity.INFO
        when = (event.time, process.attempt, process.rank, event.step)
        self._add(Alert(*when, "script", severity, event.title, event.text, event.wait))

    def see_metrics(self, process: Process, event: MetricsEvent) -> None:
        if self._thresholds:
            self._logged.update(one.key for one in self._thresholds if one.key in event.values)
            self._judge(process, event.time, event.step, event.values)

    def see_packed(self, process: Process, logged: MetricValues) -> None:
        if watched := {one.key for one in self._thresholds}:
            for event in logged.only(logged.has_key(watched.__contains__)).events():
                self.see_metrics(process, event)

    def see_step(self, process: Process, event: StepEvent, job_step: int) -> None:
        """The probe's figures stand in only until the script logs its own under their name."""
        if not self._thresholds:
            return
        # A step that the gradient scaler skips has an infinite norm, and is no fault.
        norm = None if event.overflow else event.grad_norm
        figures = {
            "loss": event.loss,
            "grad_norm": norm,
            "lr": event.lr,
            "step_time": event.seconds,
        }
        values = {k: v for k, v in figures.items() if v is not None and k not in self._logged}
        self._recorded.update(values)
        self._judge(process, event.time, job_step, values)

    def not_checked(self) -> Iterator[str]:
        for one in self._thresholds:
            if one.key not in self._logged | self._recorded:
                yield f"the alert {one}: no metric of that name was logged."

    def _judge(
        self, process: Process, time: float, step: int | None, values: Mapping[str, float]
    ) -> None:
        for one in self._thresholds:
            value = values.get(one.key)
            if value is None or not _COMPARISONS[one.comparison](value, one.limit):
                continue
            if (one, process.log) not in self._crossed:
                self._crossed.add((one, process.log))
                where = f" on rank {process.rank}" if process.rank is not None else ""
                when = (time, process.attempt, process.rank, step)
                text = f"{one.key} was {value:.6g}{where}."
                self._add(Alert(*when, "threshold", Severity.WARNING, str(one), text))

    def _add(self, alert: Alert) -> None:
        """Of those that repeat each other the earliest stays, whichever log is read first."""
        repeated = [other for other in self.raised if alert.repeats(other)]
        if all(alert.time < other.time for other in repeated):
            kept = [other for other in self.raised if other not in repeated]
            self.raised = sorted([*kept, alert], key=lambda one: one.time)[-MAX_ALERTS:]
