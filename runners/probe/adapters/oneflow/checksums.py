"""The fields of a step that come from the values of its weights and gradients."""

from __future__ import annotations

import math
import weakref
from array import array
from typing import Any

from ...checksums import gradient_marks as marks
from ...checksums.definition import Measures
from ...core import Step
from ...instruments.training.weights import whole_digest
from ...log import pack
from ...models.optimizers import parameters_of
from .tensors import is_here, measure


class Checksums:
    def __init__(self) -> None:
        self._latest: tuple[int, Any, Measures] | None = None  # step, rows and weights
        self._sentinel: int | None = None  # a small parameter, which shows edits between steps
        self._early: int | None = None  # its digest before an update that has a closure
        self._non_finite: set[int] = set()
        self._marks = array("H")
        # By number, the optimizers that have stepped since the last `zero_grad`, and the ids of
        # their parameters whose gradients were not zero before any backward pass since.
        self._uncleared: dict[int, weakref.ref[Any]] = {}
        self._carried: dict[int, set[int]] = {}

    def baseline(self, step: Step, parameters: list[Any]) -> None:
        firsts = [0.0] * len(parameters)
        measures = measure(parameters, firsts)
        self._add_weights(step, measures, detailed=True)
        sizes = [math.prod(row["shape"]) for row in step.rows]
        step.fields["constant"] = [
            position
            for position, norm in enumerate(measures.norms)
            if math.isclose(norm, abs(firsts[position]) * sizes[position] ** 0.5, rel_tol=1e-5)
        ]
        held = [at for at in step.held if sizes[at]]
        learning = [at for at in held if parameters[at].grad is not None]  # none before a closure
        self._sentinel = min(learning or held, key=sizes.__getitem__, default=None)

    def weights(self, step: Step, parameters: list[Any], detailed: bool) -> None:
        self._add_weights(step, measure(parameters), detailed)

    def read_sentinel(self, parameters: list[Any]) -> None:
        """A closure's gradients are read only after the update, which is too late for this."""
        if self._sentinel is not None and self._sentinel < len(parameters):
            self._early = measure([parameters[self._sentinel]]).digests[0]

    def gradients(self, step: Step, parameters: list[Any], detailed: bool) -> None:
        gradients = [parameter.grad for parameter in parameters]
        before = self._sentinel_before(step)
        sentinel = [parameters[at] for at in before]
        digests, norms = measure(gradients + sentinel)
        early, self._early = self._early, None
        if before and (found := digests[-1] if early is None else early) not in before.values():
            step.fields["edited"] = f"{found:016x}"
        earlier = step.fields.get("grad_norm") or 0.0
        step.fields["grad_norm"] = math.hypot(earlier, *(norms[at] for at in step.held))
        # An earlier optimizer's gradients may have been cleared since.
        partly = step.updates and len(self._marks) == len(gradients)
        if not partly:
            self._marks = array("H", [marks.NONE] * len(gradients))
        for at in step.held if partly else range(len(gradients)):
            real = gradients[at] is not None
            self._marks[at] = marks.mark(digests[at], norms[at]) if real else marks.NONE
        if detailed:
            step.fields["gradients"] = pack(self._marks)
        left = self._carried.get(step.optimizer_number, ())
        # A master copy, which is in no module, has its gradient replaced and not added to.
        carried = [
            at for at in step.held if id(parameters[at]) in left and "module" in step.rows[at]
        ]
        step.fields["carried"] = sorted({*carried, *(step.fields.get("carried") or ())}) or None

    def used(self, number: int, optimizer: Any) -> None:
        self._uncleared[number] = weakref.ref(optimizer)
        self._carried.pop(number, None)

    def cleared(self) -> None:
        self._uncleared, self._carried = {}, {}

    def before_backward(self) -> None:
        """A script may clear its gradients by hand, so without a `zero_grad` the values decide."""
        for number, reference in list(self._uncleared.items()):
            optimizer = reference()
            held = list(filter(is_here, parameters_of(optimizer))) if optimizer else []
            norms = measure([parameter.grad for parameter in held]).norms
            left = {id(parameter) for parameter, norm in zip(held, norms) if norm}
            self._carried[number] = left & self._carried.get(number, left)
            if not self._carried[number]:
                del self._uncleared[number], self._carried[number]

    def _sentinel_before(self, step: Step) -> dict[int, int]:
        if step.updates or self._latest is None or self._sentinel is None:
            return {}
        number, rows, measures = self._latest
        if number != step.number - 1 or rows is not step.rows or self._sentinel >= len(rows):
            return {}
        return {self._sentinel: measures.digests[self._sentinel]}

    def _add_weights(self, step: Step, measures: Measures, detailed: bool) -> None:
        self._latest = step.number, step.rows, measures
        fields = step.fields
        fields["digest"] = whole_digest(measures.digests)
        if detailed:
            fields.update(digests=pack(measures.digests), norms=pack(array("f", measures.norms)))
        broken = {at for at, norm in enumerate(measures.norms) if not math.isfinite(norm)}
        newly = (broken - self._non_finite).union(fields.get("non_finite") or ())
        fields["non_finite"], self._non_finite = sorted(newly) or None, broken
