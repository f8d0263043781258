"""Keeps the probe within its budgets of time and disk, by recording less at some steps."""

from .thinning import DETAIL_WANTED, Budget  # noqa: F401  # TRANSITION
