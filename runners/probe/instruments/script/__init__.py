"""Instruments for what the script itself logs and prints."""

from __future__ import annotations

from ...instrument import Instrument
from .arguments import Arguments
from .console import Console
from .describer import Describer
from .metrics import Metrics
from .mirrors import TensorBoardMirror, WandbMirror
from .peft import Peft
from .system import System

INSTRUMENTS: tuple[type[Instrument], ...] = (
    Metrics,
    Describer,
    Arguments,
    Peft,
    TensorBoardMirror,
    WandbMirror,
    System,
    Console,
)
