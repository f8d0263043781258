"""Puts the probe together, once per process."""

from __future__ import annotations

import atexit
import os

from . import adapters, sketches
from .core import Probe
from .fused import Proofs
from .instrument import Instrument
from .instruments import checkpoints, script, training, waits
from .instruments.budget import Budget
from .instruments.rendezvous import Rounds
from .instruments.versions import Versions
from .trials import Trials

# Instruments are called in this order.
INSTRUMENTS: tuple[type[Instrument], ...] = (
    Trials,
    Budget,
    Versions,
    *training.INSTRUMENTS,
    *checkpoints.INSTRUMENTS,
    *sketches.INSTRUMENTS,
    Proofs,
    *script.INSTRUMENTS,
    *adapters.ADAPTERS,
    *waits.INSTRUMENTS,
    Rounds,
)

_probe: Probe | None = None


def install(run_folder: str) -> Probe:
    """The process's probe. The first call sets it up; nothing is written until there is news."""
    global _probe
    if _probe is None:
        _probe = Probe(run_folder, INSTRUMENTS)
        _probe.tell("attach")
        atexit.register(_probe.close)
        os.register_at_fork(after_in_child=_probe.forked)
    return _probe
