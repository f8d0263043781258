"""Records the gradients: their norm, a mark of each, and one as this rank alone computed it."""

from __future__ import annotations

import math
import weakref
from array import array
from collections import deque
from functools import partial
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

from ...checksums.definition import Measures
from ...checksums.dispatch import Replay, host_kernel, measure
from ...checksums.gradient_marks import mark
from ...checksums.summaries import mark_all
from ...core import Instrument, Step
from ...device.readback import fetch, then
from ...models.optimizers import Engine
from ..budget.thinning import Budget
from .weights import StepMeasures

# The local gradient is that of one of the first parameters that learn, up to this size.
CANDIDATES, MAX_VALUES = 4, 1 << 20

_norms = attrgetter("norms")


class Gradients(Instrument):
    """Those that the optimizer applies."""

    name = "gradients"
    backends = ("torch", "oneflow")

    _read: tuple[Any, int, Any] = (None, 0, None)  # an event, its step's `updates`, and the norms

    def attach(self) -> None:
        self._budget = self.probe.instrument(Budget)
        self._measures = StepMeasures()
        self._present = b""  # for each position, whether it had a gradient in this step

    def on_baseline(self, step: Step) -> None:
        if step.backend.name == "torch":
            host_kernel().get()  # it also makes the marks of gradients on a GPU

    def read_gradients(self, step: Step) -> None:
        if (gradients := step.gradients) is None:
            return
        if self._budget.measures(step):
            with self._budget.timing():
                norms = self._measure(step, gradients)
        elif (norms := step.backend.quick_norms([gradients[at] for at in step.held])) is not None:
            norms = then(partial(_by_position, step.held, len(gradients)), norms)
        else:
            return
        _add_norm(step, then(partial(_norm, step.held), norms))
        self._read = step.event, step.updates, norms

    def norms_of(self, step: Step) -> Any:
        """By position, of the gradients that have just been read, as they are; or None."""
        event, updates, norms = self._read
        return norms if event is step.event and updates == step.updates else None

    def _measure(self, step: Step, gradients: list[Any]) -> Any:
        measures = self._measures.update(step, gradients)
        present = bytes(map(is_not, gradients, repeat(None)))
        if step.updates:  # the earlier optimizers' gradients may have been cleared since
            earlier = bytearray(self._present[: len(present)].ljust(len(present), b"\1"))
            for position in step.held:
                earlier[position] = present[position]
            present = bytes(earlier)
        self._present = present
        self._budget.record_marks(step, then(mark_all, measures, present))
        return then(_norms, measures)


def _add_norm(step: Step, norm: Any) -> None:
    scale = 1.0 if step.gradient_scale is None else fetch(float, step.gradient_scale)
    step.event.grad_norm = then(_joined, norm, scale, step.event.grad_norm or 0.0)


def _joined(norm: float, scale: float, earlier: float) -> float:
    return math.hypot(norm / (scale or 1.0), earlier)


def _by_position(held: list[int], count: int, norms: list[float]) -> array[float]:
    found = dict(zip(held, norms))
    return array("d", [found.get(position, math.nan) for position in range(count)])


def _norm(held: list[int], norms: array[float]) -> float:
    return math.hypot(*(norms if len(held) == len(norms) else map(norms.__getitem__, held)))


class LocalGradient(Instrument):
    """One gradient as this rank computed it, before an all-reduce makes all ranks' alike.

    It is that of a small parameter near the model's input: a NaN anywhere above flows down to it,
    and it is equal on two ranks only if their data is.
    """

    name = "own_gradient"

    def attach(self) -> None:
        self._listen: Any = None
        self._handle: Any = None
        self._replay = Replay()
        self.on_rank()

    def on_rank(self) -> None:
        self._rows: Any = None
        # The optimizer that holds the parameter, its group and its place in that group.
        self._source: tuple[weakref.ref[Any], int, int] | None = None
        self._mark: Any = None
        self._passes = 0  # since the last update
        self._usual: deque[int] = deque([1], maxlen=2)  # in the last steps

    def on_gradients(self, step: Step) -> None:
        if self._passes:
            self._usual.append(self._passes)
            self._passes = 0
        if self._mark is not None:
            step.event.own_gradient, self._mark = self._mark, None
        if step.rows is not self._rows and self.probe.log.world_size > 1:
            self._rows, self._source = step.rows, _choose(step)

    def before_backward(self) -> None:
        # The hook lasts one pass, so that a model that is copied or saved carries none.
        self.after_backward()
        self._passes += 1
        if (parameter := self._parameter()) is not None and parameter.requires_grad:
            if not parameter.is_cpu and self._passes < min(self._usual):
                return  # only the last pass counts, and each look is a launch
            self._listen = self._listen or self.probe.listener(self, self._accumulated)
            self._handle = parameter.register_post_accumulate_grad_hook(self._listen)

    def after_backward(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def _parameter(self) -> Any:
        if self._source is None or (optimizer := self._source[0]()) is None:
            return None
        try:
            return optimizer.param_groups[self._source[1]]["params"][self._source[2]]
        except IndexError:
            return None

    def _accumulated(self, parameter: Any) -> None:
        if (gradient := parameter.grad) is not None:
            self._mark = then(_first_mark, measure([gradient], self._replay))


def _first_mark(measures: Measures) -> int:
    return mark(measures.digests[0], measures.norms[0])


def _choose(step: Step) -> tuple[weakref.ref[Any], int, int] | None:
    # An engine may reduce a gradient before this hook would see it.
    if not step.plain or isinstance(step.optimizer, Engine):
        return None
    learning = [place for place in step.held if step.parameters[place].grad is not None]
    sizes = {place: math.prod(step.rows[place].shape) for place in learning[:CANDIDATES]}
    # The gradient of a few values, such as a scalar's, can be equal on two ranks by chance.
    fitting = [place for place, size in sizes.items() if 8 <= size <= MAX_VALUES]
    if not fitting:
        return None
    chosen = step.parameters[min(fitting, key=sizes.__getitem__)]
    for number, group in enumerate(step.optimizer.param_groups):
        for place, parameter in enumerate(group["params"]):
            if parameter is chosen:
                return weakref.ref(step.optimizer), number, place
    return None
