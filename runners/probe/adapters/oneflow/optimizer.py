"""A OneFlow optimizer, as the rest of the probe expects one."""

from __future__ import annotations

import sys
from typing import Any

_RUNNING = ("bias_correction1", "bias_correction2")  # Adam keeps these among its settings


class Optimizer:
    """The wrapper of the optimizer's `step` holds it, so the two end together."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.kind = type(optimizer).__name__

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.options.items() if key not in _RUNNING}
            | {"params": group.parameters}
            for group in self._optimizer.param_groups
        ]

    @property
    def count(self) -> int | None:
        """Of its updates, which a checkpoint carries on. A script's own class may keep none."""
        count = self._optimizer._state.get("step")
        return count if isinstance(count, int) and count else None


def is_nested() -> bool:
    """Whether another optimizer's step is calling this one. No exception can confuse the stack."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "decorated_step":
            return True
        frame = frame.f_back
    return False
