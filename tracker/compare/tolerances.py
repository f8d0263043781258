"""How far apart rounding can put two correct runs. docs/compare.md gives the reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracker.compare.distances import ComparedParam, Distances, Losses
from tracker.compare.recording import SKETCH_ERROR, Precision, roundoff
from tracker.compare.sketch import Flags, Floats

Params = Sequence[ComparedParam]

MAX_TOLERANCE = 0.5  # a step that needs a wider tolerance than this is not judged
_MAX_UPDATE_TOLERANCE = 0.9
# How much an error in the weights can grow on its way into the gradients. That of low precision is
# mostly noise, which grows less.
_CARRIED, _CARRIED_NOISE = 30, 8
_UNSEEN = 10  # times more, after steps that were not sketched
_MAX_GROWTH = 4  # of the error, from one step to the next
# A kink is where a gradient jumps, as at a ReLU: rounding can switch a neuron on or off.
_KINKED_GROWTH = 12  # in float32, where one neuron that switches sets off others
_KINK, _FIRST_KINK = 0.3, 0.03
_AT_THE_KINK = 10  # times what it does to the layers before it
_CLIPPING_ERROR = 1.5e-10  # of torch's float32 norm on a CPU, per value in a tensor
_CALIBRATED = 3  # times what two references are apart
LOSS_EXACTNESS = 16  # a loss is this much more exact than a gradient
_SMALL = 64  # values; the gradient of so small a tensor can pass near zero
_ADAPTIVE, _SIGNS = 0.03, 6
_STORED_STATE = 0.02  # an optimizer may keep its state in bfloat16


@dataclass(frozen=True)
class DistanceTable:
    """Arrays by parameter and step. A tolerance is NaN where nothing is judged."""

    distances: Floats
    tolerances: Floats
    scales: Floats  # what the distances are relative to


@dataclass(frozen=True)
class Tolerances:
    gradients: DistanceTable
    strict: Floats  # by step, without the allowance for kinks; NaN once the runs have drifted apart
    loss_differs: list[bool | None]  # by step; None where the loss tells nothing


def is_elementwise(optimizer: str) -> bool:
    """Others, such as Muon and Shampoo, mix a tensor's values, and can blow up their rounding."""
    return any(word in optimizer.lower() for word in ("sgd", "adam", "rmsprop", "adagrad", "lion"))


def relative_distances(
    params: Params, gaps: Sequence[Distances], precision: Precision
) -> tuple[Floats, Floats]:
    """Distances, and their scales. A gradient that is all rounding error is held to the model's."""
    sizes = np.array([own.sizes for own in gaps])
    counts = np.array([[param.sketch.size] for param in params])
    finite = np.where(np.isfinite(sizes), sizes, 0)
    typical = np.sqrt((finite**2).sum(0) / np.maximum(((finite > 0) * counts).sum(0), 1))
    floors = (1e-3 if precision.is_float32 else 1e-2) * typical * np.sqrt(counts)
    earlier = np.maximum.accumulate(finite, 1)
    at_first = finite[:, :6].max(1, keepdims=True)
    nearby = np.where(counts < _SMALL, np.maximum(earlier, at_first), earlier)
    scales = np.fmax(np.maximum(floors, nearby / 2), finite)
    worst = np.array([own.worst for own in gaps])
    return np.where(worst == 0, 0, worst / scales), scales


def gradient_tolerances(
    params: Params, steps: Sequence[int], precision: Precision, losses: Losses, noise: Floats
) -> Tolerances:
    """`noise` is, by step, the largest distance between two references."""
    distances, scales = relative_distances(params, [p.gradients for p in params], precision)
    follows = np.diff(steps, prepend=steps[0]) == 1
    drift = _drift(params)
    carried = np.where(follows, np.roll(drift, 1), _UNSEEN * drift)
    largest = np.nan_to_num(np.fmax.reduce(distances), posinf=0)
    earlier = np.concatenate([[0], np.maximum.accumulate(largest)[:-1]])
    growth = np.clip(np.array(steps) - 1, 0, _MAX_GROWTH)
    if precision.kinks and precision.is_float32:
        growth = np.sign(growth) * _KINKED_GROWTH
    base = precision.tolerance
    if precision.clips_on_cpu:
        base += _CLIPPING_ERROR * max(param.sketch.size for param in params)
    gain = _CARRIED if precision.is_float32 else _CARRIED_NOISE
    strict = base + gain * carried + growth * earlier + _CALIBRATED * noise
    strict[np.logical_or.accumulate(~(strict <= max(MAX_TOLERANCE, base)))] = np.nan
    loss_differs = _loss_differs(losses, steps, strict)
    tolerances = np.tile(strict, (len(params), 1))
    if precision.kinks:
        # A loss has no jump at a kink, but follows the updates that earlier kinks have changed.
        jumps = [
            bool(differs) and (losses.gap(step) or 0) > before
            for step, differs, before in zip(steps, loss_differs, earlier, strict=True)
        ]
        starts_equal = all(param.pair.starts_equal for param in params) or steps[0] == 0
        allowance = (
            _kink_allowance(distances, jumps, starts_equal) if precision.is_float32 else _KINK
        )
        # A kink never changes a whole gradient by one factor.
        tolerances += np.where([param.gradients.all_multiples for param in params], 0, allowance)
    return Tolerances(DistanceTable(distances, tolerances, scales), strict, loss_differs)


def _kink_allowance(distances: Floats, loss_jumps: list[bool], starts_equal: bool) -> Floats:
    """By step, in float32. On weights that are still exactly equal, few neurons switch."""
    allowance = np.full(len(loss_jumps), _KINK)
    if starts_equal and len(allowance) > 1:
        spread = np.quantile(np.nan_to_num(distances[:, 1]), 0.75, method="lower")
        allowance[1] = _FIRST_KINK + (_AT_THE_KINK * spread if spread < _FIRST_KINK else 0)
    allowance[loss_jumps] = 0
    return allowance


def _drift(params: Params) -> Floats:
    """By step, how far the weights have come apart.

    Vectors are left out: Adam walks a bias at random if the loss does not depend on it.
    """
    trained = [param for param in params if param.pair.reference.has_grad] or params
    params = [param for param in trained if len(param.pair.reference.row.shape) > 1] or trained
    roots = np.sqrt([[param.sketch.size] for param in params])
    sizes = np.nan_to_num([param.weights.sizes for param in params], posinf=0) / roots
    sizes = np.maximum(sizes, np.median(sizes, 0))
    gaps = np.array([param.weights.worst for param in params]) / roots
    squares = np.where(gaps == 0, 0, gaps / sizes) ** 2
    drift: Floats = np.sqrt(np.nansum(squares, 0) / np.maximum((~np.isnan(squares)).sum(0), 1))
    return drift


def _loss_differs(losses: Losses, steps: Sequence[int], strict: Floats) -> list[bool | None]:
    found: list[bool | None] = []
    for step, tolerance in zip(steps, strict, strict=True):
        gap = losses.gap(step)
        # Once it has differed with no effect, the two scripts define their loss differently.
        found.append(None if gap is None or any(found) else bool(gap > tolerance / LOSS_EXACTNESS))
    return found


def update_tolerances(
    params: Params,
    of_gradients: Tolerances,
    precision: Precision,
    kinds: set[str],
    settings_differ: Flags,
    rate_differs: Flags,
) -> DistanceTable:
    """`settings_differ` marks where the optimizers' settings differ, which needs no more proof."""
    distances, scales = relative_distances(params, [p.updates for p in params], precision)
    strict, gradient_distances = of_gradients.strict, of_gradients.gradients.distances
    allowed = 3 * np.fmax.accumulate(np.fmax(strict, gradient_distances), 1)
    if kinds != {"SGD"}:
        # Adam and its like divide by the gradient's size, so values near zero change sign.
        apart = np.array([param.gradients.worst / param.gradients.sizes for param in params])
        apart[np.isnan(gradient_distances).all(1)] = strict
        allowed += _ADAPTIVE + _SIGNS * np.sqrt(np.maximum.accumulate(np.nan_to_num(apart), 1))
        # Muon works in bfloat16.
        allowed += MAX_TOLERANCE * any("muon" in kind.lower() for kind in kinds)
    for row, param in enumerate(params):
        # Part of a fused bias can be all rounding error, and sums alone cannot size an update.
        is_bias = kinds != {"SGD"} and "bias" in param.pair.reference.leaf
        if is_bias or not param.sketch.depends_on_order:
            allowed[row, ~param.updates.all_multiples] = np.nan
    allowed[settings_differ] = 100 * SKETCH_ERROR
    stored = [[2 * max(map(roundoff, param.stored_dtypes))] for param in params]
    # An update is the difference of two weights, each of them rounded.
    cancelled = (SKETCH_ERROR + stored * ~rate_differs) * [param.weights.sizes for param in params]
    tolerances = allowed + cancelled / scales
    tolerances[~(tolerances <= _MAX_UPDATE_TOLERANCE) | np.isnan(strict)] = np.nan
    return DistanceTable(distances, tolerances, scales)


def moment_tolerances(
    params: Params, key: str, of_gradients: Tolerances, precision: Precision
) -> DistanceTable:
    """A moment is a mean of the gradients so far, or of their squares."""
    moments = [param.moments[key] for param in params]
    distances, scales = relative_distances(params, moments, precision)
    strict = of_gradients.strict
    so_far = np.fmax.accumulate(of_gradients.gradients.tolerances, 1)
    is_multiple = np.array([own.all_multiples for own in moments])
    tolerances = _STORED_STATE + 4 * np.where(is_multiple, np.fmax.accumulate(strict), so_far)
    # Sums alone cannot size a difference.
    is_sized = is_multiple | [[param.sketch.depends_on_order] for param in params]
    tolerances[~(tolerances <= _MAX_UPDATE_TOLERANCE) | np.isnan(strict) | ~is_sized] = np.nan
    return DistanceTable(distances, tolerances, scales)
