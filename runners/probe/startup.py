"""Lists the instruments, and starts the probe with them once per process."""

from __future__ import annotations

import atexit
import os

from .adapters import ADAPTERS
from .backends.oneflow_steps import OneFlowSteps
from .backends.torch_steps import AutogradGrad, TorchSteps
from .core import Instrument, Probe
from .instruments.budget.thinning import Budget, KernelSelfTest
from .instruments.checkpoints.driver import Driver
from .instruments.checkpoints.files import CheckpointFiles
from .instruments.checkpoints.renames import Renames
from .instruments.checkpoints.resuming import Resuming
from .instruments.code.environment import Environment
from .instruments.code.sources import Sources
from .instruments.collectives.calls import Calls
from .instruments.collectives.groups import Groups
from .instruments.collectives.history import CollectiveHistory
from .instruments.copies.instrument import Copies
from .instruments.disk import Disk
from .instruments.exits import Exits, PoolWorkers
from .instruments.heartbeat import Heartbeat
from .instruments.memory import Memory
from .instruments.rendezvous import Rounds
from .instruments.replicas.buffers import Buffers
from .instruments.replicas.optimizer_state import OptimizerStates
from .instruments.script.arguments import Arguments
from .instruments.script.console import Console
from .instruments.script.description import DescriptionWriter, PeftConfig
from .instruments.script.histograms import Histograms
from .instruments.script.loggers import TensorBoardHook, WandbHook
from .instruments.script.metrics import Metrics
from .instruments.script.system import System
from .instruments.timing.cuda_graphs import CudaGraphs
from .instruments.timing.phases import Phases
from .instruments.timing.throughput import Throughput
from .instruments.training.clipping import Clipping
from .instruments.training.data import Batches, Samples
from .instruments.training.engines import Engines
from .instruments.training.epochs import Epochs
from .instruments.training.extra_forwards import ExtraForwards
from .instruments.training.grad_scaler import GradScalers
from .instruments.training.gradient_norms import GradientNorms
from .instruments.training.gradients import Gradients, LocalGradient
from .instruments.training.losses import Losses
from .instruments.training.manual_updates import ManualUpdates
from .instruments.training.modes import Modes
from .instruments.training.module_outputs import ModuleOutputs
from .instruments.training.own_shards import OwnShards
from .instruments.training.pieces import Pieces
from .instruments.training.precision import Precision, Rounding
from .instruments.training.settings import IntendedDivergence, Settings
from .instruments.training.sketches import Randomness, Sketches
from .instruments.training.stale_gradients import StaleGradients
from .instruments.training.state_sketches import StateSketches
from .instruments.training.unreached import Unreached
from .instruments.training.unstepped import Unstepped
from .instruments.training.update_norms import UpdateNorms
from .instruments.training.weights import Weights
from .instruments.versions import Versions
from .models.calls import ModuleCalls
from .models.registry import ModuleRegistry
from .trials.instrument import Trials

# Instruments are called in this order, so a later one may replace a field that an earlier one set.
INSTRUMENTS: tuple[type[Instrument], ...] = (
    Trials,
    Budget,
    Versions,
    ModuleRegistry,
    ModuleCalls,
    TorchSteps,
    AutogradGrad,
    GradScalers,
    Precision,
    Gradients,
    LocalGradient,
    Clipping,
    ManualUpdates,
    Losses,
    StaleGradients,
    Weights,
    Buffers,
    OptimizerStates,
    Settings,
    Batches,
    Throughput,
    Epochs,
    IntendedDivergence,
    Unreached,
    Unstepped,
    Modes,
    ExtraForwards,
    Engines,
    Pieces,
    OwnShards,
    GradientNorms,
    UpdateNorms,
    OneFlowSteps,
    Driver,
    Resuming,
    Renames,
    CheckpointFiles,
    Sketches,
    StateSketches,
    Samples,
    Randomness,
    Rounding,
    ModuleOutputs,
    Copies,
    KernelSelfTest,
    Metrics,
    DescriptionWriter,
    Arguments,
    Sources,
    Environment,
    PeftConfig,
    TensorBoardHook,
    WandbHook,
    System,
    Memory,
    Disk,
    Histograms,
    Console,
    *ADAPTERS,
    Groups,
    CudaGraphs,
    Phases,
    Calls,
    Heartbeat,
    CollectiveHistory,
    PoolWorkers,
    Exits,  # after those that write at the end, since its event closes the log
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
