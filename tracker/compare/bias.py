"""Finds a wrong scale that is smaller than one tensor's rounding error.

Rounding moves a norm up as often as down, so the ratio of the runs' norms averages out over
parameters and steps. A wrong factor stays. Ratios are held as logarithms here.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tracker.compare.distances import ComparedParam, Distances
from tracker.compare.measurements import Measurements
from tracker.compare.recording import roundoff
from tracker.compare.result import Quantity
from tracker.compare.sketch import Floats
from tracker.compare.tolerances import is_elementwise

# What does not average out: bfloat16 rounds a shared factor such as 1/3 or 1/tokens by up to 0.39%,
# and each run may have its own.
ROUNDED_FACTORS = 0.0075
_WINDOW = 3  # steps
# Under SGD a wrong scale moves the weights, and later gradients make up for it. So the first step,
# on equal weights, counts alone if the second bears it out.
_FIRST = slice(0, 1)
_SIGMAS = 5
_MAX_RESIDUAL = 0.05  # noise of this size adds 0.125% to a norm
_MAX_SWALLOWED = 0.02  # of an update, by the rounding of the stored weights
_MIN_VALUES = 32


@dataclass(frozen=True)
class Bias:
    quantity: Quantity
    steps: Sequence[int]  # those that show it
    factor: float
    allowed: float
    params: Sequence[ComparedParam]
    is_everywhere: bool = True
    before_clipping: bool = False


@dataclass(frozen=True)
class _Ratios:
    """By parameter and judged step."""

    logs: Floats
    residuals: Floats  # the relative difference that is left once the factor is taken out

    @classmethod
    def of(cls, gaps: Sequence[Distances], judged: list[int]) -> "_Ratios":
        logs = np.array([np.log(own.ratios).mean(0) for own in gaps])
        residuals = np.array([np.fmax.reduce(own.residuals) / own.sizes for own in gaps])
        seen = np.isfinite(logs + np.array([own.worst for own in gaps]))
        return cls(*(np.where(seen, one, np.nan)[:, judged] for one in (logs, residuals)))

    @property
    def common(self) -> Floats:
        common: Floats = np.nanmedian(self.logs, 0)
        return common

    def residual(self, window: slice) -> float:
        return float(np.nanmedian(self.residuals[:, window]))


def first_bias(runs: Measurements, hidden: Floats) -> Bias | None:
    """`hidden` is, by judged step, the ratio of gradients that clipping has taken out."""
    params = [param for param in runs.trained if param.sketch.can_be_multiple]
    has_drifted = not all(param.pair.starts_equal for param in params)
    if not params or has_drifted or len(runs.judged) < _WINDOW:
        return None
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # medians of no values
        return next(_Search(runs, params, hidden).biases(), None)


def _spread(values: Floats) -> Floats:
    """A standard deviation over parameters that a few odd ones do not move."""
    spread: Floats = 1.48 * np.nanmedian(np.abs(values - np.nanmedian(values, 0)), 0)
    return spread


def _error(values: Floats) -> Floats:
    """The standard error of their median."""
    error: Floats = 1.25 * _spread(values) / np.sqrt(np.isfinite(values).sum(0))
    return error


def _is_steady(series: Floats, window: slice, slack: Floats | float = 0) -> bool:
    """It begins at once and stays, where runs that drift apart do so gradually."""
    if window == _FIRST:
        return bool(1 / 3 < series[1] / series[0] < 4 / 3)
    size = np.median(series[window])
    margins = np.broadcast_to(np.maximum(abs(size) / 3, slack), series.shape)
    expected = np.where(np.arange(len(series)) < window.start, 0, size)
    return bool((np.abs(series - expected) <= margins)[: window.stop].all())


class _Search:
    def __init__(self, runs: Measurements, params: list[ComparedParam], hidden: Floats) -> None:
        self._runs, self._params, self._hidden = runs, params, hidden
        self._steps = [runs.steps[at] for at in runs.judged]
        self._gradients = _Ratios.of([param.gradients for param in params], runs.judged)
        self._common = self._gradients.common
        self._updates = _Ratios.of([param.updates for param in params], runs.judged)
        for row, param in enumerate(params):
            stored = max(map(roundoff, param.stored_dtypes))
            swallowed = (stored * param.weights.sizes / param.updates.sizes)[runs.judged]
            self._updates.logs[row, ~(swallowed < _MAX_SWALLOWED)] = np.nan
        ours, theirs = runs.losses.reference, runs.losses.candidate
        losses = [[side.get(step, np.nan) for step in self._steps] for side in (ours, theirs)]
        self._losses = np.log(np.divide(losses[1], losses[0]))

    def biases(self) -> Iterator[Bias]:
        count = len(self._steps)
        later = (slice(first, first + _WINDOW) for first in range(1, count - _WINDOW + 1))
        for window in (_FIRST, slice(0, _WINDOW), slice(0, count), *later):
            for search in (self._of_all_gradients, self._of_some_gradients, self._of_updates):
                if bias := search(window):
                    yield bias

    def _allowed(self, window: slice) -> float:
        runs = self._runs
        noise = 3 * runs.noise[runs.judged][window].max()
        return float(max(ROUNDED_FACTORS, runs.precision.tolerance / 8) + noise)

    def _of_all_gradients(self, window: slice) -> Bias | None:
        series = self._common + self._hidden
        if not _is_steady(series, window):
            return None
        size, losses = float(np.median(series[window])), self._losses
        # Rounding in the forward pass can scale all gradients, but then it shows in the loss.
        is_loss_scaled = (np.abs(losses[window.start :][:_WINDOW] - size) < abs(size) / 3).all()
        if abs(np.median(losses[window])) > abs(size) / 3 and not is_loss_scaled:
            return None
        is_averaged = window != _FIRST and window.start == 0
        if not self._gradients.residual(window) < (_MAX_RESIDUAL if is_averaged else abs(size)):
            return None
        error = _error(np.nanmedian(self._gradients.logs[:, window], 1))
        allowed = max(self._allowed(window), _SIGMAS * float(error))
        if not abs(size) > allowed:
            return None
        clipped = bool(abs(np.median(self._hidden[window])) > abs(size) / 2)
        found = self._steps[window], float(np.exp(size)), allowed, self._runs.trained
        return Bias(Quantity.GRADIENTS, *found, before_clipping=clipped)

    def _of_some_gradients(self, window: slice) -> Bias | None:
        """Each against the others, which takes out what rounding and drift do to all alike."""
        if window == _FIRST:
            return None
        series = self._gradients.logs - self._common
        sizes = np.median(series[:, window], 1)
        allowed = max(self._allowed(window), _SIGMAS * float(_spread(sizes)))
        found = {}
        for row in np.flatnonzero(np.abs(sizes) > allowed):
            sketch = self._params[row].sketch
            # Noise changes the norm of a large matrix far less than it changes its values.
            most = abs(sizes[row]) * np.clip(np.sqrt(min(sketch.shape)) / 8, 0.6, 2)
            is_multiple = np.median(self._gradients.residuals[row, window]) < most
            if is_multiple and sketch.size >= _MIN_VALUES and _is_steady(series[row], window):
                found[self._params[row]] = sizes[row]
        if not found:
            return None
        largest = max(found.values(), key=abs)
        alike = {param: size for param, size in found.items() if size / largest > 0.5}
        factor = float(np.exp(np.median(list(alike.values()))))
        return Bias(Quantity.GRADIENTS, self._steps[window], factor, allowed, list(alike), False)

    def _of_updates(self, window: slice) -> Bias | None:
        logs, series = self._updates.logs, self._updates.common
        if not _is_steady(series, window, 3 * _error(logs)):
            return None
        size, error = float(np.median(series[window])), _error(np.nanmedian(logs[:, window], 1))
        allowed = max(self._allowed(window), _SIGMAS * float(error))
        if not (abs(size) > allowed and self._gradients.residual(window) < _MAX_RESIDUAL):
            return None
        kinds = self._runs.reference.optimizer_classes | self._runs.candidate.optimizer_classes
        if not (all(map(is_elementwise, kinds)) or self._updates.residual(window) < abs(size)):
            return None
        if abs(self._common[window.start]) > abs(size) / 2:  # it only follows the gradients
            return None
        found = self._steps[window], float(np.exp(size)), allowed, self._runs.trained
        return Bias(Quantity.UPDATES, *found)
