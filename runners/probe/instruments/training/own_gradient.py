"""Records one gradient as this rank computed it, before an all-reduce makes all ranks' alike.

It is that of a small parameter near the model's input: a NaN anywhere above flows down to it, and
it is equal on two ranks only if their data is.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

from ... import gradient_marks as marks
from ...checksums import measure
from ...instrument import Instrument, Step
from ...readback import then
from .engine import Engine

CANDIDATES = 4  # the first parameters that learn
MOST_VALUES = 1 << 20


class OwnGradient(Instrument):
    name = "own_gradient"

    def attach(self) -> None:
        self._listen: Any = None
        self._handle: Any = None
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
            step.fields["own_gradient"], self._mark = self._mark, None
        if step.rows is not self._rows and self.probe.journal.world_size > 1:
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
        if parameter.grad is not None:
            self._mark = then(_mark, measure([parameter.grad]))


def _choose(step: Step) -> tuple[weakref.ref[Any], int, int] | None:
    # An engine may reduce a gradient before this hook would see it.
    if not step.plain or isinstance(step.optimizer, Engine):
        return None
    learning = [place for place in step.held if step.parameters[place].grad is not None]
    sizes = {place: math.prod(step.rows[place]["shape"]) for place in learning[:CANDIDATES]}
    # The gradient of a few values, such as a scalar's, can be equal on two ranks by chance.
    fitting = [place for place, size in sizes.items() if 8 <= size <= MOST_VALUES]
    if not fitting:
        return None
    chosen = step.parameters[min(fitting, key=sizes.__getitem__)]
    for number, group in enumerate(step.optimizer.param_groups):
        for place, parameter in enumerate(group["params"]):
            if parameter is chosen:
                return weakref.ref(step.optimizer), number, place
    return None


def _mark(measures: Any) -> int:
    return marks.mark(measures.digests[0], measures.norms[0])
