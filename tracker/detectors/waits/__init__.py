"""Detectors of ranks that wait, disagree on a collective, lag or die."""

from tracker.detectors.base import Detector
from tracker.detectors.waits.crash import Crash
from tracker.detectors.waits.hang import Hang
from tracker.detectors.waits.mismatch import CollectiveMismatch
from tracker.detectors.waits.straggler import Straggler

DETECTORS: tuple[type[Detector], ...] = (CollectiveMismatch, Crash, Hang, Straggler)
