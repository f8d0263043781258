"""Traces NaN and infinity back to the rank, step and parameter where they began."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.logged_metrics import LoggedMetrics, Series
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Parameter, Step, Table, describe_parameters, parameter_names
from tracker.detectors.base import Detector, FindingKind
from tracker.runners.probe.checksums import gradient_marks as marks

NON_FINITE = FindingKind(
    "non_finite",
    meaning="The weights hold NaN or infinity, or the loss or the loss scale does not recover.",
    remedy="Start at the rank, step and batch where it began, not where it spread.",
    causes=("overflow_disagreement", "collective_mismatch", "empty_loss"),
)
# A scaler that has fallen this far below a scale that worked, and still overflows, is no cure.
COLLAPSE = 256
BLOW_UP = 1000  # times the first loss
MAX_BAD_LOSSES = 5  # in a row; no scale fixes a loss that is not finite before it is scaled

_ADVICE = {
    "loss": "Look at that rank's batch, and for a log, division or exp in the forward pass.",
    "gradient": "Look for a sqrt, norm, log or division at zero; torch.autograd.detect_anomaly "
    "names the operation.",
    "update": "Look at the learning rate, and at an epsilon too small for the weights' dtype.",
    "start": "Initialise or load these parameters; torch.empty and to_empty leave them unset.",
}
_SOURCES = {
    "loss": "The loss was NaN or infinite on {ranks} at step {step}{batch}.",
    "gradient": "The gradients on {ranks} were NaN or infinite at step {step}{batch}, though "
    "the loss was finite.",
    "update": "The update at step {step} made the weights on {ranks} NaN or infinite.",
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
    clue: str | None = None
    detail: str = ""
    advice: str = ""

    def finding(self, outcome: str, tables: list[Table]) -> Finding:
        batch = f", in batch {self.batch} of the epoch" if self.batch else ""
        began = _SOURCES[self.source].format(
            ranks=phrases.ranks(self.ranks),
            step=phrases.step(self.step),
            batch=batch,
            names=describe_parameters(self.parameters, tables),
        )
        evidence = {"source": self.source, "clue": self.clue, "batch_number": self.batch}
        return Finding(
            kind=NON_FINITE.name,
            severity=Severity.ERROR,
            summary=f"{began} {outcome}",
            advice=self.advice or _ADVICE[self.source],
            step=self.step,
            ranks=self.ranks,
            parameters=parameter_names(self.parameters),
            evidence=evidence | {"details": [self.detail] if self.detail else []},
        )


class NonFinite(Detector):
    KINDS = (NON_FINITE,)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._is_final = False
        self._uninitialised: Origin | None = None
        self._origin: Origin | None = None  # of the steps in a row that have not been finite
        self._unmeasured: Origin | None = None  # the first bad update since weights were measured
        self._bad_losses = 0
        self._losses: dict[int, tuple[float, float]] = {}  # by rank, the first and last finite ones
        self._working_scale = self._highest_scale = 0.0

    def see_step(self, step: AlignedStep) -> None:
        if self._is_final:
            return
        broken = {rank: own for rank, own in step.ranks.items() if own.event.non_finite}
        if step.number == 0:
            self._uninitialised = _uninitialised(broken)
            return
        if not broken:
            self._follow_unmeasured(step)
        has_bad_loss = any(own.has_non_finite_loss for own in step.ranks.values())
        overflowed = any(own.overflow for own in step.ranks.values())
        scales = [own.event.scale or 0.0 for own in step.ranks.values()]
        self._highest_scale = max(self._highest_scale, *scales)
        if not (has_bad_loss or overflowed or broken):
            self._recover(max(scales))
            for rank, own in step.ranks.items():
                if loss := own.loss:
                    self._losses[rank] = self._losses.get(rank, (loss,))[0], loss
            return
        origin = self._origin = self._origin or self._uninitialised or self._explain(step, broken)
        self._bad_losses = self._bad_losses + 1 if has_bad_loss else 0
        outcome = self._collapse(step.number, max(scales))
        if broken:
            self._spread(origin, step, broken)
        elif outcome and all(one.resolved for one in self.found):
            self.found = [origin.finding(outcome, _tables(step))]

    def _follow_unmeasured(self, step: AlignedStep) -> None:
        """Under a time budget, the weights show a NaN only some steps after it has come."""
        ranks = step.ranks.values()
        if any(own.event.digest is not None for own in ranks):
            self._unmeasured = None
        elif self._unmeasured is None and any(map(_applied_bad_gradients, ranks)):
            self._unmeasured = self._explain(step, {})

    def _recover(self, scale: float) -> None:
        self._origin = self._uninitialised = None
        self._bad_losses, self._working_scale = 0, scale
        if self.found and not self.found[0].resolved and not 0 < scale < 1:
            self.found = [replace(self.found[0], resolved=True)]

    def _spread(self, origin: Origin, step: AlignedStep, broken: dict[int, Step]) -> None:
        weights = _bad_weights(broken)
        # An overflow that the scaler handled earlier in this stretch did no harm.
        if origin.source != "start":
            origin = self._unmeasured or self._explain(step, broken)
        now = phrases.step(step.number)
        since = f"By step {now}" if self._unmeasured else f"From step {now} on"
        outcome = (
            f"{since}, {describe_parameters(weights, _tables(step))} held NaN or "
            f"infinity on {phrases.ranks(broken)}."
        )
        origin = replace(origin, parameters=origin.parameters or weights)
        self.found, self._is_final = [origin.finding(outcome, _tables(step))], True

    def _explain(self, step: AlignedStep, broken: dict[int, Step]) -> Origin:
        """Where it began, with any clue to why."""
        origin = _trace(step, broken)
        if not origin.ranks:
            return origin
        own = step.ranks[origin.ranks[0]]
        first, last = self._losses.get(own.rank, (1.0, 1.0))
        if abs(last) > BLOW_UP * max(abs(first), 1):
            detail = f"Before that, the loss had grown from {first:.3g} to {last:.3g}."
            advice = "Training has diverged: lower the learning rate, or clip the gradients."
            return replace(origin, clue="loss_grew", detail=detail, advice=advice)
        if origin.source == "loss" and own.event.restored and step.number > 1:
            advice = f"Check what was loaded. {_ADVICE['loss']}"
            detail = f"Rank {own.rank} had just loaded a state dict."
            return replace(origin, clue="loaded", detail=detail, advice=advice)
        all_zero = own.gradients is not None and own.gradients.max(initial=0) == marks.ZERO
        if origin.source == "loss" and all_zero:
            advice = "A mean over no labels looks like this. Check whether they are all masked."
            detail = "The gradients were all zero."
            return replace(origin, clue="zero_gradients", detail=detail, advice=advice)
        # Clipping by a norm that is not finite spreads it to every gradient.
        if origin.source == "gradient" and origin.parameters and not own.event.clipped:
            name = describe_parameters(origin.parameters[:1], [own.table])
            return replace(origin, detail=f"The first bad gradient in the backward pass is {name}.")
        return origin

    def _collapse(self, step: int, scale: float) -> str | None:
        fell_from = self._working_scale if scale >= 1 else self._highest_scale
        if scale and fell_from / scale >= COLLAPSE:
            fall = f"from {fell_from:g} to {scale:g}"
            return f"By step {phrases.step(step)} the loss scale had collapsed {fall}."
        if self._bad_losses >= MAX_BAD_LOSSES:
            return f"The loss has been NaN or infinite for {self._bad_losses} steps in a row."
        return None


def _tables(step: AlignedStep) -> list[Table]:
    return [own.table for own in step.ranks.values()]


def _uninitialised(broken: dict[int, Step]) -> Origin | None:
    """They count only if the first step fails, and a mask of infinities not even then."""
    found = [
        (rank, parameter)
        for rank, own in broken.items()
        for position in own.event.non_finite
        for parameter in own.table.at([position])
        if parameter.trainable or own.norms is None or np.isnan(own.norms[position])
    ]
    parameters = tuple(parameter for _, parameter in found)
    return Origin(0, "start", tuple(dict(found)), parameters) if found else None


def _applied_bad_gradients(step: Step) -> bool:
    is_own_bad = step.event.own_gradient == marks.NON_FINITE
    return not step.overflow and (step.has_non_finite_loss or _has_bad_norm(step) or is_own_bad)


def _trace(step: AlignedStep, broken: dict[int, Step]) -> Origin:
    """The earliest sign in a step is the loss, then a rank's own gradient, then a reduced one."""
    ranks = step.ranks
    gradients = {rank: _bad_gradients(own) for rank, own in ranks.items()}
    reduced = [r for r, own in ranks.items() if gradients[r] or _has_bad_norm(own) or own.overflow]
    unreduced = [r for r, own in ranks.items() if own.event.own_gradient == marks.NON_FINITE]
    bad_losses = [rank for rank, own in ranks.items() if own.has_non_finite_loss]
    first = bad_losses or unreduced or reduced
    if not first:
        return Origin(step.number, "update", tuple(broken), _bad_weights(broken))
    parameters = tuple(parameter for rank in first[:8] for parameter in gradients[rank])
    source, batch = "loss" if bad_losses else "gradient", ranks[first[0]].event.batch_number
    return Origin(step.number, source, tuple(first), parameters, batch)


def _has_bad_norm(step: Step) -> bool:
    return not math.isfinite(step.event.grad_norm or 0.0)


def _bad_gradients(step: Step) -> list[Parameter]:
    """In the order of the backward pass."""
    if step.gradients is None:
        return []
    positions = np.flatnonzero(step.gradients == marks.NON_FINITE)[::-1]
    return step.table.at(positions.tolist())


def _bad_weights(broken: dict[int, Step]) -> tuple[Parameter, ...]:
    return tuple(one for own in broken.values() for one in own.table.at(own.event.non_finite))


def logged_findings(logged: LoggedMetrics) -> Iterator[Finding]:
    """The check of a run that only logs values, or was imported: a finding for each attempt."""
    current, attempts = logged.current_series(), logged.attempts
    for attempt in sorted(attempts):
        own = [series for series in current if series.process.attempt == attempt]
        if finding := _worst_logged(own, logged.loss_key):
            yield replace(finding, attempt=attempt, superseded=attempt < max(attempts))


def _worst_logged(series: list[Series], loss_key: str | None) -> Finding | None:
    def severity(one: Series) -> Severity:
        if one.key == loss_key:
            return Severity.ERROR if one.bad_since else Severity.WARNING
        return Severity.WARNING if one.bad_since and one.is_loss else Severity.INFO

    bad = [(one, *onset) for one in series if (onset := one.bad_since or one.first_bad)]
    if not bad:
        return None
    worst, step, value = min(bad, key=lambda one: (severity(one[0]).order, one[1], one[0].key))
    writers = (one.process for one, at, _ in bad if (at, one.key) == (step, worst.key))
    ranks = tuple(sorted(process.rank for process in writers if process.rank is not None))
    where = f" on {phrases.ranks(ranks)}" if worst.process.world_size > 1 else ""
    outcome = "has not been finite since" if worst.bad_since else "was finite again later"
    keys = sorted({one.key for one, *_ in bad})
    others = [key for key in keys if key != worst.key]
    details = [f"Also not finite: {phrases.listed(others)}."] if others else []
    spelled = "NaN" if math.isnan(value) else "infinite"
    return Finding(
        kind=NON_FINITE.name,
        severity=severity(worst),
        summary=f"The logged {worst.key} was {spelled}{where} at step {step}, and {outcome}.",
        advice="Look at the learning rate and the data of that step, and for a log, division "
        "or exp where the value is computed.",
        step=step,
        ranks=ranks,
        evidence={"source": "logged", "keys": keys, "details": details},
        key="logged",
        resolved=worst.bad_since is None,
        job_step=step,
    )
