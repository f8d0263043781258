"""Feeds a run's logs to the detectors, and keeps its assessment current."""

from tracker.monitor.monitor import Assessor, Monitor

__all__ = ["Assessor", "Monitor"]
