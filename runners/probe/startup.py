"""Lists the instruments, and starts the probe with them once per process."""

from __future__ import annotations

import atexit
import os

from .adapters import ADAPTERS
from .backends.oneflow_steps import OneFlowSteps
from .backends.torch_steps import Grads, Steps
from .core import Instrument, Probe
from .gpu_kernels.selection import Proofs
from .instruments import checkpoints, script, waits
from .instruments.budget.thinning import Budget
from .instruments.rendezvous import Rounds
from .instruments.training.data import Batches, Samples
from .instruments.training.engines import Engines
from .instruments.training.grad_scaler import Scalers
from .instruments.training.gradients import Clipping, Gradients, OwnGradient
from .instruments.training.losses import Losses
from .instruments.training.manual_updates import ByHand
from .instruments.training.module_outputs import ModuleOutputs
from .instruments.training.precision import Arithmetic, Precision
from .instruments.training.settings import Intentions, Settings
from .instruments.training.sketches import Randomness, Sketches
from .instruments.training.stale_gradients import Leftovers
from .instruments.training.weights import Weights
from .instruments.versions import Versions
from .models.registry import Registry
from .trials import Trials

# Instruments are called in this order, so a later one may replace a field that an earlier one set.
INSTRUMENTS: tuple[type[Instrument], ...] = (
    Trials,
    Budget,
    Versions,
    Registry,
    Steps,
    Grads,
    Scalers,
    Precision,
    Gradients,
    OwnGradient,
    Clipping,
    ByHand,
    Losses,
    Leftovers,
    Weights,
    Settings,
    Batches,
    Intentions,
    Engines,
    OneFlowSteps,
    *checkpoints.INSTRUMENTS,
    Sketches,
    Samples,
    Randomness,
    Arithmetic,
    ModuleOutputs,
    Proofs,
    *script.INSTRUMENTS,
    *ADAPTERS,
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
