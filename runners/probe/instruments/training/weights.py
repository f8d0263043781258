"""Records the digest and norm of every parameter, before the first step and after each."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, cast

from ...checksums.definition import Measures, whole_digest
from ...checksums.dispatch import Replay
from ...core import Instrument, Step
from ...device.readback import then
from ...events import BaselineEvent, ParameterRow, ThinnedEvent
from ...log import pack
from ..budget.thinning import FULL_STEPS, Budget
from .frozen import EVERY, FrozenParameters, frozen_positions

_identity = attrgetter("model", "name", "shape", "dtype")


class Weights(Instrument):
    name = "weights"
    backends = ("torch", "oneflow")

    def attach(self) -> None:
        self._budget = self.probe.instrument(Budget)
        self._measures, self._replay = StepMeasures(), Replay()
        self.on_rank()

    def on_rank(self) -> None:
        # The last step that was measured: its number, its rows and its measures.
        self._latest: tuple[int, Sequence[ParameterRow], Any] | None = None
        self._non_finite: set[int] = set()
        self._sentinel = 0
        self._frozen: FrozenParameters | None = None
        self._frozen_rows: Sequence[ParameterRow] | None = None  # those that it is for
        self._has_told_of_frozen = False

    def read_baseline(self, step: Step) -> None:
        self._record(step, detailed=True)
        assert self._latest is not None
        backend = step.backend
        tensors = list(map(backend.local, step.parameters))
        sizes = [0 if tensor is None else tensor.numel() for tensor in tensors]
        firsts = [backend.first_value(one) if size else 0.0 for one, size in zip(tensors, sizes)]
        baseline = cast(BaselineEvent, step.event)
        baseline.constant = then(partial(_constant, sizes), self._latest[2], *firsts)
        learning = [place for place in step.held if step.parameters[place].grad is not None]
        trainable = [place for place in step.held if step.parameters[place].requires_grad]
        choices = learning or trainable or step.held
        self._sentinel = min(choices, key=lambda place: sizes[place] or 1e18, default=0)

    def before_update(self, step: Step) -> None:
        """One small parameter shows whether the script rewrote the weights between two steps."""
        if step.updates or self._latest is None:
            return
        number, rows, measures = self._latest
        if number == step.number - 1 and _is_same_parameter(self._sentinel, rows, step.rows):
            if self._frozen and self._sentinel in self._frozen.positions:
                return
            now = step.measure([step.parameters[self._sentinel]], self._replay)
            step.event.edited = then(partial(_edited, self._sentinel), measures, now)

    def after_update(self, step: Step) -> None:
        if self._budget.measures(step):
            with self._budget.timing():
                self._record(step, self._budget.details(step))

    def _record(self, step: Step, detailed: bool) -> None:
        frozen = self._frozen_in(step)
        measures = self._measures.update(step, step.parameters, frozen)
        if measures is None:
            return
        if frozen and not step.updates:
            step.event.changed = then(lambda _, n=step.number: frozen.changes_at(n), measures)
        self._latest = (step.number, step.rows, measures)
        if step.is_written:  # the next step must still find a NaN to be new
            return
        event = step.event
        event.digest = then(lambda now: whole_digest(now.digests), measures)
        if detailed:
            event.digests = then(lambda now: pack(now.digests), measures)
            event.norms = then(lambda now: pack(array("f", now.norms)), measures)
        event.non_finite = then(self._newly_non_finite, measures, event.non_finite)

    def _frozen_in(self, step: Step) -> FrozenParameters | None:
        if step.rows is not self._frozen_rows:
            positions = frozen_positions(step)
            self._frozen = FrozenParameters(positions) if positions else None
            self._frozen_rows = step.rows
        elif self._frozen and step.number > FULL_STEPS and not self._has_told_of_frozen:
            self._has_told_of_frozen = True
            self.probe.emit_late(
                ThinnedEvent(step=step.number, every=EVERY, what="frozen", reason="frozen")
            )
        return self._frozen

    def _newly_non_finite(self, measures: Measures, earlier: Sequence[int]) -> Sequence[int]:
        if math.isfinite(sum(measures.norms)):
            self._non_finite = set()
            return earlier
        broken = {place for place, norm in enumerate(measures.norms) if not math.isfinite(norm)}
        newly = {*(broken - self._non_finite), *earlier}
        self._non_finite = broken
        return sorted(newly) or ()


def _is_same_parameter(at: int, old: Sequence[ParameterRow], new: Sequence[ParameterRow]) -> bool:
    """The rows change with a new optimizer, as in each round of federated averaging."""
    return at < min(len(old), len(new)) and (old is new or _identity(old[at]) == _identity(new[at]))


def _constant(sizes: list[int], measures: Measures, *firsts: float) -> list[int]:
    return [
        position
        for position, (size, norm, first) in enumerate(zip(sizes, measures.norms, firsts))
        if math.isclose(norm, abs(first) * math.sqrt(size), rel_tol=1e-5)
    ]


def _edited(position: int, before: Measures, now: Measures) -> str | None:
    return None if before.digests[position] == now.digests[0] else f"{now.digests[0]:016x}"


class StepMeasures:
    """Measures one tensor per parameter, over all the optimizers of a step.

    The first optimizer has every tensor measured, and each later one only its own.
    """

    def __init__(self) -> None:
        self._rows: Any = None
        self._measures: Any = None
        self._replay = Replay()

    def update(self, step: Step, tensors: list[Any], frozen: FrozenParameters | None = None) -> Any:
        """`Measures` in the order of the rows, or a `Late` of them; None where `frozen` says so."""
        if not step.updates or step.rows is not self._rows:
            measures = frozen.measure(step) if frozen else step.measure(tensors, self._replay)
        elif (measures := self._measures) is not None:
            held = [at for at in step.held if at not in frozen.positions] if frozen else step.held
            own = step.measure([tensors[position] for position in held])
            measures = then(partial(_patched, held), measures, own)
        self._rows, self._measures = step.rows, measures
        return measures


def _patched(positions: list[int], old: Measures, new: Measures) -> Measures:
    digests, norms = old.digests[:], old.norms[:]
    for position, digest, norm in zip(positions, new.digests, new.norms):
        digests[position], norms[position] = digest, norm
    return Measures(digests, norms)
