"""Gives each trial of a sweep under `tracker run` a run of its own."""

from .instrument import Trials  # noqa: F401  # TRANSITION
