"""Counts a script's own steps the way that W&B does."""

from __future__ import annotations


class StepCounter:
    def __init__(self, current: int = 0) -> None:
        self.current = current

    def place(self, step: int | None, commit: bool | None) -> int:
        """The step of one call. A step that is given stays open unless it is committed."""
        if step is None:
            step, commit = self.current, commit is None or commit
        if step >= self.current:
            self.current = step + 1 if commit else step
        return step
