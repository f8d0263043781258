"""Instruments for what the script itself logs and prints."""

from __future__ import annotations

from ..instrument import Instrument
from .console import Console
from .describer import Describer
from .metrics import Metrics
from .mirrors import TensorBoardMirror, WandbMirror
from .system import System

INSTRUMENTS: tuple[type[Instrument], ...] = (
    Metrics,
    Describer,
    TensorBoardMirror,
    WandbMirror,
    System,
    Console,
)
