"""Instruments for where a rank stands: collectives, heartbeats, stacks and endings."""

from __future__ import annotations

from ..instrument import Instrument

INSTRUMENTS: tuple[type[Instrument], ...] = ()
