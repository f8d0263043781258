"""Records the gradients that a step applies: their norm, and a mark of each."""

from __future__ import annotations

import math
import sys
from array import array
from functools import partial
from typing import Any

from ... import gradient_marks as marks
from ...checksums import Measures
from ...instrument import Instrument, Step
from ...log import pack
from ...readback import fetch, then
from ...tensors import local
from ..budget import Budget
from ..versions import torch_version
from .tally import Tally


class Gradients(Instrument):
    name = "gradients"

    def attach(self) -> None:
        self._budget = self.probe.instrument(Budget)
        self._tally = Tally()
        self._absent: set[int] = set()

    def read_gradients(self, step: Step) -> None:
        gradients = step.gradients
        if gradients is not None and self._budget.measures(step):
            with self._budget.timing():
                self._measure(step, gradients)
        elif gradients is not None:
            _take_norm_only(step, [local(gradients[position]) for position in step.held])

    def _measure(self, step: Step, gradients: list[Any]) -> None:
        measures = self._tally.update(step, gradients)
        absent = {position for position, gradient in enumerate(gradients) if gradient is None}
        if step.updates:  # the earlier optimizers' gradients may have been cleared since
            absent = self._absent.difference(step.held) | absent.intersection(step.held)
        self._absent = absent
        _add_norm(step, then(partial(_norm, step.held), measures))
        if self._budget.details(step):
            step.fields["gradients"] = then(partial(_marks, absent), measures)


def _take_norm_only(step: Step, gradients: list[Any]) -> None:
    """On a GPU that takes a few launches, so a step without checksums still has its norm."""
    torch = sys.modules["torch"]
    present = [gradient for gradient in gradients if gradient is not None and gradient.numel()]
    kinds = {(gradient.device, gradient.dtype, gradient.layout) for gradient in present}
    if len(kinds) != 1 or not present[0].is_cuda or present[0].layout is not torch.strided:
        return
    if (
        present[0].is_floating_point()
        and present[0].element_size() in (2, 4)
        and torch_version() >= (2, 4)
    ):
        norms = torch.stack(torch._foreach_norm(present, 2, dtype=torch.float32))
        _add_norm(step, fetch(lambda own: math.hypot(*own.tolist()), norms))


def _add_norm(step: Step, norm: Any) -> None:
    scale = 1.0 if step.gradient_scale is None else fetch(float, step.gradient_scale)
    step.fields["grad_norm"] = then(_joined, norm, scale, step.fields.get("grad_norm", 0.0))


def _joined(norm: float, scale: float, earlier: float) -> float:
    return math.hypot(norm / (scale or 1.0), earlier)


def _norm(held: list[int], measures: Measures) -> float:
    norms: Any = measures.norms
    return math.hypot(*(norms if len(held) == len(norms) else (norms[place] for place in held)))


def _marks(absent: set[int], measures: Measures) -> str:
    packed = array("H", map(marks.mark, measures.digests, measures.norms))
    for position in absent:
        if position < len(packed):
            packed[position] = marks.NONE
    return pack(packed)
