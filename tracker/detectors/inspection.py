"""The detectors of one attempt, fed together."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from tracker import phrases
from tracker.assessment import Coverage
from tracker.detectors import silence, story
from tracker.detectors.alignment import Alignment
from tracker.detectors.base import Detector
from tracker.detectors.catalogue import DETECTORS, TOPOLOGY_DETECTORS
from tracker.detectors.damage import Damage
from tracker.detectors.state import Attempt, Process
from tracker.detectors.topology.inference import Topology, TopologyDetector
from tracker.detectors.topology.layout import Layout
from tracker.findings import Finding
from tracker.logs.reader import Event

D = TypeVar("D", bound=Detector)

# The types of event that any detector wants to see.
WANTED = frozenset(Topology.EVENTS).union(
    *(detector.EVENTS for detector in TOPOLOGY_DETECTORS),
    *(detector.EVENTS for detector in DETECTORS),
)
FAILED = "detector's part: it failed"


class Inspection:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.alignment = Alignment(attempt)
        self.damage = Damage()
        self._topology = topology = Topology(attempt)
        self.layout = Layout(topology)
        self._detectors: list[Detector] = [
            topology,
            *(kind(attempt, topology) for kind in TOPOLOGY_DETECTORS),
            *(kind(attempt) for kind in DETECTORS),
        ]
        self._failures: dict[Detector, str] = {}
        self._listeners: dict[str, list[Detector]] = defaultdict(list)
        for detector in self._detectors:
            for kind in detector.EVENTS:
                self._listeners[kind].append(detector)

    def detector(self, kind: type[D]) -> D:
        return next(detector for detector in self._detectors if isinstance(detector, kind))

    def see_event(self, process: Process, event: Event) -> None:
        for detector in self._listeners.get(event["type"], ()):
            self._ask(detector, detector.see_event, process, event)

    def advance(self) -> None:
        """Show the detectors each iteration that every rank has now reported."""
        for step in self.alignment.ready():
            for detector in self._detectors:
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
            if detector is self._topology:
                others = (one for one in self._detectors if isinstance(one, TopologyDetector))
                self._failures |= dict.fromkeys(others, self._failures[detector])
            return []

    def findings(self, now: float) -> list[Finding]:
        found = (f for one in self._detectors for f in self._ask(one, one.findings, now))
        heard = (silence.audible(self.attempt.run, self.damage.weighed(one)) for one in found)
        placed = [self._placed(finding) for finding in heard if finding is not None]
        told = story.tell(placed, self.attempt.over)
        latest = self.attempt.run.last_to_train
        if latest.number <= self.attempt.number or not latest.has_trained:
            return told
        # What stopped this attempt has passed. What it did to the weights may live on.
        return [replace(one, resolved=True) if one.kind in story.STOPS else one for one in told]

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

    def coverage(self) -> Coverage:
        gaps = [gap for one in self._detectors for gap in self._ask(one, one.not_checked)]
        gaps += dict.fromkeys(self._failures.values())
        if late := self.alignment.late:
            gaps.append(f"{phrases.count(late, 'step')} that came long after the other ranks'.")
        if silenced := self.attempt.run.settings.get("silence"):
            gaps.append(f"what is silenced: {', '.join(silenced)}.")
        parameters, compared = self.layout.counts()
        return Coverage(
            ranks_expected=self.attempt.world_size if self.attempt.ranks else 0,
            ranks_recorded=len(self.attempt.ranks),
            steps_compared=self._topology.steps_compared,
            parameters=parameters,
            parameters_compared=compared,
            not_checked=self._worded([*gaps, *self.layout.not_checked()]),
        )
