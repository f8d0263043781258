"""The phases of a step, and the time that one has spent in each."""

from __future__ import annotations

DATA, FORWARD, BACKWARD, OPTIMIZER, WAITING = range(5)
PHASE_NAMES = ("data", "forward", "backward", "optimizer", "waiting")


class Spent:
    """Whatever the script does between the other phases counts as `FORWARD` while it lasts."""

    def __init__(self) -> None:
        self.times = [0.0] * len(PHASE_NAMES)
        self._settled = self._other = 0.0  # parts of the time in `FORWARD`

    def settle(self, was_forward: bool) -> None:
        """Says whether the script's code since the last call held a forward pass."""
        if not was_forward:
            self._other += self.times[FORWARD] - self._settled
        self._settled = self.times[FORWARD]

    def microseconds(self, per_unit: float) -> list[int]:
        """As `StepEvent.phases` has them."""
        times = [*self.times, self._other]
        times[FORWARD] -= self._other
        return [round(per_unit * time) for time in times]
