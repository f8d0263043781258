"""Nested dicts as flat ones, with keys such as `eval.accuracy`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from . import limits


def flatten(
    values: Mapping[Any, Any], prefix: str = "", _parents: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """A dict is itself a leaf if it is empty, holds itself or lies past `limits.NESTING`."""
    _parents = (*_parents, id(values))
    for key, value in values.items():
        name = prefix + str(key)
        is_dict = type(value) not in (int, float) and isinstance(value, Mapping)  # which is slow
        if is_dict and value and id(value) not in _parents and len(_parents) < limits.NESTING:
            yield from flatten(value, f"{name}.", _parents)
        else:
            yield name, value
