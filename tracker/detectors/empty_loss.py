"""A job that runs backward passes is meant to hand its optimizers some gradient."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.silence import is_silenced
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Step, describe_parameters, parameter_names
from tracker.detectors.base import Detector, FindingKind
from tracker.detectors.frozen_parameters import FROZEN_PARAMETERS, HOLDS_FROZEN, UNFREEZE
from tracker.runners.probe.checksums.gradient_marks import REAL, ZERO

EMPTY_LOSS = FindingKind(
    "empty_loss",
    meaning="Every gradient is zero, step after step, so nothing is learned.",
    remedy="Check whether all labels are masked or cut off, or all rewards equal.",
)
MIN_STEPS = 3  # in a job that has never learned
# Batches without labels, and groups with equal rewards, come now and then in any job.
LONG_STEPS = 20
LIVE_STEPS = 100  # the first reward may take a while to come
CONVERGED = 0.02  # of the first losses
SOLVED = 0.2  # of the very first, early in a job
MAX_STREAKS = 5

_EMPTY = (
    "Look at what the loss is made of: labels that are all masked or cut off, rewards that are "
    "all equal, a softmax over one logit, a weight of zero, or a round or clamp that passes no "
    "gradient. If that is intended, pass --silence empty_loss."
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
    losses: set[float] = field(default_factory=set)  # up to two
    has_zeros: bool = False  # and not only None
    # What the backward pass gave, where it was seen before the script could clear it.
    gave_zeros: bool = False
    gave_values: bool = False
    touched: bool = False  # after the backward pass: by zero_grad, but by clipping too
    steps_without_growth: int = 0  # the latest in a row, as under weight decay alone
    has_grown: bool = False

    @property
    def length(self) -> int:
        return self.last - self.first + 1

    def add(self, step: int, ranks: list[Step]) -> None:
        self.last, self.measured = step, self.measured + 1
        if any(map(self._has_grown, ranks)):
            self.steps_without_growth, self.has_grown = 0, True
        elif not self.has_grown or all(map(self._can_show_growth, ranks)):
            self.steps_without_growth += 1
        for own in ranks:
            self.latest[own.rank] = own
            self.has_zeros |= own.gradients is None or bool((own.gradients == ZERO).any())
            self.gave_zeros |= own.event.own_gradient == ZERO
            self.gave_values |= (own.event.own_gradient or 0) >= REAL
            self.touched |= own.event.cleared
            if own.event.clipped:
                is_zero = own.event.grad_norm == 0
                self.gave_zeros |= is_zero
                self.gave_values |= not is_zero
            if own.loss is not None and len(self.losses) < 2:
                # A set takes two NaNs for one only if they are the same object.
                self.losses.add(math.nan if math.isnan(own.loss) else own.loss)

    def _can_show_growth(self, step: Step) -> bool:
        """A thinned step has no norms."""
        return all(one.norms is not None for one in (step, self.latest.get(step.rank, step)))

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
        is_void = self.losses <= {0, math.nan}
        return is_void or self.gave_zeros or self.after_learning or not self.touched

    @property
    def is_certain(self) -> bool:
        """Weights and a loss that both move may be trained by gradients that are kept elsewhere."""
        is_flat = self.has_zeros and len(self.losses) == 1
        return self.measured >= MIN_STEPS and (is_flat or self.steps_without_growth >= MIN_STEPS)


class EmptyLoss(Detector):
    """Only steps at which nothing at all learns: dropping some layers' gradients is often meant.

    Where the loss has gradients and they never reach the update, that is `frozen_parameters`.
    """

    KINDS = (EMPTY_LOSS, FROZEN_PARAMETERS)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._streak: _Streak | None = None
        self._ended: list[_Streak] = []
        self._last_empty = -LONG_STEPS
        self._first_losses: list[float] = []
        self._losses: deque[float] = deque(maxlen=LONG_STEPS // 2)
        self._has_learned = self._has_been_negative = False

    def see_step(self, step: AlignedStep) -> None:
        ranks = [own for own in step.ranks.values() if not own.overflow]
        losses = [loss for own in ranks if (loss := own.loss) is not None]
        if any(map(_learns, ranks)):
            self._learn(losses)
            return
        measured = [own for own in ranks if own.gradients is not None or _is_norm_zero(own)]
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
            self._has_been_negative |= losses[0] < 0
            self._losses.append(abs(losses[0]))
            if len(self._first_losses) < LONG_STEPS // 2:
                self._first_losses.append(abs(losses[0]))

    def _is_sudden(self, step: int) -> bool:
        """A hinge loss, or that of a task that is solved, gets to zero little by little."""
        has_fallen = sum(self._losses) < CONVERGED * sum(self._first_losses)
        if self._losses:  # after few steps, the first losses and the last ones overlap
            has_fallen |= step <= LIVE_STEPS and min(self._losses) < SOLVED * self._first_losses[0]
        has_fallen &= not self._has_been_negative  # a policy's loss swings about zero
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
        min_steps = LONG_STEPS if streak.after_learning else MIN_STEPS
        if streak.has_zeros and not streak.gave_values and not self.attempt.over:
            min_steps = LIVE_STEPS
        if streak.length < min_steps:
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
            and not is_silenced(run, FROZEN_PARAMETERS.name, parameter.name)
        ]
        if not held:
            return
        trainable = [parameter for parameter in held if parameter.trainable]
        names, since = describe_parameters(trainable or held, tables), phrases.step(streak.first)
        missing = f"Since step {since}, no gradient of {names} has reached the optimizer's step"
        if not trainable:
            cause, advice = HOLDS_FROZEN.format(held=names), UNFREEZE
        elif streak.gave_values or (streak.touched and not streak.has_zeros):
            cause, advice = f"{missing}: they are computed, but cleared before it.", _CLEARED
        elif streak.has_zeros:
            cause = (
                f"Since step {since}, the gradients of {names} have been all zero at every update, "
                "though the loss is not zero."
            )
            advice = (
                "Either zero_grad is called between the backward pass and the step, or the loss "
                "goes through something whose gradient is zero, such as round, sign or a clamp."
            )
        else:
            cause = f"{missing}, though backward passes run."
            advice = f"{_CLEARED} If you do already, look for a detach that cuts the loss off."
        yield Finding(
            kind=FROZEN_PARAMETERS.name,
            severity=Severity.WARNING if trainable else Severity.ERROR,
            summary=f"Nothing is being trained. {cause}",
            advice=advice,
            step=streak.first,
            ranks=tuple(sorted(streak.latest)),
            parameters=parameter_names(trainable or held),
            evidence={"reason": "no_gradients"},
            key="no_gradients",
        )


def _learns(step: Step) -> bool:
    # Clipping takes its norm before a misplaced zero_grad can clear the gradients.
    has_norm = step.event.grad_norm not in (0, None)
    if step.gradients is None or (has_norm and not step.event.clipped):
        return has_norm
    return bool(step.gradients.max(initial=0) > ZERO)


def _is_norm_zero(step: Step) -> bool:
    """Of gradients that ZeRO partitions, there may be only the norm that it took for clipping."""
    return step.event.clipped and step.event.grad_norm == 0


def _empty_loss(streak: _Streak) -> Finding:
    steps = f"at every step from {phrases.step(streak.first)} to {phrases.step(streak.last)}"
    summary = f"All gradients are zero {steps}, so nothing is learned."
    loss = next(iter(streak.losses)) + 0.0 if len(streak.losses) == 1 else None  # never -0
    if loss is not None:
        summary += f" The loss is {'NaN' if math.isnan(loss) else f'{loss:g}'} throughout."
    is_fault = streak.is_sudden or not streak.after_learning
    if not is_fault:
        summary += " The loss fell gradually, so the task may simply be solved."
    return Finding(
        kind=EMPTY_LOSS.name,
        severity=Severity.WARNING if is_fault else Severity.INFO,
        summary=summary,
        advice=_EMPTY,
        step=streak.first,
        ranks=tuple(sorted(streak.latest)),
        evidence={"loss": None if loss is None else f"{loss:g}", "steps": streak.length},
        key=str(streak.first),
    )
