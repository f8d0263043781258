"""Notices gradients that one step has used and the next one uses again."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...checksums.definition import Measures
from ...checksums.dispatch import measure_any
from ...core import Instrument, Step
from ...device.readback import then
from ...device.tensors import gradient_version
from ...models.optimizers import parameters_of

MAX_READINGS = 64


class _Used:
    """One optimizer's gradients as its last step left them, by the id of their parameter."""

    def __init__(self, optimizer: Any, versions: dict[int, tuple[int, int]]) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.versions = versions
        self.readings: list[tuple[list[int], Any]] = []
        self.unwritten: dict[int, tuple[int, ...]] = {}  # before the pass in progress
        # A master copy's gradient is never cleared either, but is replaced and not added to.
        self.added_to: set[int] = set()

    def note_writes(self) -> None:
        unwritten, self.unwritten = self.unwritten, {}
        if unwritten and (optimizer := self.optimizer()) is not None:
            kept = (p for p in parameters_of(optimizer) if id(p) in unwritten)
            self.added_to.update(
                id(p) for p in kept if gradient_version(p.grad) != unwritten[id(p)]
            )


class StaleGradients(Instrument):
    name = "leftovers"

    def attach(self) -> None:
        self._used: dict[int, _Used] = {}

    def on_rank(self) -> None:
        self._used.clear()

    def before_backward(self) -> None:
        for number, used in list(self._used.items()):
            optimizer = used.optimizer()
            kept = [p for p in parameters_of(optimizer) if p.grad is not None] if optimizer else []
            kept = [p for p in kept if id(p) in used.versions]
            if not used.readings:  # later on, backward passes have written to them as well
                kept = [p for p in kept if (id(p.grad), p.grad._version) == used.versions[id(p)]]
            if not kept:
                del self._used[number]
            elif len(used.readings) < MAX_READINGS:
                # Zeroing through `.data` leaves the version as it was, so look at the values.
                used.versions = {id(p): used.versions[id(p)] for p in kept}
                used.readings.append((list(used.versions), measure_any([p.grad for p in kept])))
                used.unwritten = {id(p): gradient_version(p.grad) for p in kept}

    def after_backward(self) -> None:
        for used in self._used.values():
            used.note_writes()

    def on_gradients(self, step: Step) -> None:
        used = self._used.pop(step.optimizer_number, None)
        if used is not None and used.readings:
            used.note_writes()  # an optimizer may step within the pass
            held = ((step.parameters[place], place) for place in step.held)
            positions = {
                id(p): at for p, at in held if p.grad is not None and id(p) in used.added_to
            }
            keys, readings = zip(*used.readings)
            earlier = step.event.carried
            step.event.carried = then(partial(_carried, positions, keys), earlier, *readings)

    def after_update(self, step: Step) -> None:
        versions = {
            id(parameter): (id(gradient), gradient._version)
            for parameter in map(step.parameters.__getitem__, step.held)
            if (gradient := parameter.grad) is not None
        }
        self._used[step.optimizer_number] = _Used(step.optimizer, versions)


def _carried(
    positions: dict[int, int], keys: Any, earlier: Sequence[int], *readings: Measures
) -> Sequence[int]:
    """The parameters whose gradient was not zero before any of the step's backward passes."""
    carried = set(positions)
    for seen, reading in zip(keys, readings):
        carried &= {key for key, norm in zip(seen, reading.norms) if norm != 0}
    return sorted({*earlier, *(positions[key] for key in carried)}) or ()
