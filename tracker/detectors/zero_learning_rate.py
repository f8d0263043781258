"""A job that goes on taking steps is meant to have a learning rate."""

from collections.abc import Iterator
from dataclasses import dataclass

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Step
from tracker.detectors.base import Detector, FindingKind

ZERO_LEARNING_RATE = FindingKind(
    "zero_learning_rate",
    meaning="Training goes on while the learning rate of every group is zero.",
    remedy="Check the schedule's length, and how often it is stepped.",
    needs_all="steps",
)
NEGLIGIBLE = 1e-12  # an exponential decay that is stepped too often never gets to zero itself
FIRST_STEPS = 3  # in a job that never had a rate
# A decay may end a little early, by rounding or by a short last batch.
LAST_STEPS, LAST_SHARE = 10, 0.01
LIVE_STEPS = 100
MAX_STREAKS = 5


@dataclass
class _Streak:
    first: int
    last: int
    after_learning: bool
    ranks: tuple[int, ...]
    steps: int = 0  # that no scaler skipped
    moved: int = 0  # those that changed the weights all the same
    is_exact: bool = True


class ZeroLearningRate(Detector):
    """Only steps at which every rate is zero: a rate of zero is also a way to freeze a layer."""

    KINDS = (ZERO_LEARNING_RATE,)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._streak: _Streak | None = None
        self._has_learned = False
        self._peak = 0.0
        self._digest: str | None = None

    def see_step(self, step: AlignedStep) -> None:
        first = next(iter(step.ranks.values()))
        if not step.number or first.overflow:
            return
        # A tiny rate from the start is `frozen_parameters`, if the weights show it.
        limit = NEGLIGIBLE if self._peak > NEGLIGIBLE else 0.0
        self._peak = max(self._peak, first.event.lr or 0.0)
        if not all(_has_no_rate(own, limit) for own in step.ranks.values()):
            streak, self._streak, self._has_learned = self._streak, None, True
            if streak and streak.steps >= 2 * LAST_STEPS and len(self.found) < MAX_STREAKS:
                self.found += self._finding(streak, is_over=True)
            return
        if self._streak is None:
            self._streak = _Streak(step.number, 0, self._has_learned, tuple(sorted(step.ranks)))
            self._digest = None
        streak, digest = self._streak, first.event.digest
        streak.last, streak.steps = step.number, streak.steps + 1
        streak.is_exact &= not any(rate for one in first.optimizers for rate in first.rates(one))
        if digest is not None:
            streak.moved += self._digest not in (None, digest)
            self._digest = digest

    def findings(self, now: float) -> Iterator[Finding]:
        yield from self.found
        if (streak := self._streak) is None:
            return
        needed = max(LAST_STEPS, LAST_SHARE * streak.last) if streak.after_learning else FIRST_STEPS
        if streak.steps >= (min(needed, LIVE_STEPS) if self.attempt.over else LIVE_STEPS):
            yield from self._finding(streak, is_over=False)

    def _finding(self, streak: _Streak, is_over: bool) -> Iterator[Finding]:
        if streak.is_exact and streak.moved > 1 and streak.moved * 20 > streak.steps:
            return  # the optimizer works out a rate of its own
        first, last = phrases.step(streak.first), phrases.step(streak.last)
        rate = "zero" if streak.is_exact else f"below {NEGLIGIBLE:g}"
        summary = (
            f"The learning rate is {rate} at every step from {first} to {last}, so those steps "
            "train nothing."
        )
        if is_over:
            summary += " It rose afterwards."
            advice = "If a warm-up is stepped once an epoch, start it above zero."
        elif streak.after_learning:
            summary += " The schedule has run out."
            advice = (
                "Check the number of steps that the scheduler was given, and step it once for each "
                "update, not for each rank or micro-batch."
            )
        else:
            advice = (
                "If a warm-up starts from zero, call the scheduler's step after each update. After "
                "a resume, check that the restored schedule has steps left."
            )
        yield Finding(
            kind=ZERO_LEARNING_RATE.name,
            severity=Severity.INFO if is_over else Severity.WARNING,
            summary=summary,
            advice=advice,
            step=streak.first,
            ranks=streak.ranks,
            evidence={"steps": streak.steps},
            key=str(streak.first),
            resolved=is_over,
        )


def _has_no_rate(step: Step, limit: float) -> bool:
    if (step.event.lr or 0) > limit:  # most steps, cheaply
        return False
    rates = [rate for optimizer in step.optimizers for rate in step.rates(optimizer) or [None]]
    return all(rate is not None and abs(rate) <= limit for rate in rates)
