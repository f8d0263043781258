"""The detectors that every attempt gets, and the kinds of finding that they declare."""

from tracker.detectors.base import Detector, FindingKind
from tracker.detectors.buffer_desync.detector import BufferDesync
from tracker.detectors.collective_mismatch import CollectiveMismatch
from tracker.detectors.crash.detector import Crash
from tracker.detectors.duplicate_data import DuplicateData
from tracker.detectors.empty_loss import EmptyLoss
from tracker.detectors.frozen_parameters import FrozenParameters
from tracker.detectors.hang.detector import Hang
from tracker.detectors.hyperparameter_desync import HyperparameterDesync
from tracker.detectors.incomplete_checkpoint import IncompleteCheckpoint
from tracker.detectors.inexact_resume.detector import InexactResume
from tracker.detectors.loss_spike import LossSpike
from tracker.detectors.memory_growth.disk import DiskGrowth
from tracker.detectors.memory_growth.memory import MemoryGrowth
from tracker.detectors.non_finite import NonFinite
from tracker.detectors.optimizer_desync import OptimizerDesync
from tracker.detectors.overflow_disagreement import OverflowDisagreement
from tracker.detectors.repeated_data.detector import RepeatedData
from tracker.detectors.replica_desync import ReplicaDesync
from tracker.detectors.stale_checkpoint import StaleSave
from tracker.detectors.stale_copy.detector import StaleCopy
from tracker.detectors.stale_gradients import StaleGradients
from tracker.detectors.straggler import Straggler
from tracker.detectors.tied_weight_desync import TiedWeightDesync
from tracker.detectors.unstepped_ranks import UnsteppedRanks
from tracker.detectors.untrained_parameters.detector import UntrainedParameters
from tracker.detectors.wrong_mode import WrongMode
from tracker.detectors.zero_learning_rate import ZeroLearningRate

DETECTORS: tuple[type[Detector], ...] = (
    ReplicaDesync,
    TiedWeightDesync,
    BufferDesync,
    OptimizerDesync,
    OverflowDisagreement,
    HyperparameterDesync,
    NonFinite,
    FrozenParameters,
    UnsteppedRanks,
    UntrainedParameters,
    EmptyLoss,
    ZeroLearningRate,
    WrongMode,
    StaleGradients,
    StaleCopy,
    DuplicateData,
    RepeatedData,
    StaleSave,
    InexactResume,
    IncompleteCheckpoint,
    CollectiveMismatch,
    Crash,
    Hang,
    Straggler,
    MemoryGrowth,
    DiskGrowth,
    LossSpike,
)
# It takes two runs to see, so `tracker compare` reports it and no detector does.
_STRATEGY_DIVERGENCE = FindingKind(
    "strategy_divergence",
    meaning="`tracker compare` found that two runs compute different things.",
    remedy="Start at the first step and parameter that it names.",
)
_DECLARED = (kind for detector in DETECTORS for kind in detector.KINDS)
KINDS = {kind.name: kind for kind in (*_DECLARED, _STRATEGY_DIVERGENCE)}
