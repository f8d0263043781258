"""Shows the calls of modules to the instruments that ask, for as long as they ask.

A forward hook would be copied and pickled with its module, and turns off fast paths; a global one
makes `torch.compile` warn. But torch calls a module's `_compiled_call_impl` if it has one, so that
is set on a class, and no module carries anything.
"""

from __future__ import annotations

import inspect
import re
import sys
from functools import partial
from typing import Any, NamedTuple

from ..backends.step_machine import callers
from ..core import Hook, Instrument
from ..stacks import is_own, within_torch

_ENTRY = "_compiled_call_impl"


def has_compiled() -> bool:
    """Whether dynamo has been given any code."""
    codes = getattr(sys.modules.get("torch._dynamo.convert_frame"), "input_codes", None)
    return bool(getattr(codes, "seen", None))


def forward_code(module: Any) -> Any:
    """Of its class's `forward`, beneath any decorator; None if that is not written in Python."""
    forward = inspect.getattr_static(type(module), "forward", None)
    return getattr(inspect.unwrap(forward), "__code__", None) if callable(forward) else None


def is_from_library(module: Any) -> bool:
    """Whether an installed package decides what it calls. A `Sequential` is the script's choice."""
    code = forward_code(module)
    return code is not None and not (is_own(code.co_filename) or within_torch(code.co_filename))


def is_in_checkpoint() -> bool:
    """In the forward pass of an autograd function, as reentrant checkpointing's first run is."""
    return any(one.co_name == "forward" and one.co_varnames[:1] == ("ctx",) for one in callers())


def prefixes_of(name: str) -> list[str]:
    """Of the modules around a parameter or a prefix, the outermost first: ``, `a.`, `a.b.`."""
    return ["", *(name[: dot.end()] for dot in re.finditer(r"\.(?=.)", name))]


class _Watch(NamedTuple):
    kind: type
    before: Hook
    after: Hook | None


class ModuleCalls(Instrument):
    """A watched call costs about 1 us, and starting or ending a watch about 100."""

    name = "module_calls"

    def attach(self) -> None:
        self._watches: dict[Instrument, _Watch] = {}

    def watch(
        self, owner: Instrument, listener: Hook, kind: type | None = None, after: Hook | None = None
    ) -> bool:
        """Call `listener(module, args)` before each call of a module, or of one of a class.

        `after` gets the module and its output. It refuses once anything is compiled: compiled code
        shows no calls, and its guards could take the change as a reason to compile again.
        """
        self.unwatch(owner)
        if has_compiled() or self.name in self.probe.guard.off:
            return False
        kind = kind or sys.modules["torch"].nn.Module
        guarded = partial(self.probe.listener, owner)
        watch = _Watch(kind, guarded(listener), after and guarded(after))
        self._watches = {**self._watches, owner: watch}

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            watches = self._watches.values()
            for wanted, before, _ in watches:
                if isinstance(module, wanted):
                    before(module, args)
            output = module._call_impl(*args, **kwargs)
            for wanted, _, after in watches:
                if after is not None and isinstance(module, wanted):
                    after(module, output)
            return output

        self.probe.never_compile(call)
        setattr(kind, _ENTRY, call)
        return True

    def unwatch(self, owner: Instrument) -> None:
        if owner not in self._watches:
            return
        kind = self._watches[owner].kind
        self._watches = {one: watch for one, watch in self._watches.items() if one is not owner}
        if all(kind is not other.kind for other in self._watches.values()):
            if kind is sys.modules["torch"].nn.Module:
                setattr(kind, _ENTRY, None)
            else:
                delattr(kind, _ENTRY)

    def on_fork(self) -> None:
        for owner in self._watches:
            self.unwatch(owner)
