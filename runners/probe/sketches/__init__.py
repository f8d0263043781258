"""Instruments that let runs under different strategies be compared."""

from __future__ import annotations

from ..instrument import Instrument

INSTRUMENTS: tuple[type[Instrument], ...] = ()
