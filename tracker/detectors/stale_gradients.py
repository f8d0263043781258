"""A gradient that one step has used must be cleared before the next adds to it."""

from collections.abc import Iterator

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.silence import is_silenced
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Parameter, describe_parameters, parameter_names
from tracker.detectors.base import Detector, FindingKind

STALE_GRADIENTS = FindingKind(
    "stale_gradients",
    meaning="A step added to gradients that an earlier step had already applied.",
    remedy="Call `zero_grad` on every optimizer, after a skipped step too.",
    causes=("frozen_parameters",),
)
MIN_STEPS_FOR_ERROR = 3


class StaleGradients(Detector):
    KINDS = (STALE_GRADIENTS,)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._first: int | None = None
        self._steps = 0
        self._ranks: set[int] = set()
        self._parameters: dict[tuple[str, str], Parameter] = {}

    def see_step(self, step: AlignedStep) -> None:
        ranks: set[int] = set()
        run, stale, previous = self.attempt.run, [], None
        for rank, own in step.ranks.items():
            if not own.event.carried:
                continue
            if previous != (own.table, own.event.carried):  # replicas report the same
                previous = own.table, own.event.carried
                carried = own.table.at(own.event.carried)
                stale = [p for p in carried if not is_silenced(run, STALE_GRADIENTS.name, p.name)]
                self._parameters.update(((p.model, p.name), p) for p in stale)
            if stale:
                ranks.add(rank)
        if ranks:
            self._first = self._first or step.number
            self._steps += 1
            self._ranks |= ranks

    def findings(self, now: float) -> Iterator[Finding]:
        if self._first is None:
            return
        tables = (process.table for process in self.attempt.ranks.values())
        names = describe_parameters(self._parameters.values(), tables)
        yield Finding(
            kind=STALE_GRADIENTS.name,
            severity=Severity.ERROR if self._steps >= MIN_STEPS_FOR_ERROR else Severity.WARNING,
            summary=f"Gradients were not cleared before step {phrases.step(self._first)} on "
            f"{phrases.ranks(self._ranks)}, so old ones were applied again: {names}.",
            advice="Call zero_grad on every optimizer between its step and the next backward pass, "
            "after a skipped step too.",
            step=self._first,
            ranks=tuple(sorted(self._ranks)),
            parameters=parameter_names(self._parameters.values()),
            evidence={
                "steps": self._steps,
                "details": [f"It has happened at {phrases.count(self._steps, 'step')}."],
            },
        )
