"""Checkpoints that are saved with untrained weights, or resumed only in part."""

from tracker.detectors.stale_checkpoint.saves import StaleSave as StaleSave
