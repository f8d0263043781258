"""Tells whether weights have been updated since a backward pass, without waiting for a device.

A version counter shows most writes, but none through `.data`. Those show in the values, which on a
GPU arrive too late to decide by. There the answers that have arrived decide the next: whether
cleared gradients mean an update, and how many passes there are to one.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from ...checksums.definition import Measures
from ...checksums.dispatch import measure_any
from ...device.readback import Late, is_ready, resolve, then
from ...device.tensors import GradientVersions, gradient_versions
from .manual_optimizers import ManualOptimizer

MAX_VALUES = 1 << 20  # that are read, of the smallest weights
MAX_UNDECIDED = 1024
NEGLIGIBLE = 1e-6  # a gradient, beside its weights, whose update may be rounded away

_form = attrgetter("shape", "dtype", "device")


@dataclass
class _Watched:
    """The weights as a pass left them."""

    number: int  # of the pass
    places: list[int]  # among the optimizer's parameters
    forms: list[Any]
    versions: list[tuple[int, int]]
    gradient_versions: GradientVersions
    sample: list[int]  # among `places`
    measures: Any  # of those, and then of their gradients
    is_counted: bool = False  # as an update, recorded or missed


class WeightChanges:
    def __init__(self) -> None:
        self.missed = 0  # updates that were not known for such in time
        self.are_unknown = False  # the last answer was a guess that nothing had changed
        self._watched = _Watched(0, [], [], [], {}, [], None)
        self._undecided: deque[tuple[Any, bool, _Watched]] = deque(maxlen=MAX_UNDECIDED)
        self._clearing_tells = False
        self._updated_at = self._period = 0  # in passes

    def watch(self, optimizer: ManualOptimizer, gradients: dict[int, Any], is_kept: bool) -> None:
        """A pass has ended. `is_kept`: its gradients are in the parameters' `grad`."""
        steady = gradients.keys() - optimizer.changed_in_forward()
        parameters = optimizer.parameters()
        places = [place for place, one in enumerate(parameters) if id(one) in steady]
        weights = [parameters[place] for place in places]
        sample: list[int] = []
        size = 0
        for at in sorted(range(len(weights)), key=lambda at: weights[at].numel()):
            size += weights[at].numel()
            if size > MAX_VALUES and len(sample) >= 2:
                break
            sample.append(at)
        read = [weights[at] for at in sample]
        self._watched = _Watched(
            self._watched.number + 1,
            places,
            list(map(_form, weights)),
            [_version(optimizer, one) for one in weights],
            gradient_versions(weights) if is_kept else {},
            sample,
            measure_any([*read, *(gradients[id(one)] for one in read)]),
        )

    def are_gradients_cleared(self, optimizer: ManualOptimizer) -> bool:
        now, before = gradient_versions(optimizer.parameters()), self._watched.gradient_versions
        return bool(before) and all(now.get(key) != version for key, version in before.items())

    def were_made(self, optimizer: ManualOptimizer) -> bool:
        watched, parameters, self.are_unknown = self._watched, optimizer.parameters(), False
        weights = [parameters[place] for place in watched.places if place < len(parameters)]
        if not weights or list(map(_form, weights)) != watched.forms:  # moved or converted
            return False
        written = {
            at for at, one in enumerate(weights) if _version(optimizer, one) != watched.versions[at]
        }
        # A write that leaves the values as they are, as a mask does, counts only if most have one.
        if len(written) > len(weights) // 2:
            return True
        now = measure_any([weights[at] for at in watched.sample])
        is_late = isinstance(now, Late)
        # Of bare tensors, one may be an input that is being perturbed.
        if not optimizer.is_bare and written.difference(() if is_late else watched.sample):
            return True
        least = len(watched.sample) // 2 + 1 if optimizer.is_bare else 1
        answer = then(partial(_compare, least), watched.measures, now)
        is_cleared = self.are_gradients_cleared(optimizer)
        if not is_late and answer is not None:
            watched.is_counted = answer
            if not answer and is_cleared:  # training is over, or these passes are for other ends
                self._period = 0
            self._learn(answer, is_cleared, watched)
            return bool(answer)
        while self._undecided and is_ready(self._undecided[0][0]):
            earlier, was_cleared, of_pass = self._undecided.popleft()
            self._learn(resolve(earlier), was_cleared, of_pass)
        is_due = self._period > 0 and (watched.number - self._updated_at) % self._period == 0
        watched.is_counted = guess = is_due or (is_cleared and self._clearing_tells)
        if is_late:
            self._undecided.append((answer, is_cleared, watched))
            self.are_unknown = not guess
        return guess

    def _learn(self, is_update: bool | None, is_cleared: bool, watched: _Watched) -> None:
        if is_update is None:
            return
        if is_cleared:
            self._clearing_tells = is_update
        if is_update and watched.number > self._updated_at:
            self._period, self._updated_at = watched.number - self._updated_at, watched.number
            self.missed += not watched.is_counted and watched is not self._watched
        elif not is_update and watched.is_counted:
            self._period = 0


def _version(optimizer: ManualOptimizer, weight: Any) -> tuple[int, int]:
    """A script may also put a new parameter in the old one's place."""
    return 0 if optimizer.is_bare else id(weight), weight._version


def _compare(least: int, before: Measures, now: Measures) -> bool | None:
    """None where the values cannot tell: a NaN stays, and so do weights with no gradient."""
    if sum(old != new for old, new in zip(before.digests, now.digests)) >= least:
        return True
    weights, gradients = before.norms[: len(now.norms)], before.norms[len(now.norms) :]
    is_unknown = not math.isfinite(sum(weights)) or sum(gradients) <= NEGLIGIBLE * sum(weights)
    return None if is_unknown else False
