"""A job that runs backward passes is meant to hand its optimizers some gradient."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.silence import is_silenced
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Step, number
from tracker.detectors.base import Detector
from tracker.detectors.training import frozen, naming
from tracker.runners.probe.gradient_marks import REAL, ZERO

FEWEST_STEPS = 3  # in a job that has never learned
# Batches without labels, and groups with equal rewards, come now and then in any job.
LONG_STEPS = 20
LIVE_STEPS = 100  # the first reward may take a while to come
CONVERGED = 0.02  # of the first losses
SOLVED = 0.2  # of the very first, early in a job
MAX_STREAKS = 5

_EMPTY = (
    "Look at what the loss is made of: labels that are all masked or cut off, rewards that are "
    "all equal, a softmax over one logit, a weight of zero, or a round or clamp that passes no "
    "gradient. If it is meant, use --silence empty_loss."
)
_CLEARED = "Call zero_grad before the backward pass or after the step, never between them."


@dataclass
class _Streak:
    """Steps in a row at which no rank had a gradient but zeros."""

    first: int
    last: int
    after_learning: bool
    is_sudden: bool
    measured: int = 0
    latest: dict[int, Step] = field(default_factory=dict)
    losses: set[float | str] = field(default_factory=set)  # up to two
    has_zeros: bool = False  # and not only None
    # What the backward pass gave, where it was seen before the script could clear it.
    gave_zeros: bool = False
    gave_values: bool = False
    touched: bool = False  # after the backward pass: by zero_grad, but by clipping too
    calm: int = 0  # the latest steps in a row at which no weight grew, as under decay alone

    @property
    def length(self) -> int:
        return self.last - self.first + 1

    def add(self, step: int, ranks: list[Step]) -> None:
        self.last, self.measured = step, self.measured + 1
        self.calm = 0 if any(map(self._has_grown, ranks)) else self.calm + 1
        for own in ranks:
            assert own.gradients is not None
            self.latest[own.rank] = own
            self.has_zeros |= bool((own.gradients == ZERO).any())
            self.gave_zeros |= own.event.get("own_gradient") == ZERO
            self.gave_values |= own.event.get("own_gradient", 0) >= REAL
            self.touched |= "cleared" in own.event
            if own.event.get("clipped"):
                is_zero = number(own.event.get("grad_norm")) == 0
                self.gave_zeros |= is_zero
                self.gave_values |= not is_zero
            if "loss" in own.event and len(self.losses) < 2:
                self.losses.add(own.event["loss"])

    def _has_grown(self, step: Step) -> bool:
        before = self.latest.get(step.rank)
        if before is None or before.table is not step.table:
            return False
        old, new = before.norms, step.norms
        return old is not None and new is not None and bool((new > old).any())

    @property
    def is_empty_loss(self) -> bool:
        if not self.has_zeros or self.gave_values:
            return False
        is_void = self.losses <= {0, "NaN"}
        return is_void or self.gave_zeros or self.after_learning or not self.touched

    @property
    def is_certain(self) -> bool:
        """Weights and a loss that both move may be trained by gradients that are kept elsewhere."""
        is_flat = self.has_zeros and len(self.losses) == 1
        return self.measured >= FEWEST_STEPS and (is_flat or self.calm >= FEWEST_STEPS)


class ZeroGradients(Detector):
    """Only steps at which nothing at all learns: dropping some layers' gradients is often meant."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._streak: _Streak | None = None
        self._ended: list[_Streak] = []
        self._last_empty = -LONG_STEPS
        self._first_losses: list[float] = []
        self._losses: deque[float] = deque(maxlen=LONG_STEPS // 2)
        self._has_learned = False

    def see_step(self, step: AlignedStep) -> None:
        ranks = [own for own in step.ranks.values() if not own.overflow]
        losses = [loss for own in ranks if (loss := own.loss) is not None]
        if any(map(_learns, ranks)):
            self._learn(losses)
            return
        measured = [own for own in ranks if own.gradients is not None]
        if not (measured and losses):
            return
        if self._streak is None:
            sudden = self._is_sudden(step.number)
            self._streak = _Streak(step.number, step.number, self._has_learned, sudden)
        self._streak.add(step.number, measured)
        self._last_empty = step.number

    def _learn(self, losses: list[float]) -> None:
        streak, self._streak, self._has_learned = self._streak, None, True
        if streak is not None and streak.length >= LONG_STEPS and len(self._ended) < MAX_STREAKS:
            self._ended.append(streak)
        if losses:
            self._losses.append(abs(losses[0]))
            if len(self._first_losses) < LONG_STEPS // 2:
                self._first_losses.append(abs(losses[0]))

    def _is_sudden(self, step: int) -> bool:
        """A hinge loss, or that of a task that is solved, gets to zero little by little."""
        has_fallen = sum(self._losses) < CONVERGED * sum(self._first_losses)
        if self._losses:  # after few steps, the first losses and the last ones overlap
            has_fallen |= step <= LIVE_STEPS and min(self._losses) < SOLVED * self._first_losses[0]
        return step - self._last_empty > LONG_STEPS and not has_fallen

    def findings(self, now: float) -> Iterator[Finding]:
        for ended in self._ended:
            if ended.is_empty_loss and ended.is_certain:
                found = _empty_loss(ended)
                is_fault = ended.after_learning and ended.length >= LIVE_STEPS // 2
                severity = found.severity if is_fault else Severity.INFO
                yield replace(found, severity=severity, resolved=True)
        if (streak := self._streak) is None or not streak.is_certain:
            return
        fewest = LONG_STEPS if streak.after_learning else FEWEST_STEPS
        if streak.has_zeros and not streak.gave_values and not self.attempt.over:
            fewest = LIVE_STEPS
        if streak.length < fewest:
            return
        if streak.is_empty_loss:
            yield _empty_loss(streak)
        elif not streak.after_learning:
            yield from self._no_gradients(streak)

    def _no_gradients(self, streak: _Streak) -> Iterator[Finding]:
        run, tables = self.attempt.run, [own.table for own in streak.latest.values()]
        held = [
            parameter
            for table in dict.fromkeys(tables)
            for parameter in table.parameters
            if parameter.optimizer is not None
            and not is_silenced(run, Kind.FROZEN_PARAMETERS, parameter.name)
        ]
        if not held:
            return
        trainable = [parameter for parameter in held if parameter.trainable]
        whose, since = naming.listed(trainable or held, tables), phrases.step(streak.first)
        seen = f"backward passes run, and no gradient of {whose} has reached an update"
        summary = f"Nothing is being trained: {seen} since step {since}."
        advice = f"{_CLEARED} If it is so already, look for a detach that cuts the loss off."
        if not trainable:
            summary = f"Nothing is being trained. {frozen.HOLDS_FROZEN.format(held=whose)}"
            advice = frozen.UNFREEZE
        elif streak.gave_values or (streak.touched and not streak.has_zeros):
            summary, advice = f"{summary} They are computed, and cleared before it.", _CLEARED
        elif streak.has_zeros:
            summary = (
                f"Nothing is being trained: the gradients of {whose} have been all zero at every "
                f"update since step {since}, though the loss is not zero."
            )
            advice = (
                "Either zero_grad stands between the backward pass and the step, or the loss goes "
                "through something whose gradient is zero, such as round, sign or a clamp."
            )
        yield Finding(
            kind=Kind.FROZEN_PARAMETERS,
            severity=Severity.WARNING if trainable else Severity.ERROR,
            summary=summary,
            advice=advice,
            step=streak.first,
            ranks=tuple(sorted(streak.latest)),
            parameters=naming.names(trainable or held),
            evidence={"reason": "no_gradients"},
            key="no_gradients",
        )


def _learns(step: Step) -> bool:
    # Clipping takes its norm before a misplaced zero_grad can clear the gradients.
    has_norm = number(step.event.get("grad_norm")) not in (0, None)
    if step.gradients is None or (has_norm and not step.event.get("clipped")):
        return has_norm
    return bool(step.gradients.max(initial=0) > ZERO)


def _empty_loss(streak: _Streak) -> Finding:
    steps = f"at every step from {phrases.step(streak.first)} to {phrases.step(streak.last)}"
    summary = f"Gradients reach the update and are all zero {steps}, so nothing is learned."
    loss = float(next(iter(streak.losses))) + 0.0 if len(streak.losses) == 1 else None
    if loss is not None:
        summary = (
            f"The loss is {'NaN' if math.isnan(loss) else f'{loss:g}'} {steps}. Gradients reach "
            "the update and are all zero, so nothing is learned."
        )
    is_fault = streak.is_sudden or not streak.after_learning
    if not is_fault:
        summary += " It came to this little by little, as when the task is solved."
    return Finding(
        kind=Kind.EMPTY_LOSS,
        severity=Severity.WARNING if is_fault else Severity.INFO,
        summary=summary,
        advice=_EMPTY,
        step=streak.first,
        ranks=tuple(sorted(streak.latest)),
        evidence={"loss": None if loss is None else f"{loss:g}", "steps": streak.length},
        key=str(streak.first),
    )
