"""Runs the detectors of one attempt, and gathers their findings and their coverage."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from tracker.analysis import phrases
from tracker.analysis.alignment import Alignment
from tracker.analysis.assessment import Coverage
from tracker.analysis.findings import Finding
from tracker.analysis.silence import without_silenced
from tracker.analysis.state import Attempt, Process
from tracker.analysis.steps import Step
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.layout import Layout
from tracker.detectors.base import Detector, TopologyDetector
from tracker.detectors.catalogue import DETECTORS, KINDS
from tracker.monitor.coverage import Damage, RecordingGaps
from tracker.monitor.root_cause import in_causal_order
from tracker.runners.probe.events import Event

D = TypeVar("D", bound=Detector)
Observer = Topology | Detector  # what is shown events and steps
Listeners = dict[type[Event], list[Observer]]

_DETECTORS: tuple[type[Detector], ...] = (RecordingGaps, *DETECTORS)
WANTED_EVENTS = frozenset(Topology.EVENTS).union(*(one.EVENTS for one in _DETECTORS))
FAILED = "detector checks: it failed"


class RankGroup:
    """Ranks whose steps are lined up and compared: all of a job's, or one Hogwild worker."""

    def __init__(self, attempt: Attempt) -> None:
        self.alignment = Alignment(attempt)
        self.topology = Topology(attempt)
        self.layout = Layout(self.topology)
        self.detectors = [
            cls(attempt, self.topology) if issubclass(cls, TopologyDetector) else cls(attempt)
            for cls in _DETECTORS
            if not cls.WHOLE_ATTEMPT
        ]
        self.observers: list[Observer] = [self.topology, *self.detectors]
        self.listeners = _by_event(self.observers)
        self.non_finite_at = math.inf  # the time at which its weights stopped being finite


class AttemptAnalysis:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.damage = Damage()
        self.groups = {0: RankGroup(attempt.group(0))}
        self._whole = [cls(attempt) for cls in _DETECTORS if cls.WHOLE_ATTEMPT]
        self._listeners = _by_event(self._whole)
        self._failures: dict[Observer, str] = {}

    def _observers(self) -> list[Observer]:
        groups = sorted(self.groups.items())
        return [*self._whole, *(one for _, group in groups for one in group.observers)]

    def detector(self, cls: type[D]) -> D:
        return next(one for one in self._observers() if isinstance(one, cls))

    def add_rank(self, process: Process, earlier: Iterable[tuple[Process, Event]]) -> None:
        """`earlier` holds the events of drivers and supervisors so far."""
        if process.group not in self.groups:
            group = self.groups[process.group] = RankGroup(self.attempt.group(process.group))
            for writer, event in earlier:
                self._show(group.listeners, writer, event)

    def see_event(self, process: Process, event: Event) -> None:
        self._show(self._listeners, process, event)
        for group in self.groups.values() if process.rank is None else [self.groups[process.group]]:
            self._show(group.listeners, process, event)

    def _show(self, listeners: Listeners, process: Process, event: Event) -> None:
        for one in listeners.get(type(event), ()):
            self._call(one, one.see_event, process, event)

    def see_step(self, process: Process, step: Step) -> None:
        group = self.groups[process.group]
        group.alignment.add(step)
        if step.event.non_finite:
            group.non_finite_at = min(group.non_finite_at, step.event.time)
        self.damage.see_step(step)

    def advance(self) -> None:
        """Shows the detectors each iteration that every rank has now reported."""
        for group in self.groups.values():
            observers = (*group.observers, *self._whole)
            for step in group.alignment.ready():
                for one in observers:
                    try:  # not through `_call`, which would double the cost of most detectors
                        if one not in self._failures:
                            one.see_step(step)
                    except Exception as error:
                        self._turn_off(one, error)

    def _call(self, observer: Observer, method: Callable[..., Any], *args: Any) -> list[Any]:
        try:
            return [] if observer in self._failures else list(method(*args) or ())
        except Exception as error:
            self._turn_off(observer, error)
            return []

    def _turn_off(self, observer: Observer, error: Exception) -> None:
        """A detector that fails is turned off, so that the others and the run's curves go on."""
        gap = f"what the {type(observer).__name__} {FAILED} ({type(error).__name__}: {error})."
        for one in self._observers():
            if one is observer or (isinstance(one, TopologyDetector) and one.topology is observer):
                self._failures[one] = gap

    def findings(self, now: float) -> list[Finding]:
        attempt = self.attempt
        kept = (without_silenced(attempt.run, self.damage.downgrade(f)) for f in self._found(now))
        found = in_causal_order([self._placed(one) for one in kept if one], attempt.over)
        latest = attempt.run.last_to_train
        if latest.number <= attempt.number or not latest.has_trained:
            return found
        # What stopped this attempt has passed. What it did to the weights may live on.
        return [replace(one, resolved=True) if KINDS[one.kind].stops_job else one for one in found]

    def _found(self, now: float) -> Iterator[Finding]:
        """Workers share their code and their weights, so a fault counts where it showed first."""
        seen: set[str] = set()
        for _, group in sorted(self.groups.items(), key=lambda one: (one[1].non_finite_at, one[0])):
            found = [f for one in group.detectors for f in self._call(one, _findings, one, now)]
            yield from (finding for finding in found if finding.id not in seen)
            seen.update(finding.id for finding in found)
        for detector in self._whole:
            yield from self._call(detector, _findings, detector, now)

    def _placed(self, finding: Finding) -> Finding:
        """With its attempt, and the job's step numbers."""
        attempt = self.attempt
        return replace(
            finding,
            summary=self._with_job_steps(finding.summary),
            advice=self._with_job_steps(finding.advice),
            evidence=self._with_job_steps(finding.evidence),
            attempt=attempt.number,
            job_step=None if finding.step is None else attempt.job_step(finding.step),
            superseded=attempt.is_superseded,
        )

    def _with_job_steps(self, value: Any) -> Any:
        if isinstance(value, str):
            return phrases.with_job_steps(value, self.attempt.job_step)
        if isinstance(value, dict):
            return {key: self._with_job_steps(item) for key, item in value.items()}
        if isinstance(value, list) and value and not isinstance(value[0], int | float):
            return list(map(self._with_job_steps, value))
        return value

    def layout_name(self) -> str:
        if len(self.groups) > 1:
            return phrases.count(self.attempt.world_size, "worker")
        return self.groups[0].layout.name()

    def coverage(self) -> Coverage:
        first = self.groups[0]
        gaps = [gap for one in self._observers() for gap in self._call(one, one.not_checked)]
        gaps += self._failures.values()
        if late := sum(group.alignment.late for group in self.groups.values()):
            gaps.append(f"{phrases.count(late, 'step')} that came long after the other ranks'.")
        if silenced := self.attempt.run.settings.silence:
            gaps.append(f"what is silenced: {', '.join(silenced)}.")
        parameters, compared = first.layout.counts()
        return Coverage(
            ranks_expected=self.attempt.world_size if self.attempt.ranks else 0,
            ranks_recorded=len(self.attempt.ranks),
            steps_compared=first.topology.steps_compared,
            parameters=parameters,
            parameters_compared=compared,
            not_checked=self._with_job_steps([*dict.fromkeys(gaps), *first.layout.not_checked()]),
        )


def _findings(detector: Detector, now: float) -> Iterator[Finding]:
    for finding in detector.findings(now):
        if finding.kind not in KINDS:
            raise LookupError(f"no detector has {finding.kind} in its KINDS")
        yield finding


def _by_event(observers: Iterable[Observer]) -> Listeners:
    listeners = defaultdict(list)
    for observer in observers:
        for cls in observer.EVENTS:
            listeners[cls].append(observer)
    return listeners
