"""Tells, without reading a value, whether something has written to a gradient."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

Stamps = dict[int, tuple[int, ...]]  # by the id of a parameter


def stamp(gradient: Any) -> tuple[int, ...]:
    """Changes when a backward pass writes to the gradient, or to a DTensor's own shard."""
    if gradient is None:
        return ()
    if type(gradient).__name__ == "Tensor":
        return id(gradient), gradient._version
    return id(gradient), gradient._version, getattr(gradient, "_local_tensor", gradient)._version


def stamps_of(parameters: Iterable[Any]) -> Stamps:
    """Of those that have a gradient."""
    return {id(one): stamp(gradient) for one in parameters if (gradient := one.grad) is not None}
