"""The detectors that every attempt gets."""

from tracker.detectors import waits
from tracker.detectors.base import Detector, TopologyDetector
from tracker.detectors.gaps import Gaps
from tracker.detectors.training.desync import Desync
from tracker.detectors.training.duplicate_data import DuplicateData
from tracker.detectors.training.frozen import FrozenParameters
from tracker.detectors.training.hyperparameters import HyperparameterDesync
from tracker.detectors.training.incomplete_saves import IncompleteSaves
from tracker.detectors.training.loss_spike import LossSpike
from tracker.detectors.training.non_finite import NonFinite
from tracker.detectors.training.overflow import OverflowDisagreement
from tracker.detectors.training.resumes import Resumes
from tracker.detectors.training.stale_gradients import StaleGradients
from tracker.detectors.training.stale_saves import StaleSaves
from tracker.detectors.training.zero_gradients import ZeroGradients

TOPOLOGY_DETECTORS: tuple[type[TopologyDetector], ...] = (
    Desync,
    OverflowDisagreement,
    HyperparameterDesync,
    FrozenParameters,
    DuplicateData,
    StaleSaves,
    IncompleteSaves,
)
DETECTORS: tuple[type[Detector], ...] = (
    Gaps,
    NonFinite,
    ZeroGradients,
    StaleGradients,
    Resumes,
    LossSpike,
    *waits.DETECTORS,
)
