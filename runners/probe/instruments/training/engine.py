"""An optimizer of a framework's own, in the shape that the instruments know."""

from __future__ import annotations

import weakref
from typing import Any


class Engine:
    """Stands in for an optimizer whose step is more than a step of torch's.

    Such an optimizer keeps master weights or partitions of them, calls torch's optimizers on
    those, or none when it skips, and then writes the result into the model. The step that is
    recorded is its own, and the parameters are the model's.
    """

    # Why the ranks' weights need not agree at the end of a step, if they need not.
    unsettled: str | None = None
    # The name of its rule, where no optimizer's class gives it.
    kind: str | None = None
    # Whether it applies what backward passes have left in each parameter's `grad`.
    applies_grad = False

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        self.pinned: list[dict[str, Any]] | None = None  # `param_groups` for the length of a step

    @property
    def owner(self) -> Any:
        return self._owner()

    def optimizers(self) -> list[Any]:
        """Those that it steps."""
        raise NotImplementedError

    def trained(self) -> list[list[Any]]:
        """For each group of those optimizers, the model's parameters that it updates."""
        raise NotImplementedError

    def gradients(self, parameters: list[Any]) -> list[Any] | None:
        """What is applied to each, as the first of its optimizers steps. None if none is whole."""
        return None

    def settings(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers() for group in optimizer.param_groups]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        if self.pinned is not None:
            return self.pinned
        groups = () if self.owner is None else zip(self.settings(), self.trained())
        return [{**settings, "params": parameters} for settings, parameters in groups]

    @property
    def state(self) -> Any:
        return next((optimizer.state for optimizer in self.optimizers()), {})


def innermost(optimizer: Any) -> Any:
    """The optimizer whose rule an update follows."""
    if isinstance(optimizer, Engine):
        return next(iter(optimizer.optimizers()), optimizer.owner)
    return members(optimizer)[0]


def members(optimizer: Any) -> list[Any]:
    """Those that a container steps, which has no settings of its own; or the optimizer itself."""
    held = None if getattr(optimizer, "defaults", True) else vars(optimizer).get("optimizers")
    is_container = isinstance(held, list) and all(hasattr(one, "param_groups") for one in held)
    return held if held and is_container else [optimizer]
