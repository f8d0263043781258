"""Tells when certain modules are called, for the whole run and whatever has been compiled.

Torch looks up `_compiled_call_impl` at each call of a module. A descriptor of that name on the
module's class sees the look-up and answers as the base class would. So no frame stands between the
job and its module, and no module carries anything into a pickle or a copy.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any, Callable

from ...core import Instrument
from ...device.cuda import capturing
from ...device.tensors import compiling_check, in_backward
from ...models.registry import ModuleRegistry

_ENTRY = "_compiled_call_impl"


def is_watchable(module: Any) -> bool:
    """Dynamo traces the look-up only in a class with its own `__call__`, and would guard on it."""
    base = sys.modules["torch"].nn.Module
    if vars(module).get(_ENTRY) is not None:  # compiled in place
        return False
    kinds = (kind for kind in type(module).__mro__ if kind is not base and issubclass(kind, base))
    return all("__call__" not in vars(kind) or kind.__name__ == "OptimizedModule" for kind in kinds)


class CallWatch:
    """Calls `listener(module)` for modules that are `due`, and for all while there are new ones.

    It sees only those of the classes that it has been given.
    """

    def __init__(self, owner: Instrument, listener: Callable[[Any], None]) -> None:
        self.due: set[int] = set()  # ids of modules
        self.known = 0  # the registry's count of registrations, as far as they have been looked at
        self._owner, self._listener = owner, listener
        self._kinds: set[type] = set()

    def set_classes(self, kinds: Iterable[type]) -> None:
        wanted = set(kinds)
        for kind in self._kinds - wanted:
            if type(vars(kind).get(_ENTRY)).__name__ == "LookUp":
                delattr(kind, _ENTRY)
        for kind in wanted - self._kinds:
            if _ENTRY not in vars(kind):
                setattr(kind, _ENTRY, self._descriptor(kind))
        self._kinds = wanted

    def _descriptor(self, kind: Any) -> Any:
        watch, probe, compiling = self, self._owner.probe, compiling_check()
        registry = probe.instrument(ModuleRegistry)
        listen = probe.listener(self._owner, self._listener)

        class LookUp:
            def __get__(self, module: Any, _: Any = None) -> Any:
                if module is None or compiling():
                    return None
                if id(module) in watch.due or watch.known != registry.registrations:
                    listen(module)
                return getattr(super(kind, module), _ENTRY)

            def __reduce__(self) -> Any:  # cloudpickle sends a script's classes whole
                return type(None), ()

        probe.never_compile(LookUp.__get__)
        return LookUp()


def watch_method(kind: type, name: str, listen: Callable[[Any], None]) -> None:
    """Call `listen(module)` whenever the script reaches for this method, if the class has it."""
    home = next((one for one in kind.__mro__ if name in vars(one)), None)
    if home is None or not isinstance(method := vars(home)[name], FunctionType):
        return

    class Method:
        def __get__(self, module: Any, owner: Any = None) -> Any:
            if module is not None:
                listen(module)
            return method.__get__(module, owner)

        def __reduce__(self) -> Any:
            return copy.copy, (method,)

    setattr(home, name, Method())


def is_plain_call() -> bool:
    """Under a tracer, a transform or a mode, the probe's own operations would be caught too."""
    native = sys.modules["torch"]._C
    is_transformed = native._functorch.peek_interpreter_stack() is not None
    is_traced = native._get_tracing_state() or native._len_torch_dispatch_stack()
    return not (is_transformed or is_traced or in_backward() or capturing())
