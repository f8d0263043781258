"""Which steps are sketched. Every rank of every run includes the same ones, without talking."""

from __future__ import annotations

import os

STEPS = "TRACKER_SKETCH_STEPS"
FIRST_STEPS = 5
# Where sketches take milliseconds, a longer start places a late fault at its very step.
FIRST_STEPS_OF_SMALL_MODELS = 32
SMALL_MODEL = 4_000_000  # values on this rank


def is_sketched(step: int, values: int = 0) -> bool:
    """The first steps, then the powers of two."""
    if step & (step - 1) == 0:
        return True
    asked = os.environ.get(STEPS, "")
    if asked.isdecimal():
        return step <= int(asked)
    return step <= (FIRST_STEPS_OF_SMALL_MODELS if values <= SMALL_MODEL else FIRST_STEPS)
