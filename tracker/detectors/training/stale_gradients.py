"""A gradient that one step has used must be cleared before the next adds to it."""

from collections.abc import Iterator

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.silence import is_silenced
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Parameter
from tracker.detectors.base import Detector
from tracker.detectors.training import naming

HABIT = 3  # steps


class StaleGradients(Detector):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._first: int | None = None
        self._steps = 0
        self._ranks: set[int] = set()
        self._parameters: dict[tuple[str, str], Parameter] = {}
        self._last_seen: object = None

    def see_step(self, step: AlignedStep) -> None:
        carrying = [own for own in step.ranks.values() if "carried" in own.event]
        ranks: set[int] = set()
        found: list[Parameter] = []
        for own in carrying:
            if (own.table, own.event["carried"]) != self._last_seen or not found:
                self._last_seen = own.table, own.event["carried"]
                found = [
                    parameter
                    for parameter in naming.at(own, own.event["carried"])
                    if not is_silenced(self.attempt.run, Kind.STALE_GRADIENTS, parameter.name)
                ]
                self._parameters.update(((p.model, p.name), p) for p in found)
            if found:
                ranks.add(own.rank)
        if ranks:
            self._first = self._first or step.number
            self._steps += 1
            self._ranks |= ranks

    def findings(self, now: float) -> Iterator[Finding]:
        if self._first is None:
            return
        tables = (process.table for process in self.attempt.ranks.values())
        names = naming.listed(self._parameters.values(), tables)
        yield Finding(
            kind=Kind.STALE_GRADIENTS,
            severity=Severity.ERROR if self._steps >= HABIT else Severity.WARNING,
            summary=f"Step {phrases.step(self._first)} on {phrases.ranks(self._ranks)} added to "
            f"gradients that an earlier step had already used, in {names}.",
            advice="Call zero_grad on every optimizer between its step and the next backward pass, "
            "after a skipped step too.",
            step=self._first,
            ranks=tuple(sorted(self._ranks)),
            parameters=naming.names(self._parameters.values()),
            evidence={
                "steps": self._steps,
                "details": [f"It has happened at {phrases.count(self._steps, 'step')}."],
            },
        )
