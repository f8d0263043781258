"""Traces NaN and infinity back to the rank, step and parameter where they began."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Parameter, Step, Table, number
from tracker.detectors.base import Detector
from tracker.detectors.training import naming
from tracker.runners.probe.gradient_marks import NON_FINITE, ZERO

# A scaler that has fallen this far below a scale that worked, and still overflows, is no cure.
COLLAPSE = 256
BLOW_UP = 1000  # times the first loss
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
    "start": "Before the first update, {names} held NaN or infinity on {ranks}.",
}


@dataclass(frozen=True)
class Origin:
    step: int
    source: str
    ranks: tuple[int, ...]
    parameters: tuple[Parameter, ...]
    batch: int | None = None
    # What else the logs show of how it came about, and the advice that follows from that.
    sign: str = ""
    advice: str = ""

    def finding(self, outcome: str, tables: list[Table]) -> Finding:
        batch = f", in batch {self.batch} of the epoch" if self.batch else ""
        began = _SOURCES[self.source].format(
            ranks=phrases.ranks(self.ranks),
            step=phrases.step(self.step),
            batch=batch,
            names=naming.listed(self.parameters, tables),
        )
        details = [self.sign] if self.sign else []
        return Finding(
            kind=Kind.NON_FINITE,
            severity=Severity.ERROR,
            summary=f"{began} {outcome}",
            advice=self.advice or _ADVICE[self.source],
            step=self.step,
            ranks=self.ranks,
            parameters=naming.names(self.parameters),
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
        self._losses: dict[int, tuple[float, float]] = {}  # by rank, the first and last finite ones
        self._working_scale = self._highest_scale = 0.0

    def see_step(self, step: AlignedStep) -> None:
        if self._fatal:
            return
        broken = {rank: own for rank, own in step.ranks.items() if "non_finite" in own.event}
        if step.number == 0:
            self._unset = _unset(broken)
            return
        if not broken:
            self._follow_unmeasured(step)
        troubled = [own for own in step.ranks.values() if _is_troubled(own)]
        scales = [number(own.event.get("scale")) or 0.0 for own in step.ranks.values()]
        self._highest_scale = max(self._highest_scale, *scales)
        if not troubled and not broken:
            self._recover(max(scales))
            for rank, own in step.ranks.items():
                if loss := own.loss:
                    self._losses[rank] = self._losses.get(rank, (loss,))[0], loss
            return
        origin = self._origin = self._origin or self._unset or self._trace(step, broken)
        self._bad_losses = self._bad_losses + 1 if any(map(_has_bad_loss, troubled)) else 0
        if broken:
            self._spread(origin, step, broken)
        elif (self._found is None or self._found.resolved) and (
            outcome := self._collapse(origin, step.number, max(scales))
        ):
            self._found = origin.finding(outcome, _tables(step))

    def _follow_unmeasured(self, step: AlignedStep) -> None:
        """Under a time budget, the weights show a NaN only some steps after it has come."""
        ranks = step.ranks.values()
        if any("digest" in own.event for own in ranks):
            self._unmeasured = None
        elif self._unmeasured is None and any(map(_applied_bad_gradients, ranks)):
            self._unmeasured = self._trace(step, {})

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
            origin = origin if origin.source == "start" else self._trace(step, broken)
        now = phrases.step(step.number)
        since = f"By step {now}" if self._unmeasured else f"From step {now} on"
        outcome = (
            f"{since}, {naming.listed(weights.parameters, _tables(step))} held NaN or "
            f"infinity on {phrases.ranks(weights.ranks)}."
        )
        origin = replace(origin, parameters=origin.parameters or weights.parameters)
        self._found, self._fatal = origin.finding(outcome, _tables(step)), True

    def _trace(self, step: AlignedStep, broken: dict[int, Step]) -> Origin:
        origin = _trace(step, broken)
        if not origin.ranks:
            return origin
        own = step.ranks[origin.ranks[0]]
        first, last = self._losses.get(own.rank, (1.0, 1.0))
        if abs(last) > BLOW_UP * max(abs(first), 1):
            sign = f"Before that, the loss had grown from {first:.3g} to {last:.3g}."
            advice = "The training has diverged: lower the learning rate, or clip the gradients."
            return replace(origin, sign=sign, advice=advice)
        if origin.source == "loss" and own.event.get("restored") and step.number > 1:
            sign = f"Rank {own.rank} had just loaded a state dict."
            return replace(origin, sign=sign, advice=f"Check what was loaded. {_ADVICE['loss']}")
        all_zero = own.gradients is not None and own.gradients.max(initial=0) == ZERO
        if origin.source == "loss" and all_zero:
            advice = "That is how a mean over no labels looks: check whether all are masked."
            return replace(origin, sign="The gradients were all zero.", advice=advice)
        # Clipping by a norm that is not finite spreads it to every gradient.
        if origin.source == "gradient" and origin.parameters and not own.event.get("clipped"):
            name = naming.listed(origin.parameters[:1], [own.table])
            return replace(origin, sign=f"Of those gradients, the nearest to the loss is {name}.")
        return origin

    def _collapse(self, origin: Origin, step: int, scale: float) -> str | None:
        fell_from = self._working_scale if scale >= 1 else self._highest_scale
        if scale and fell_from / scale >= COLLAPSE:
            fall = f"from {fell_from:g} to {scale:g}"
            return f"By step {phrases.step(step)} the loss scale had collapsed {fall}."
        if self._bad_losses >= HOPELESS_LOSSES:
            return f"The loss has not been finite for {self._bad_losses} steps in a row."
        return None

    def findings(self, now: float) -> Iterator[Finding]:
        if self._found is not None:
            yield self._found


def _tables(step: AlignedStep) -> list[Table]:
    return [own.table for own in step.ranks.values()]


def _unset(broken: dict[int, Step]) -> Origin | None:
    """They count only if the first step fails, and a mask of infinities not even then."""
    found = {
        rank: [
            parameter
            for position in own.event["non_finite"]
            for parameter in naming.at(own, [position])
            if parameter.trainable or own.norms is None or np.isnan(own.norms[position])
        ]
        for rank, own in broken.items()
    }
    ranks = tuple(rank for rank, own in found.items() if own)
    parameters = tuple(parameter for own in found.values() for parameter in own)
    return Origin(0, "start", ranks, parameters) if ranks else None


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
    parameters = tuple(parameter for rank in first[:8] for parameter in gradients[rank])
    source, batch = "loss" if losing else "gradient", ranks[first[0]].event.get("batch_number")
    return Origin(step.number, source, tuple(first), parameters, batch)


def _has_bad_norm(step: Step) -> bool:
    return not math.isfinite(number(step.event.get("grad_norm")) or 0.0)


def _bad_gradients(step: Step) -> list[Parameter]:
    """In the order of the backward pass."""
    if step.gradients is None:
        return []
    positions = np.flatnonzero(step.gradients == NON_FINITE)[::-1]
    return naming.at(step, positions.tolist())


def _in_weights(step: int, source: str, broken: dict[int, Step]) -> Origin:
    found = (one for own in broken.values() for one in naming.at(own, own.event["non_finite"]))
    return Origin(step, source, tuple(broken), tuple(found))
