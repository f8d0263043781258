"""Keeps the probe within its budgets of time and disk, by recording less at some steps."""
