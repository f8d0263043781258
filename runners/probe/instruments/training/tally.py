"""Measures one tensor per parameter, over all the optimizers of a step."""

from __future__ import annotations

import zlib
from array import array
from functools import partial
from typing import Any

from ...checksums import Measures, measure, measure_any
from ...instrument import Step
from ...readback import then
from .frozen import Frozen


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
