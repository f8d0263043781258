"""Instruments for weights that are saved, loaded, or held by a process that does not train."""

from __future__ import annotations

from ...core import Instrument
from .driver import Driver
from .files import CheckpointFiles
from .renames import Renames
from .resuming import Resuming

INSTRUMENTS: tuple[type[Instrument], ...] = (Driver, Resuming, Renames, CheckpointFiles)
