"""Detectors of ranks that wait, disagree on a collective, lag or die."""

from tracker.detectors.base import Detector
from tracker.detectors.collective_mismatch import CollectiveMismatch
from tracker.detectors.crash.detector import Crash
from tracker.detectors.hang.detector import Hang
from tracker.detectors.straggler import Straggler

DETECTORS: tuple[type[Detector], ...] = (CollectiveMismatch, Crash, Hang, Straggler)
