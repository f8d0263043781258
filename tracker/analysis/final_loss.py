"""The loss that a run ended with, which one batch alone may not show."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable
from functools import cache

from tracker.analysis.step_count import holdings, model_name
from tracker.analysis.steps import Step
from tracker.runners.probe.events import StepEvent

WINDOW = 100  # steps, at most
RECENT_SHARE = 10  # where there are no epochs, one in this many steps counts as recent
OUTLIER_FACTOR = 3  # times the median of the recent losses, up or down
_MAX_MODELS = 8


class _Curve:
    """The end of one model's losses on one rank."""

    def __init__(self, step: Step) -> None:
        self.last = step
        self.reached = 0  # in the job's steps, in which ranks agree even if one updates more
        self._steps = 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=WINDOW)  # with its samples
        self._epoch = 0  # steps in the last whole one
        self._batch = self._epoch_began = 0

    def see(self, step: Step, loss: float, data: StepEvent) -> None:
        if batch := data.batch_number:
            if batch < self._batch or batch == self._batch == 1:
                self._epoch, self._epoch_began = self._steps - self._epoch_began, self._steps
            self._batch = batch
        self.last, self._steps = step, self._steps + 1
        self._recent.append((loss, data.batch_size or 1))

    def final(self) -> float:
        last, samples = self._recent[-1]
        if not math.isfinite(last):
            return last
        is_short = len(self._recent) > 1 and samples < self._recent[-2][1]
        window = self._epoch or max(self._steps // RECENT_SHARE, 1 + is_short)
        latest = list(itertools.islice(reversed(self._recent), window))
        recent = [one for one in reversed(latest) if math.isfinite(one[0])]
        if not (self._epoch or is_short) and self._last_is_typical([loss for loss, _ in recent]):
            return last
        total = sum(samples for _, samples in recent)
        return sum(loss * (samples / total) for loss, samples in recent)

    def _last_is_typical(self, losses: list[float]) -> bool:
        """Whether the last loss says as much as a mean would, which lags while the loss falls."""
        if len({a < b for a, b in itertools.pairwise(losses) if a != b}) < 2:
            return True
        last, usual = abs(losses[-1]), abs(statistics.median(losses))
        return self._steps < WINDOW and usual / OUTLIER_FACTOR <= last <= usual * OUTLIER_FACTOR


class Losses:
    """One rank's, by the optimizer that they trained."""

    def __init__(self) -> None:
        self.curves: dict[int, _Curve] = {}  # the last is the latest
        self._data = 0, StepEvent(step=0)

    def see(self, step: Step, reached: int) -> None:
        # Of models that take turns on one batch, only the first one's update speaks of it.
        if step.event.batch_number is not None or reached != self._data[0]:
            self._data = reached, step.event
        if (loss := step.loss) is None or not step.optimizers:
            return
        key = step.optimizers[0]
        curve = self.curves[key] = self.curves.pop(key) if key in self.curves else _Curve(step)
        curve.see(step, loss, self._data[1])
        curve.reached = reached
        if len(self.curves) > _MAX_MODELS:
            del self.curves[next(iter(self.curves))]

    def shared(self) -> list[_Curve]:
        """Without those of a model that the rank trains by itself, beside a distributed one."""
        curves = list(self.curves.values())
        if len(curves) == 1:
            return curves
        return [c for c in curves if not c.last.table.is_side_step(c.last.optimizers)] or curves


def final_loss(ranks: Iterable[Losses]) -> float | None:
    """Of the model that was updated last: the mean over the ranks that came furthest."""
    latest = [curves[-1] for losses in ranks if (curves := losses.shared())]
    return _mean(latest) if latest else None


def final_losses(ranks: Iterable[Losses]) -> dict[str, float]:
    """By model."""
    held = cache(lambda table: holdings((p.optimizer, p.model, p.name) for p in table.parameters))
    models: dict[str, list[_Curve]] = {}
    for losses in ranks:
        for optimizer, curve in sorted(losses.curves.items()):
            name = model_name(held(curve.last.table.common), curve.last.optimizers)
            models.setdefault(name or f"optimizer {optimizer}", []).append(curve)
    return {name: _mean(curves) for name, curves in models.items()}


def _mean(curves: list[_Curve]) -> float:
    furthest = max(curve.reached for curve in curves)
    losses = [curve.final() for curve in curves if curve.reached == furthest]
    return sum(losses) / len(losses)
