"""Surrounds a method with calls that also see it fail."""

from __future__ import annotations

from typing import Callable

from ...instrument import Instrument
from ...like_importlib_bootstrap import surrounded_method


def surround(
    owner: Instrument,
    holder: type,
    name: str,
    before: Callable[..., None],
    after: Callable[..., None],
) -> None:
    """`before` gets the object and the arguments; `after` the object and the result, or None."""
    enter, leave = owner.probe.listener(owner, before), owner.probe.listener(owner, after)
    method = surrounded_method(getattr(holder, name), enter, leave)
    # Under any other name, pybind11 takes it for a subclass's override and calls it without end.
    method.__code__ = method.__code__.replace(co_name=name)
    owner.probe.never_compile(method)
    setattr(holder, name, method)
