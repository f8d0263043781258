"""Traces NaN and infinity back to the rank, step and parameter where they began."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracker import phrases
from tracker.detectors.base import Detector
from tracker.detectors.state import AlignedStep, Attempt
from tracker.findings import Finding, Kind, Severity
from tracker.logs.records import Step, number
from tracker.runners.probe.marks import NON_FINITE

# A scaler that has fallen this far below a scale that worked, and still overflows, is no cure.
COLLAPSE = 256
HOPELESS_LOSSES = 5  # in a row; no scale mends a loss that is not finite before it is scaled

_ADVICE = {
    "loss": "Look at that rank's batch, and for a log, division or exp in the forward pass.",
    "gradient": "Look for a sqrt, norm, log or division at zero; torch.autograd.detect_anomaly "
    "names the operation.",
    "update": "Look at the learning rate, and at an epsilon too small for the weights' dtype.",
    "start": "Initialise or load these parameters; torch.empty and to_empty leave them unset.",
}
_SOURCES = {
    "loss": "The loss was not finite on {ranks} at step {step}{batch}.",
    "gradient": "The loss was finite at step {step}, and the gradients on {ranks} were not{batch}.",
    "update": "The update of step {step} made finite weights non-finite on {ranks}.",
    "start": "Weights on {ranks} were not finite before the first update.",
}


@dataclass(frozen=True)
class Origin:
    step: int
    source: str
    ranks: tuple[int, ...]
    parameters: tuple[str, ...]
    batch: int | None = None

    def finding(self, outcome: str) -> Finding:
        batch = f", in batch {self.batch} of the epoch" if self.batch else ""
        began = _SOURCES[self.source].format(
            ranks=phrases.ranks(self.ranks), step=self.step, batch=batch
        )
        details = []
        if self.source == "gradient" and self.parameters:
            details.append(f"The backward pass met it first at {self.parameters[0]}.")
        return Finding(
            kind=Kind.NON_FINITE,
            severity=Severity.ERROR,
            summary=f"{began} {outcome}",
            advice=_ADVICE[self.source],
            step=self.step,
            ranks=self.ranks,
            parameters=self.parameters,
            evidence={"source": self.source, "batch_number": self.batch, "details": details},
        )


class NonFinite(Detector):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._found: Finding | None = None
        self._fatal = False
        self._unset: Origin | None = None
        self._origin: Origin | None = None  # of the steps in a row that have not been finite
        self._unmeasured: Origin | None = None  # the first bad update since weights were measured
        self._bad_losses = 0
        self._working_scale = self._highest_scale = 0.0

    def see_step(self, step: AlignedStep) -> None:
        if self._fatal:
            return
        broken = {rank: own for rank, own in step.ranks.items() if "non_finite" in own.event}
        if step.number == 0:
            # A mask may be held as a parameter, so these count only if the first step fails.
            self._unset = _in_weights(0, "start", broken) if broken else None
            return
        if not broken:
            self._follow_unmeasured(step)
        troubled = [own for own in step.ranks.values() if _is_troubled(own)]
        scales = [number(own.event.get("scale")) or 0.0 for own in step.ranks.values()]
        self._highest_scale = max(self._highest_scale, *scales)
        if not troubled and not broken:
            self._recover(max(scales))
            return
        origin = self._origin = self._origin or self._unset or _trace(step, broken)
        self._bad_losses = self._bad_losses + 1 if any(map(_has_bad_loss, troubled)) else 0
        if broken:
            self._spread(origin, step, broken)
        elif (self._found is None or self._found.resolved) and (
            outcome := self._collapse(origin, step.number, max(scales))
        ):
            self._found = origin.finding(outcome)

    def _follow_unmeasured(self, step: AlignedStep) -> None:
        """Under a time budget, the weights show a NaN only some steps after it has come."""
        ranks = step.ranks.values()
        if any("digest" in own.event for own in ranks):
            self._unmeasured = None
        elif self._unmeasured is None and any(map(_applied_bad_gradients, ranks)):
            self._unmeasured = _trace(step, {})

    def _recover(self, scale: float) -> None:
        self._origin = self._unset = None
        self._bad_losses, self._working_scale = 0, scale
        if self._found is not None and not self._found.resolved and not 0 < scale < 1:
            self._found = replace(self._found, resolved=True)

    def _spread(self, origin: Origin, step: AlignedStep, broken: dict[int, Step]) -> None:
        weights = _in_weights(step.number, origin.source, broken)
        if self._unmeasured is not None and origin.source != "start":
            origin = self._unmeasured
        elif origin.source != "loss" or origin.step < step.number:
            # An overflow that the scaler handled earlier in this stretch did no harm.
            origin = origin if origin.source == "start" else _trace(step, broken)
        since = f"By step {step.number}" if self._unmeasured else f"From step {step.number} on"
        outcome = (
            f"{since}, {phrases.listed(weights.parameters)} held NaN or "
            f"infinity on {phrases.ranks(weights.ranks)}."
        )
        origin = replace(origin, parameters=origin.parameters or weights.parameters)
        self._found, self._fatal = origin.finding(outcome), True

    def _collapse(self, origin: Origin, step: int, scale: float) -> str | None:
        fell_from = self._working_scale if scale >= 1 else self._highest_scale
        if scale and fell_from / scale >= COLLAPSE:
            return f"By step {step} the loss scale had collapsed from {fell_from:g} to {scale:g}."
        if self._bad_losses >= HOPELESS_LOSSES:
            return f"The loss has not been finite for {self._bad_losses} steps in a row."
        return None

    def findings(self, now: float) -> Iterator[Finding]:
        if self._found is not None:
            yield self._found


def _has_bad_loss(step: Step) -> bool:
    return isinstance(step.event.get("loss"), str)


def _applied_bad_gradients(step: Step) -> bool:
    is_own_bad = step.event.get("own_gradient") == NON_FINITE
    return not step.overflow and (_has_bad_loss(step) or _has_bad_norm(step) or is_own_bad)


def _is_troubled(step: Step) -> bool:
    return bool(step.overflow) or _has_bad_loss(step)


def _trace(step: AlignedStep, broken: dict[int, Step]) -> Origin:
    """The earliest sign in a step is the loss, then a rank's own gradient, then a reduced one."""
    ranks = step.ranks
    gradients = {rank: _bad_gradients(own) for rank, own in ranks.items()}
    reduced = [r for r, own in ranks.items() if gradients[r] or _has_bad_norm(own) or own.overflow]
    unreduced = [r for r, own in ranks.items() if own.event.get("own_gradient") == NON_FINITE]
    losing = [rank for rank, own in ranks.items() if _has_bad_loss(own)]
    first = losing or unreduced or reduced
    if not first:
        return _in_weights(step.number, "update", broken)
    names = dict.fromkeys(name for rank in first[:8] for name in gradients[rank])
    source, batch = "loss" if losing else "gradient", ranks[first[0]].event.get("batch_number")
    return Origin(step.number, source, tuple(first), tuple(names), batch)


def _has_bad_norm(step: Step) -> bool:
    return not math.isfinite(number(step.event.get("grad_norm")) or 0.0)


def _bad_gradients(step: Step) -> list[str]:
    """In the order of the backward pass."""
    if step.gradients is None:
        return []
    positions = np.flatnonzero(step.gradients == NON_FINITE)[::-1]
    return [step.table.parameters[position].name for position in positions]


def _in_weights(step: int, source: str, broken: dict[int, Step]) -> Origin:
    names = (name for own in broken.values() for name in own.names(own.event["non_finite"]))
    return Origin(step, source, tuple(broken), tuple(dict.fromkeys(names)))
