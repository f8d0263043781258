"""The two loss curves, brought to one scale."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from tracker.compare.precision import Precision
from tracker.compare.recording import Recording

_NEAR = 0.03
# A jump out of rounding error: this much of the loss, and this many times any gap before it.
_JUMP, _KINKED_JUMP, _SUDDEN = 1e-3, 1e-2, 300


@dataclass(frozen=True)
class Losses:
    reference: dict[int, float]
    candidate: dict[int, float]  # divided by `factor`
    factor: float

    @classmethod
    def of(
        cls,
        reference: Recording,
        candidate: Recording,
        last_stages: tuple[Collection[int], Collection[int]] = ((), ()),
        same_start: bool = True,
    ) -> Self:
        """A script may divide its loss by the ranks or the micro-batches, or scale it by hand.

        Other initial weights give another loss, and a round ratio is then mere chance.
        """
        ours, theirs = map(_curve, (reference, candidate), last_stages)
        factor = 1.0
        for step in sorted(ours.keys() & theirs.keys())[:1] if same_start else ():
            seen = theirs[step] / ours[step] if ours[step] else 1
            shares = {a / b for a in counts(candidate) for b in counts(reference)}
            options = {*shares, *(1 / n for n in shares), *(2.0**n for n in range(-24, 25))}
            nearest = min(options, key=lambda option: abs(seen / option - 1))
            factor = nearest if abs(seen / nearest - 1) < _NEAR else 1.0
        return cls(ours, {step: loss / factor for step, loss in theirs.items()}, factor)

    def gap(self, step: int) -> float | None:
        """Relative, but not to a loss that has fallen to nearly nothing."""
        if step not in self.reference or step not in self.candidate:
            return None
        ours, theirs = self.reference[step], self.candidate[step]
        if not math.isfinite(ours):
            return None
        size = max(abs(ours), abs(next(iter(self.reference.values()))) / 10)
        return abs(theirs - ours) / (size or 1) if math.isfinite(theirs) else math.inf

    def first_jump(self, precision: Precision) -> int | None:
        """The first step at which the losses part too suddenly for rounding."""
        largest, least = 0.0, max(_KINKED_JUMP if precision.kinks else _JUMP, precision.tolerance)
        for step in self.reference:
            if (gap := self.gap(step)) is not None:
                if step - 1 in self.reference and gap > max(least, _SUDDEN * largest):
                    return step
                largest = max(largest, gap)
        return None


def backward_passes(run: Recording) -> int:
    """In a step, on a rank."""
    return int(max(run.curve("backwards", 1), default=1)) or 1


def counts(run: Recording) -> set[int]:
    """What a sum may have been taken over: ranks along a mesh axis, micro-batches, or both."""
    sizes = [size for size in range(1, run.world_size + 1) if run.world_size % size == 0] or [1]
    return {size * passes for size in sizes for passes in (1, backward_passes(run))}


def _curve(run: Recording, last_stage: Collection[int]) -> dict[int, float]:
    """The mean over ranks. An earlier stage may start its backward pass from a stand-in."""
    logs = [log for rank, log in run.ranks.items() if rank in last_stage]
    if not any("loss" in event for log in logs for event in log.curve.values()):
        logs = list(run.ranks.values())
    found: dict[int, list[float]] = {}
    for log in logs:
        for step, event in log.curve.items():
            if "loss" in event:
                found.setdefault(step, []).append(float(event["loss"]))
    return {step: sum(found[step]) / len(found[step]) for step in sorted(found)}
