"""Instruments for what the script itself logs and prints."""

from __future__ import annotations

from ..instrument import Instrument

INSTRUMENTS: tuple[type[Instrument], ...] = ()
