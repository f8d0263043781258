"""The detectors that every attempt gets."""

from tracker.detectors import waits
from tracker.detectors.base import Detector

DETECTORS: tuple[type[Detector], ...] = (*waits.DETECTORS,)
