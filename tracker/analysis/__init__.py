"""Folds events into a run's state, and declares what is concluded from it."""
