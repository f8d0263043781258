"""Takes the completions and timings that TRL would send to W&B.

TRL has no hook for them: its methods test for "wandb" in `report_to`, and then call their module's
`wandb`. So for the length of such a call, both are made to hold.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tracker.api import session
from tracker.runners.probe.hooks.report_to import NAME

_state: Any = None  # of the Trainer that is at work; it holds no tensor


def redirect_trl(state: Any) -> None:
    global _state
    if state is _state:
        return
    _state = state
    for name, module in list(sys.modules.items()):
        if name.startswith("trl."):
            for kind in list(vars(module).values()):
                if issubclass(type(kind), type):
                    _redirect_class(kind, module)


def _redirect_class(kind: type, module: ModuleType) -> None:
    for name, method in list(vars(kind).items()):
        is_own = isinstance(method, FunctionType) and method.__globals__ is vars(module)
        if is_own and _logs_to_wandb(method.__code__):
            setattr(kind, name, _redirected(method))


def _logs_to_wandb(code: CodeType) -> bool:
    """One that imports the client for itself would not get ours."""
    return {"wandb", "report_to", "log"} <= {*code.co_names} - {*code.co_varnames}


def _redirected(method: FunctionType) -> Callable[..., Any]:
    names = method.__globals__

    @functools.wraps(method)
    def redirected(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A trainer, a callback that has one, or a timer.
        trainer = getattr(self, "trainer", self)
        holder = getattr(trainer, "args", trainer)
        asked = getattr(holder, "report_to", None) or ()
        if NAME not in asked:
            return method(self, *args, **kwargs)
        client = sys.modules.get("wandb") if "wandb" in asked else None
        ours = {"wandb": _Wandb(client), "is_wandb_available": lambda: True}
        theirs = {name: names[name] for name in ours if name in names}
        names.update(ours)
        holder.report_to = [*asked, "wandb"]
        try:
            return method(self, *args, **kwargs)
        finally:
            holder.report_to = asked
            names.update(theirs)

    return redirected


class _Wandb:
    """What TRL uses of the module. If the real client was asked for too, it gets the same."""

    __name__ = "wandb"

    def __init__(self, client: Any) -> None:
        self.run = session.current()
        # The probe records what the client takes.
        self._client = client if getattr(client, "run", None) else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client or sys.modules["tracker"], name)

    def log(self, values: dict[str, Any]) -> None:
        if self._client is not None:
            self._client.log(values)
        elif self.run is not None:
            self.run.log(values, step=_state.global_step)
