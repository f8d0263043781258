"""Detectors of ranks that wait, disagree on a collective, lag or die."""

from tracker.detectors.base import Detector

DETECTORS: tuple[type[Detector], ...] = ()
