"""Notes a loss far above its recent level, with the rank and batch that stood out."""

import math
from dataclasses import dataclass

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import AlignedStep, Attempt
from tracker.detectors.base import Detector, FindingKind

LOSS_SPIKE = FindingKind(
    "loss_spike",
    meaning="The loss jumped far above its recent level. This is never an alarm.",
    remedy="Look at that batch. If spikes recur, lower the learning rate or clip the gradients.",
    causes=("stale_checkpoint", "inexact_resume"),
)
SETTLING_STEPS = 8
DEVIATIONS = 8
SMOOTHING = 0.1  # the weight of the newest loss
MAX_SPIKES = 5


@dataclass
class _Level:
    """Moving averages of the loss."""

    mean: float
    highest: float  # decays towards the mean, so that a converged loss may wobble
    deviation: float = 0.0
    steps: int = 0
    samples: int = 1  # in the step before

    def is_spike(self, loss: float, samples: int) -> bool:
        rise = loss - self.mean
        noise = math.sqrt(max(1, self.samples / samples))  # an epoch's last batch may be short
        far = rise > max(DEVIATIONS * self.deviation * noise, abs(self.mean))
        return far and loss > self.highest and self.steps >= SETTLING_STEPS

    def add(self, loss: float, usual: float) -> None:
        self.steps += 1
        self.deviation += SMOOTHING * (abs(usual - self.mean) - self.deviation)
        self.mean += SMOOTHING * (usual - self.mean)
        self.highest = max(loss, self.highest + SMOOTHING**2 * (self.mean - self.highest))


class LossSpike(Detector):
    KINDS = (LOSS_SPIKE,)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._levels: dict[tuple[int, ...], _Level] = {}  # by the optimizers that stepped
        self._last_spike = -SETTLING_STEPS

    def see_step(self, step: AlignedStep) -> None:
        if len(self.found) >= MAX_SPIKES:
            return
        losses = {r: loss for r, own in step.ranks.items() if (loss := own.finite_loss) is not None}
        if not losses:
            return
        worst = max(losses, key=losses.__getitem__)
        usual = sum(losses.values()) / len(losses)
        key = tuple(step.ranks[worst].optimizers)
        level = self._levels.setdefault(key, _Level(usual, usual))
        samples = step.ranks[worst].event.batch_size or 1
        if level.is_spike(losses[worst], samples):
            if step.number >= self._last_spike + SETTLING_STEPS:
                ranks = tuple(r for r, loss in losses.items() if level.is_spike(loss, samples))
                self.found.append(_finding(step, ranks, worst, level.mean))
            self._last_spike = step.number
        level.add(losses[worst], usual)
        level.samples = samples


def _finding(step: AlignedStep, ranks: tuple[int, ...], worst: int, usual: float) -> Finding:
    event = step.ranks[worst].event
    batch = event.batch_number
    where = f", in batch {batch} of the epoch" if batch else ""
    return Finding(
        kind=LOSS_SPIKE.name,
        severity=Severity.INFO,
        summary=f"The loss on {phrases.ranks(ranks)} rose from about {usual:.3g} to "
        f"{event.loss:.3g} at step {phrases.step(step.number)}{where}.",
        advice="Look at that batch for outliers or wrong labels; if spikes recur, lower the "
        "learning rate or clip the gradients.",
        step=step.number,
        ranks=ranks,
        evidence={"loss": event.loss, "usual": usual, "batch_number": batch},
        key=str(step.number),
    )
