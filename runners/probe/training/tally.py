"""Measures one tensor per parameter, over all the optimizers of a step."""

from __future__ import annotations

import zlib
from array import array
from functools import partial
from typing import Any

from ..checksums import Measures, measure
from ..instrument import Step
from ..readback import then
from ..tensors import local


def whole_digest(digests: array[int]) -> str:
    """One digest for a list of them."""
    return f"{zlib.crc32(digests):08x}{sum(digests) % 4294967291:08x}"


class Tally:
    """A step's first optimizer has every tensor measured, and each later one only its own."""

    def __init__(self) -> None:
        self._rows: Any = None
        self._measures: Any = None

    def update(self, step: Step, tensors: list[Any]) -> Any:
        """`Measures` in the order of the step's rows, or a `Late` of them."""
        partly = step.updates and step.rows is self._rows
        if partly:
            tensors = [tensors[position] for position in step.held]
        measures = measure(tensors if step.plain else list(map(local, tensors)))
        if partly:
            measures = then(partial(_patched, step.held), self._measures, measures)
        self._rows, self._measures = step.rows, measures
        return measures


def _patched(positions: list[int], old: Measures, new: Measures) -> Measures:
    digests, norms = old.digests[:], old.norms[:]
    for position, digest, norm in zip(positions, new.digests, new.norms):
        digests[position], norms[position] = digest, norm
    return Measures(digests, norms)
