"""Decides on which steps the weights are measured, and on which the detail is logged."""

from __future__ import annotations

from .instrument import Instrument, Step


class Budget(Instrument):
    name = "budget"

    def measures(self, step: Step) -> bool:
        """Whether this step's weights and gradients get a digest at all."""
        return True

    def details(self, step: Step) -> bool:
        """Whether a measured step also logs each parameter's values."""
        return True
