"""A gradient that one step has used must be cleared before the next adds to it."""

from collections.abc import Iterator

from tracker import phrases
from tracker.detectors.base import Detector
from tracker.detectors.silence import is_silenced
from tracker.detectors.state import AlignedStep, Attempt
from tracker.findings import Finding, Kind, Severity

HABIT = 3  # steps


class StaleGradients(Detector):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._first: int | None = None
        self._steps = 0
        self._ranks: set[int] = set()
        self._names: dict[str, None] = {}
        self._last_seen: object = None

    def see_step(self, step: AlignedStep) -> None:
        carrying = [own for own in step.ranks.values() if "carried" in own.event]
        ranks: set[int] = set()
        names: list[str] = []
        for own in carrying:
            if (own.table, own.event["carried"]) != self._last_seen or not names:
                self._last_seen = own.table, own.event["carried"]
                found = own.names(own.event["carried"])
                names = [
                    n for n in found if not is_silenced(self.attempt.run, Kind.STALE_GRADIENTS, n)
                ]
                self._names.update(dict.fromkeys(names))
            if names:
                ranks.add(own.rank)
        if ranks:
            self._first = self._first or step.number
            self._steps += 1
            self._ranks |= ranks

    def findings(self, now: float) -> Iterator[Finding]:
        if self._first is None:
            return
        yield Finding(
            kind=Kind.STALE_GRADIENTS,
            severity=Severity.ERROR if self._steps >= HABIT else Severity.WARNING,
            summary=f"Step {self._first} on {phrases.ranks(self._ranks)} added to gradients that "
            f"an earlier step had already used, in {phrases.listed(list(self._names))}.",
            advice="Call zero_grad on every optimizer between its step and the next backward pass, "
            "after a skipped step too.",
            step=self._first,
            ranks=tuple(sorted(self._ranks)),
            parameters=tuple(self._names),
            evidence={
                "steps": self._steps,
                "details": [f"It has happened at {phrases.count(self._steps, 'step')}."],
            },
        )
