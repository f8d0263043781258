"""Finds and reads the logs, which are the truth that all else is derived from."""
