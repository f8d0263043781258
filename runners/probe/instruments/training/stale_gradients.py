"""Notices gradients that one step has used and the next one uses again."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

from ...checksums.definition import Measures
from ...checksums.dispatch import measure_any
from ...core import Instrument, Step
from ...device.readback import then
from ...device.tensors import gradient_version, in_chunks
from ...models.optimizers import parameters_of

MAX_READINGS = 64

_grad, _version = attrgetter("grad"), attrgetter("_version")


class _Used:
    """One optimizer's gradients as its last step left them, by the id of their parameter."""

    def __init__(self, optimizer: Any, parameters: list[Any], ids: list[int]) -> None:
        self.optimizer = weakref.ref(optimizer)
        present = bytearray()
        identities: list[int] = []
        versions: list[int] = []
        for chunk in in_chunks(parameters):
            gradients = list(map(_grad, chunk))
            present += (has := bytes(map(is_not, gradients, repeat(None))))
            if 0 in has:
                gradients = list(compress(gradients, has))
            versions += map(_version, gradients)
            identities += map(id, gradients)
        self._left = compress(ids, present), identities, versions
        self.readings: list[tuple[list[int], Any]] = []
        self.unwritten: dict[int, tuple[int, ...]] = {}  # before the pass in progress
        # A master copy's gradient is never cleared either, but is replaced and not added to.
        self.added_to: set[int] = set()

    @cached_property
    def versions(self) -> dict[int, tuple[int, int]]:
        """Most scripts have cleared every gradient before anyone asks."""
        ids, *version = self._left
        return dict(zip(ids, zip(*version)))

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
        self._ids: tuple[list[int], list[int]] = [], []  # a step's `held`, and their ids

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
        parameters = step.parameters
        if len(step.held) < len(parameters):
            parameters = list(map(parameters.__getitem__, step.held))
        if step.held is not self._ids[0] or step.flat:  # flat slices are made afresh
            self._ids = step.held, list(map(id, parameters))
        self._used[step.optimizer_number] = _Used(step.optimizer, parameters, self._ids[1])


def _carried(
    positions: dict[int, int], keys: Any, earlier: Sequence[int], *readings: Measures
) -> Sequence[int]:
    """The parameters whose gradient was not zero before any of the step's backward passes."""
    carried = set(positions)
    for seen, reading in zip(keys, readings):
        carried &= {key for key, norm in zip(seen, reading.norms) if norm != 0}
    return sorted({*earlier, *(positions[key] for key in carried)}) or ()
