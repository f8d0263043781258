"""Instruments that let runs under different strategies be compared."""

from __future__ import annotations

from ..instrument import Instrument
from .arithmetic import Arithmetic
from .outputs import ModuleOutputs
from .parameters import Sketches
from .randomness import Randomness
from .samples import Samples

INSTRUMENTS: tuple[type[Instrument], ...] = (
    Sketches,
    Samples,
    Randomness,
    Arithmetic,
    ModuleOutputs,
)
