"""Records the gradients that a step applies: their norm, and a mark of each."""

from __future__ import annotations

import math
from array import array
from functools import partial
from typing import Any

from .. import marks
from ..budget import Budget
from ..checksums import Measures
from ..instrument import Instrument, Step
from ..log import pack
from ..readback import fetch, then
from .tally import Tally


class Gradients(Instrument):
    name = "gradients"

    def attach(self) -> None:
        self._budget = self.probe.instrument(Budget)
        self._tally = Tally()
        self._absent: set[int] = set()

    def on_gradients(self, step: Step) -> None:
        gradients = step.gradients
        if gradients is None or not self._budget.measures(step):
            return
        measures = self._tally.update(step, gradients)
        absent = {position for position, gradient in enumerate(gradients) if gradient is None}
        if step.updates:  # the earlier optimizers' gradients may have been cleared since
            absent = self._absent.difference(step.held) | absent.intersection(step.held)
        self._absent = absent
        scale = 1.0 if step.gradient_scale is None else fetch(float, step.gradient_scale)
        earlier = step.fields.get("grad_norm", 0.0)
        step.fields["grad_norm"] = then(partial(_norm, step.held), measures, scale, earlier)
        if self._budget.details(step):
            step.fields["gradients"] = then(partial(_marks, absent), measures)


def _norm(held: list[int], measures: Measures, scale: float, earlier: float) -> float:
    norms: Any = measures.norms
    own = math.hypot(*(norms if len(held) == len(norms) else (norms[place] for place in held)))
    return math.hypot(own / (scale or 1.0), earlier)


def _marks(absent: set[int], measures: Measures) -> str:
    packed = array("H", map(marks.mark, measures.digests, measures.norms))
    for position in absent:
        if position < len(packed):
            packed[position] = marks.NONE
    return pack(packed)
