"""The detectors of one attempt, fed together."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from tracker.analysis import phrases, silence
from tracker.analysis.alignment import Alignment
from tracker.analysis.assessment import Coverage
from tracker.analysis.findings import Finding
from tracker.analysis.state import Attempt, Process
from tracker.analysis.steps import Step
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.layout import Layout
from tracker.detectors.base import Detector, TopologyDetector
from tracker.detectors.catalogue import DETECTORS, TOPOLOGY_DETECTORS
from tracker.detectors.gaps import Gaps
from tracker.detectors.waits.crash import Crash
from tracker.detectors.waits.hang import Hang
from tracker.monitor import root_cause
from tracker.monitor.damage import Damage
from tracker.runners.probe.events import Event

D = TypeVar("D", bound=Detector)

# The types of event that any detector wants to see.
WANTED = frozenset(
    getattr(kind, "TYPE", kind)  # TRANSITION
    for detector in (Topology, *TOPOLOGY_DETECTORS, *DETECTORS)
    for kind in detector.EVENTS
)
FAILED = "detector's part: it failed"
# These judge all of an attempt's processes at once, whether or not they train in step.
_OF_ALL = (Gaps, Crash, Hang)


class Group:
    """Ranks whose steps are lined up and compared: all of a job's, or one Hogwild worker."""

    def __init__(self, attempt: Attempt) -> None:
        self.alignment = Alignment(attempt)
        self.topology = topology = Topology(attempt)
        self.layout = Layout(topology)
        self.detectors: list[Detector] = [
            topology,
            *(kind(attempt, topology) for kind in TOPOLOGY_DETECTORS),
            *(kind(attempt) for kind in DETECTORS if kind not in _OF_ALL),
        ]
        self.listeners = _listeners(self.detectors)
        self.broke_at = math.inf  # when its weights stopped being finite


class Inspection:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.damage = Damage()
        self.groups = {0: Group(attempt.group(0))}
        self._of_all = [kind(attempt) for kind in DETECTORS if kind in _OF_ALL]
        self._listeners = _listeners(self._of_all)
        self._failures: dict[Detector, str] = {}

    @property
    def _detectors(self) -> list[Detector]:
        groups = sorted(self.groups.items())
        return [*self._of_all, *(one for _, group in groups for one in group.detectors)]

    def detector(self, kind: type[D]) -> D:
        return next(detector for detector in self._detectors if isinstance(detector, kind))

    def admit(self, process: Process, earlier: Iterable[tuple[Process, Event]]) -> None:
        """A rank has joined. `earlier` holds the events of drivers and supervisors so far."""
        if process.group not in self.groups:
            group = self.groups[process.group] = Group(self.attempt.group(process.group))
            for writer, event in earlier:
                self._tell(group.listeners, writer, event)

    def see_event(self, process: Process, event: Event) -> None:
        self._tell(self._listeners, process, event)
        for group in self.groups.values() if process.rank is None else [self.groups[process.group]]:
            self._tell(group.listeners, process, event)

    def _tell(self, listeners: dict[str, list[Detector]], process: Process, event: Event) -> None:
        for detector in listeners.get(event.TYPE, ()):
            self._ask(detector, detector.see_event, process, event)

    def see_step(self, process: Process, step: Step) -> None:
        group = self.groups[process.group]
        group.alignment.add(step)
        if step.event.non_finite:
            group.broke_at = min(group.broke_at, step.event.time)
        if self.damage.open:
            self.damage.close(step.rank, step.number)

    def advance(self) -> None:
        """Show the detectors each iteration that every rank has now reported."""
        for group in self.groups.values():
            for step in group.alignment.ready():
                for detector in (*group.detectors, *self._of_all):
                    self._ask(detector, detector.see_step, step)

    def _ask(self, detector: Detector, method: Callable[..., Any], *args: Any) -> list[Any]:
        """A detector that fails is turned off, so that the others and the run's curves go on."""
        if detector in self._failures:
            return []
        try:
            return list(method(*args) or ())
        except Exception as error:
            name, reason = type(detector).__name__, f"{type(error).__name__}: {error}"
            self._failures[detector] = f"the {name} {FAILED} ({reason})."
            for group in self.groups.values():
                if detector is group.topology:
                    others = (one for one in group.detectors if isinstance(one, TopologyDetector))
                    self._failures |= dict.fromkeys(others, self._failures[detector])
            return []

    def findings(self, now: float) -> list[Finding]:
        run = self.attempt.run
        heard = (silence.audible(run, self.damage.weighed(one)) for one in self._found(now))
        placed = [self._placed(finding) for finding in heard if finding is not None]
        told = root_cause.tell(placed, self.attempt.over)
        latest = run.last_to_train
        if latest.number <= self.attempt.number or not latest.has_trained:
            return told
        # What stopped this attempt has passed. What it did to the weights may live on.
        return [
            replace(one, resolved=True) if one.kind in root_cause.STOPS else one for one in told
        ]

    def _found(self, now: float) -> Iterator[Finding]:
        """Workers share their code and their weights, so a fault is told where it showed first."""
        told: set[str] = set()
        for _, group in sorted(self.groups.items(), key=lambda one: (one[1].broke_at, one[0])):
            found = [f for one in group.detectors for f in self._ask(one, one.findings, now)]
            yield from (finding for finding in found if finding.id not in told)
            told.update(finding.id for finding in found)
        for detector in self._of_all:
            yield from self._ask(detector, detector.findings, now)

    def _placed(self, finding: Finding) -> Finding:
        attempt = self.attempt
        return replace(
            finding,
            summary=self._worded(finding.summary),
            advice=self._worded(finding.advice),
            evidence=self._worded(finding.evidence),
            attempt=attempt.number,
            job_step=None if finding.step is None else attempt.job_step(finding.step),
            superseded=attempt.is_superseded,
            caused_by=None,
        )

    def _worded(self, value: Any) -> Any:
        """With the job's steps in all of its text."""
        if isinstance(value, str):
            return phrases.with_job_steps(value, self.attempt.job_step)
        if isinstance(value, dict):
            return {key: self._worded(item) for key, item in value.items()}
        if isinstance(value, list) and value and not isinstance(value[0], int | float):
            return list(map(self._worded, value))
        return value

    def layout_name(self) -> str:
        if len(self.groups) > 1:
            return phrases.count(self.attempt.world_size, "worker")
        return self.groups[0].layout.name()

    def coverage(self) -> Coverage:
        first = self.groups[0]
        gaps = [gap for one in self._detectors for gap in self._ask(one, one.not_checked)]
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
            not_checked=self._worded([*dict.fromkeys(gaps), *first.layout.not_checked()]),
        )


def _listeners(detectors: Iterable[Detector]) -> dict[str, list[Detector]]:
    listeners = defaultdict(list)
    for detector in detectors:
        for kind in detector.EVENTS:
            listeners[getattr(kind, "TYPE", kind)].append(detector)  # TRANSITION
    return listeners
