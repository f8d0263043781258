"""Checkpoints that are saved with untrained weights, or resumed only in part."""
