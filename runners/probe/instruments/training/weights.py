"""Records the digest and norm of every parameter, before the first step and after each."""

from __future__ import annotations

import math
import zlib
from array import array
from functools import partial
from typing import Any

from ...checksums.definition import Measures
from ...checksums.dispatch import measure, measure_any
from ...core import Instrument, Step
from ...device.readback import fetch, then
from ...device.tensors import local
from ...log import pack
from ..budget.thinning import WHOLE_STEPS, Budget
from .frozen import EVERY, Frozen, frozen_positions

_IDENTITY = ("model", "name", "shape", "dtype")


class Weights(Instrument):
    name = "weights"

    def attach(self) -> None:
        self._budget = self.probe.instrument(Budget)
        self._tally = Tally()
        self.on_rank()

    def on_rank(self) -> None:
        # The last step that was measured: its number, its rows and its measures.
        self.latest: tuple[int, list[dict[str, Any]], Any] | None = None
        self._non_finite: set[int] = set()
        self._sentinel = 0
        self._frozen: tuple[Any, Frozen | None] = (None, None)  # with the rows that it is for
        self._has_told_of_frozen = False

    def read_baseline(self, step: Step) -> None:
        self._record(step, detailed=True)
        assert self.latest is not None
        tensors = list(map(local, step.parameters))
        firsts = [_first_value(tensor) for tensor in tensors]
        sizes = [0 if tensor is None else tensor.numel() for tensor in tensors]
        step.fields["constant"] = then(partial(_constant, sizes), self.latest[2], *firsts)
        learning = [place for place in step.held if step.parameters[place].grad is not None]
        trainable = [place for place in step.held if step.parameters[place].requires_grad]
        choices = learning or trainable or step.held or [0]
        self._sentinel = min(choices, key=lambda place: sizes[place] or 1e18)

    def before_update(self, step: Step) -> None:
        """One small parameter shows whether the script rewrote the weights between two steps."""
        if step.updates or self.latest is None:
            return
        number, rows, measures = self.latest
        if number == step.number - 1 and _is_same_parameter(self._sentinel, rows, step.rows):
            if (frozen := self._frozen[1]) and self._sentinel in frozen.positions:
                return
            now = measure_in(step, [step.parameters[self._sentinel]])
            step.fields["edited"] = then(partial(_edited, self._sentinel), measures, now)

    def after_update(self, step: Step) -> None:
        if self._budget.measures(step):
            with self._budget.timing():
                self._record(step, self._budget.details(step))

    def _record(self, step: Step, detailed: bool) -> None:
        frozen = self._frozen_in(step)
        measures = self._tally.update(step, step.parameters, frozen)
        if measures is None:
            return
        if frozen and not step.updates:
            step.fields["changed"] = then(lambda _, n=step.number: frozen.changes_at(n), measures)
        self.latest = (step.number, step.rows, measures)
        if step.is_written:  # the next step must still find a NaN to be new
            return
        event = step.event
        event.digest = then(lambda now: whole_digest(now.digests), measures)
        if detailed:
            event.digests = then(lambda now: pack(now.digests), measures)
            event.norms = then(lambda now: pack(array("f", now.norms)), measures)
        event.non_finite = then(self._newly_non_finite, measures, event.non_finite)

    def _frozen_in(self, step: Step) -> Frozen | None:
        if step.rows is not self._frozen[0]:
            positions = frozen_positions(step)
            self._frozen = step.rows, Frozen(positions) if positions else None
        elif self._frozen[1] and step.number > WHOLE_STEPS and not self._has_told_of_frozen:
            self._has_told_of_frozen = True
            thinned = {"step": step.number, "every": EVERY, "what": "frozen", "reason": "frozen"}
            self.probe.emit_late("thinned", thinned)
        return self._frozen[1]

    def _newly_non_finite(self, measures: Measures, earlier: Any) -> Any:
        broken = set()
        if not math.isfinite(sum(measures.norms)):
            broken = {place for place, norm in enumerate(measures.norms) if not math.isfinite(norm)}
        newly = {*(broken - self._non_finite), *earlier}
        self._non_finite = broken
        return sorted(newly) or ()


def _is_same_parameter(position: int, old: list[dict[str, Any]], new: list[dict[str, Any]]) -> bool:
    """The rows change with a new optimizer, as in each round of federated averaging."""
    if position >= min(len(old), len(new)):
        return False
    return old is new or all(old[position][key] == new[position][key] for key in _IDENTITY)


def _first_value(tensor: Any) -> Any:
    if tensor is None or tensor.is_sparse or not tensor.numel() or not tensor.is_floating_point():
        return 0.0
    return fetch(float, tensor[(0,) * tensor.dim()])


def _constant(sizes: list[int], measures: Measures, *firsts: float) -> list[int]:
    return [
        position
        for position, (size, norm, first) in enumerate(zip(sizes, measures.norms, firsts))
        if math.isclose(norm, abs(first) * math.sqrt(size), rel_tol=1e-5)
    ]


def _edited(position: int, before: Measures, now: Measures) -> str | None:
    return None if before.digests[position] == now.digests[0] else f"{now.digests[0]:016x}"


def whole_digest(digests: array[int]) -> str:
    """One digest for a list of them."""
    return f"{zlib.crc32(digests):08x}{sum(digests) % 4294967291:08x}"


def measure_in(step: Step, tensors: list[Any]) -> Any:
    return measure(tensors) if step.plain else measure_any(tensors)


class Tally:
    """A step's first optimizer has every tensor measured, and each later one only its own."""

    def __init__(self) -> None:
        self._rows: Any = None
        self._measures: Any = None

    def update(self, step: Step, tensors: list[Any], frozen: Frozen | None = None) -> Any:
        """`Measures` in the order of the rows, or a `Late` of them; None where `frozen` says so."""
        if not step.updates or step.rows is not self._rows:
            read = partial(measure_in, step)
            measures = frozen.measure(step, read) if frozen else read(tensors)
        elif (measures := self._measures) is not None:
            held = [at for at in step.held if at not in frozen.positions] if frozen else step.held
            own = measure_in(step, [tensors[position] for position in held])
            measures = then(partial(_patched, held), measures, own)
        self._rows, self._measures = step.rows, measures
        return measures


def _patched(positions: list[int], old: Measures, new: Measures) -> Measures:
    digests, norms = old.digests[:], old.norms[:]
    for position, digest, norm in zip(positions, new.digests, new.norms):
        digests[position], norms[position] = digest, norm
    return Measures(digests, norms)
