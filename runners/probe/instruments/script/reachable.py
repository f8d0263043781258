"""Walks a little way through the script's objects, without running any of its code."""

from __future__ import annotations

import inspect
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

DICTS = (dict, OrderedDict, defaultdict)
MAX_ITEMS, MAX_ATTRIBUTES, MAX_DEPTH = 32, 128, 4
_PLAIN = {type(None), bool, int, float, str}
_PROBE = __name__.partition(".instruments.")[0]


class Reached(NamedTuple):
    name: str
    value: Any
    owner: Any  # the object whose attribute it is, if any


def reachable(roots: list[tuple[str, Any]], limit: int) -> Iterator[Reached]:
    """Attributes and the items of small containers, the nearest first."""
    waiting = deque((Reached(name, root, None), 0) for name, root in roots)
    seen: set[int] = set()
    while waiting and len(seen) < limit:
        one, depth = waiting.popleft()
        if type(one.value) in _PLAIN or id(one.value) in seen:
            continue
        seen.add(id(one.value))
        yield one
        if depth < MAX_DEPTH:
            waiting.extend((inner, depth + 1) for inner in _within(one.name, one.value))


def _within(name: str, value: Any) -> list[Reached]:
    kind = type(value)
    if kind in (list, tuple) and len(value) <= MAX_ITEMS:
        return [Reached(f"{name}[{place}]", item, None) for place, item in enumerate(value)]
    if kind in DICTS and len(value) <= MAX_ITEMS:
        # Its keys are the user's data, which stays out of the log.
        return [Reached(f"{name}[...]", item, None) for item in list(value.values())]
    own = attributes(value)
    if type(own.get("_modules")) in DICTS:  # a module's children, under their usual names
        own.update(own.pop("_modules"))
    return [Reached(f"{name}.{key}", item, value) for key, item in own.items()]


def attributes(value: Any) -> dict[str, Any]:
    """A copy of an instance's. `isinstance` would wake up lazy proxies."""
    kind, skipped = type(value), (type, ModuleType, FunctionType, sys.modules["torch"].Tensor)
    if issubclass(kind, skipped) or not kind.__dictoffset__:
        return {}
    found = (vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base))
    descriptor: Any = next(found, None)
    if type(descriptor) not in (GetSetDescriptorType, MemberDescriptorType):  # a proxy's property
        return {}
    return dict(islice(descriptor.__get__(value).copy().items(), MAX_ATTRIBUTES))


def script_variables() -> list[tuple[str, Any]]:
    """Those of the functions that this thread is in, but for torch's, and the script's globals."""
    found: list[tuple[str, Any]] = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        is_script = not f"{frame.f_globals.get('__name__')}.".startswith(("torch.", f"{_PROBE}."))
        if is_script and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            found += _locals(frame)
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    return found + [entry for entry in list(main.items()) if not entry[0].startswith("__")]


def _locals(frame: Any) -> list[tuple[str, Any]]:
    if sys.version_info >= (3, 13):
        return list(frame.f_locals.items())
    if sys.gettrace():  # a debugger writes the snapshot below back into the variables
        return []
    # The frame keeps this snapshot, which would keep the step's tensors alive. The script may use
    # it too, as `locals()`; otherwise only the frame, this variable and the call refer to it.
    snapshot, code = frame.f_locals, frame.f_code
    found = list(snapshot.items())
    if sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found
