"""The steps and the loss of a run that only logs values, or was imported."""

import functools
import math
import re
from dataclasses import dataclass

import numpy as np

from tracker.analysis.state import Process
from tracker.logs.metric_values import NO_STEP, MetricValues
from tracker.runners.probe.events import MetricsEvent

_MAX_SERIES = 4096
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TRAINING = {"train", "training", "tr", "trn", "total", "step", "batch", "iter", "epoch"}
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
_NO_LOSS = {"scale", "scaler", "weight", "coef", "coeff", "lambda", "std", "var", "time", "best"}


@functools.lru_cache(maxsize=_MAX_SERIES)
def _preference(key: str) -> tuple[bool, int, bool, int, str] | None:
    """The least is the training loss, whatever its writer called it. None for what is no loss."""
    if "loss" not in key.lower():
        return None
    words = [word.lower() for word in _WORD.findall(key)]
    if {"loss", "losses"}.isdisjoint(words) or not _NO_LOSS.isdisjoint(words):
        return None
    others = sum(word not in _TRAINING and word != "loss" for word in words)
    return not _HELD_OUT.isdisjoint(words), others, "epoch" in words, len(words), key


@dataclass
class Series:
    """One key in one log."""

    process: Process
    key: str
    step: int
    value: float = 0.0
    first_bad: tuple[int, float] | None = None  # a step and its value
    bad_since: tuple[int, float] | None = None  # while no finite value has followed

    @property
    def is_loss(self) -> bool:
        return _preference(self.key) is not None

    def see(self, step: int, value: float) -> None:
        bad = None if math.isfinite(value) else (step, value)
        self.first_bad = self.first_bad or bad
        if step >= self.step:
            self.step, self.value = step, value
            self.bad_since = (self.bad_since or bad) if bad else None


class _Followed(dict[str, bool]):
    """By key: whether its finite values matter, because it is a loss or has not been finite."""

    def __missing__(self, key: str) -> bool:
        self[key] = _preference(key) is not None
        return self[key]


class LoggedMetrics:
    """Of a whole run, since an import and a driver belong to no attempt."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, str], Series] = {}  # losses, and keys that were not finite
        self._reached: dict[Process, int] = {}
        self._low_steps: set[int] = set()
        self._is_followed = _Followed()

    def see(self, process: Process, event: MetricsEvent) -> None:
        if event.step is not None:
            self._reach(process, event.step)
        values, keys = event.values, iter(event.values)
        if math.isfinite(sum(values.values())):
            keys = filter(self._is_followed.__getitem__, keys)
        for key in keys:
            self._see_value(process, key, event.step or 0, values[key])

    def see_packed(self, process: Process, logged: MetricValues) -> None:
        if len(given := logged.steps[logged.steps != NO_STEP]):
            for step in {given.max().item(), *given[(given == 0) | (given == 1)].tolist()}:
                self._reach(process, step)
        is_bad = ~np.isfinite(logged.values)
        is_wanted = np.fromiter(map(self._is_followed.__getitem__, logged.keys), bool)
        is_wanted[logged.columns[is_bad]] = True
        wanted = np.flatnonzero(is_wanted[logged.columns])
        wanted = wanted[np.argsort(logged.columns[wanted], kind="stable")]
        columns, is_bad, steps = (
            logged.columns[wanted],
            is_bad[wanted],
            logged.steps[logged.rows[wanted]],
        )
        steps[steps == NO_STEP] = 0
        # In a stretch of finite values at rising steps, only the ends can change a series.
        goes_on = (np.diff(columns) == 0) & (steps[1:] >= steps[:-1]) & ~is_bad[1:] & ~is_bad[:-1]
        is_end = np.ones(len(wanted), bool)
        is_end[1:-1] = ~(goes_on[1:] & goes_on[:-1])
        ends = (array[is_end].tolist() for array in (columns, steps, logged.values[wanted]))
        for column, step, value in zip(*ends, strict=True):
            self._see_value(process, logged.keys[column], step, value)

    def _reach(self, process: Process, step: int) -> None:
        self._reached[process] = max(step, self._reached.get(process, 0))
        if step in (0, 1):
            self._low_steps.add(step)

    def _see_value(self, process: Process, key: str, step: int, value: float) -> None:
        series = self._series.get((process.log, key))
        is_new = series is None and len(self._series) < _MAX_SERIES
        if is_new and (not math.isfinite(value) or _preference(key)):
            series = self._series[process.log, key] = Series(process, key, step)
            self._is_followed[key] = True
        if series:
            series.see(step, value)

    @property
    def attempts(self) -> set[int]:
        return {process.attempt for process in self._reached} or {0}

    def reached(self, process: Process) -> int:
        """The last step that it logged, and one more where they count 0, 1, 2."""
        if (last := self._reached.get(process)) is None:
            return 0
        return last + (0 in self._low_steps and (1 in self._low_steps or not last))

    @property
    def steps(self) -> int:
        return max(((one.attempt, self.reached(one)) for one in self._reached), default=(0, 0))[1]

    @property
    def loss_key(self) -> str | None:
        losses = filter(None, (_preference(series.key) for series in self._series.values()))
        return best[-1] if (best := min(losses, default=None)) else None

    @property
    def final_loss(self) -> float | None:
        """The last value, as its writer chose it: the mean over the ranks that logged it."""
        key = self.loss_key
        own = [series for series in self.current_series() if series.key == key]
        last = max(((series.process.attempt, series.step) for series in own), default=None)
        values = [one.value for one in own if (one.process.attempt, one.step) == last]
        return sum(values) / len(values) if values else None

    def current_series(self) -> list[Series]:
        """Without those that a later import of the same source has carried on."""
        ordered = sorted(self._series.values(), key=lambda one: (one.step, one.process.started))
        return list({(s.key, s.process.attempt, s.process.rank): s for s in ordered}.values())
