"""The detectors of one attempt, fed together."""

from collections import defaultdict
from dataclasses import replace
from typing import TypeVar

from tracker import phrases
from tracker.assessment import Coverage
from tracker.detectors import silence, story
from tracker.detectors.alignment import Alignment
from tracker.detectors.base import Detector
from tracker.detectors.catalogue import DETECTORS, TOPOLOGY_DETECTORS
from tracker.detectors.state import Attempt, Process
from tracker.detectors.topology.inference import Topology
from tracker.detectors.topology.layout import Layout
from tracker.findings import Finding
from tracker.logs.reader import Event

D = TypeVar("D", bound=Detector)

# The types of event that any detector wants to see.
WANTED = frozenset(Topology.EVENTS).union(
    *(detector.EVENTS for detector in TOPOLOGY_DETECTORS),
    *(detector.EVENTS for detector in DETECTORS),
)


class Inspection:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.alignment = Alignment(attempt)
        self._topology = topology = Topology(attempt)
        self.layout = Layout(topology)
        self._detectors: list[Detector] = [
            topology,
            *(kind(attempt, topology) for kind in TOPOLOGY_DETECTORS),
            *(kind(attempt) for kind in DETECTORS),
        ]
        self._listeners: dict[str, list[Detector]] = defaultdict(list)
        for detector in self._detectors:
            for kind in detector.EVENTS:
                self._listeners[kind].append(detector)

    def detector(self, kind: type[D]) -> D:
        return next(detector for detector in self._detectors if isinstance(detector, kind))

    def see_event(self, process: Process, event: Event) -> None:
        for detector in self._listeners.get(event["type"], ()):
            detector.see_event(process, event)

    def advance(self) -> None:
        """Show the detectors each iteration that every rank has now reported."""
        for step in self.alignment.ready():
            for detector in self._detectors:
                detector.see_step(step)

    def findings(self, now: float) -> list[Finding]:
        found = (finding for detector in self._detectors for finding in detector.findings(now))
        heard = (silence.audible(self.attempt.run, finding) for finding in found)
        ahead = self._job_steps_ahead()
        placed = [
            replace(
                finding,
                attempt=self.attempt.number,
                job_step=None if finding.step is None or ahead is None else finding.step + ahead,
                caused_by=None,
            )
            for finding in heard
            if finding is not None
        ]
        return story.tell(placed, self.attempt.over)

    def _job_steps_ahead(self) -> int | None:
        for _, process in sorted(self.attempt.ranks.items()):
            if process.last_step and "job_step" in process.last_step.event:
                return int(process.last_step.event["job_step"]) - process.steps
        return None

    def coverage(self) -> Coverage:
        gaps = [gap for detector in self._detectors for gap in detector.not_checked()]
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
            not_checked=[*gaps, *self.layout.not_checked()],
        )
