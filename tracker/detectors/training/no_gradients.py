"""A job that runs backward passes is meant to hand its optimizers some gradient."""

from collections.abc import Iterator

from tracker import phrases
from tracker.detectors.base import Detector
from tracker.detectors.silence import is_silenced
from tracker.detectors.state import AlignedStep, Attempt
from tracker.detectors.training.frozen import PATIENCE_STEPS, UNHELD_STEPS
from tracker.findings import Finding, Kind, Severity
from tracker.logs.records import Step
from tracker.runners.probe.marks import ZERO


class NoGradients(Detector):
    """Only a job in which nothing at all learns: dropping some layers' gradients is often meant."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._learns = False
        self._first_digests: dict[int, str] = {}
        self._latest: dict[int, Step] = {}
        self._steps = 0
        self._zeros = False

    def see_step(self, step: AlignedStep) -> None:
        if self._learns:
            return
        measured = [own for own in step.ranks.values() if own.gradients is not None]
        for own in step.ranks.values():
            if digest := own.event.get("digest"):
                self._learns |= self._first_digests.setdefault(own.rank, digest) != digest
        for own in measured:
            assert own.gradients is not None
            largest = int(own.gradients.max(initial=0))
            self._learns |= largest > ZERO
            self._zeros |= largest == ZERO
            self._latest[own.rank] = own
        self._steps += any(own.loss is not None for own in measured)

    def findings(self, now: float) -> Iterator[Finding]:
        # A loss can rightly be flat for a while, as when all of a batch's rewards are equal.
        patient = self._zeros and self._steps < PATIENCE_STEPS and not self.attempt.over
        if self._learns or self._steps < UNHELD_STEPS or patient:
            return
        held = (p for own in self._latest.values() for p in own.table.parameters)
        names = [
            name
            for name in dict.fromkeys(p.name for p in held if p.optimizer is not None)
            if not is_silenced(self.attempt.run, Kind.FROZEN_PARAMETERS, name)
        ]
        if names:
            yield Finding(
                kind=Kind.FROZEN_PARAMETERS,
                severity=Severity.WARNING,
                summary=f"Nothing is being trained: backward passes run, and no gradient of "
                f"{phrases.listed(names)} has reached an update since step 1.",
                advice="Call zero_grad before the backward pass or after the step, never between "
                "them. If it is so already, look for a detach that cuts the loss off the model.",
                step=1,
                ranks=tuple(sorted(self._latest)),
                parameters=tuple(names),
                evidence={"reason": "no_gradients"},
                key="no_gradients",
            )
