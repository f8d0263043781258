"""Folds events into a run's state, and says what can be concluded from it: findings, assessment."""
