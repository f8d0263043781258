"""Gives each trial of a sweep under `tracker run` a run of its own."""
