"""Surrounds a method with calls that also see it fail."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ..instrument import Instrument


def surround(
    owner: Instrument,
    holder: type,
    name: str,
    before: Callable[..., None],
    after: Callable[..., None],
) -> None:
    """`before` gets the object and the arguments; `after` the object and the result, or None."""
    original = getattr(holder, name)
    enter, leave = owner.probe.listener(owner, before), owner.probe.listener(owner, after)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        enter(self, args, kwargs)
        result = None
        try:
            result = original(self, *args, **kwargs)
            return result
        finally:
            leave(self, result)

    # Under any other name, pybind11 takes it for a subclass's override and calls it without end.
    method.__code__ = method.__code__.replace(co_name=name)
    owner.probe.never_compile(method)
    setattr(holder, name, functools.wraps(original)(method))
