"""Turns whatever a script hands over into values that a log can hold."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import os
import sys
from collections.abc import Sized
from typing import Any, Callable

from ... import limits
from ...device.tensors import FAR
from ...log import warn

_MAX_ARRAY = 256  # values of an array that a config spells out
MAX_INTEGER = 2**63  # integers up to here stay integers
_NUMPY_READERS: dict[str, type] = {"int32": int, "int64": int}
_NUMPY_READERS |= dict.fromkeys(("float16", "float32", "float64"), float)
_OF_SETTINGS = ("keys", "_asdict", "__dataclass_fields__", "model_dump")  # attributes


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def number(value: Any) -> int | float | None:
    """One real number on the host, or None for anything else."""
    try:
        if not isinstance(value, (int, float)) and hasattr(value, "item"):
            value = value.item()
        if isinstance(value, int):
            if -MAX_INTEGER <= value < MAX_INTEGER:
                return int(value)
        elif isinstance(value, complex) or not hasattr(value, "__float__"):
            return None
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except Exception:  # the job's own type, which may raise anything
        return None


def number_reader(kind: type) -> Callable[[Any], int | float | None] | None:
    """A quicker `number` for the types that scripts log most. It may give None for any value."""
    if kind is int or kind is bool:
        return number
    if kind.__module__ == "numpy":
        return _NUMPY_READERS.get(kind.__name__)
    return _tensor_number if kind is getattr(sys.modules.get("torch"), "Tensor", None) else None


def _tensor_number(tensor: Any) -> int | float | None:
    try:
        # A freed storage lies at 0. Asking for the storage would leave garbage to be collected.
        at = tensor.data_ptr() if tensor.is_cpu else 0
        if at >= FAR or at > tensor.storage_offset() * tensor.element_size():
            found = tensor.item()
            return found if type(found) is float else number(found)
    except RuntimeError:  # it has several values, or is no plain one
        pass
    return None


def whole_number(value: Any) -> int | None:
    """A step, in any of the types that scripts count in."""
    found = number(value)
    return int(found) if found is not None and abs(found) < MAX_INTEGER else None


def entries(holder: Any) -> dict[str, Any] | None:
    """The settings in a dict, an argparse namespace, a dataclass, a named tuple or the like."""
    if type(holder).__name__ == "FlagValues":  # absl's
        return dict(holder.flag_values_dict())
    if hasattr(holder, "keys") and hasattr(holder, "__getitem__"):
        return {str(key): _item(holder, key) for key in holder.keys()}  # noqa: SIM118
    if hasattr(holder, "_asdict"):
        return dict(holder._asdict())
    if hasattr(holder, "__dataclass_fields__"):
        return {name: getattr(holder, name, None) for name in holder.__dataclass_fields__}
    if hasattr(holder, "__dict__"):
        return {key: value for key, value in vars(holder).items() if not key.startswith("_")}
    return None


def _item(holder: Any, key: Any) -> Any:
    try:
        return holder[key]
    except Exception:  # OmegaConf raises for a value that is missing or cannot be resolved
        return None


def abridged(value: Any) -> Any:
    """Among a framework's settings there may be data, or the names of 20,000 classes."""
    if isinstance(value, (list, tuple, set, dict)) and len(value) > _MAX_ARRAY:
        return f"<{type(value).__name__} of {len(value)}>"
    return value


def plain(value: Any) -> Any:
    """A setting as JSON data; what has no such form becomes its text."""
    return _Converter().plain(value, ())


class _Converter:
    """Counts what it visits: a few objects that refer to each other can stand for billions."""

    def __init__(self) -> None:
        self._left = limits.CONFIG_VALUES

    def plain(self, value: Any, within: tuple[int, ...]) -> Any:
        self._left -= 1
        if value is None or type(value) in (float, bool, str):
            return value
        if id(value) in within:
            return "..."
        with contextlib.suppress(Exception):
            return self._converted(value, (*within, id(value)))
        return f"<{type(value).__name__}>"

    def _converted(self, value: Any, within: tuple[int, ...]) -> Any:
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, (int, float)):
            return number(value)
        if isinstance(value, (bytes, os.PathLike)):
            return os.fsdecode(value)
        if callable(value) and hasattr(value, "__qualname__"):
            return f"{value.__module__}.{value.__qualname__}"
        if hasattr(value, "tolist") and hasattr(value, "shape"):
            shape = tuple(value.shape)
            if math.prod(shape) > _MAX_ARRAY:
                return f"<{type(value).__name__} of shape {shape}>"
            return self.plain(value.tolist(), within)
        # Other objects, such as a model or a data set, are not walked.
        kind = type(value)
        if kind.__name__.endswith("Namespace") or any(hasattr(kind, name) for name in _OF_SETTINGS):
            found = entries(value) or {}
            if len(within) > 1 and self._is_too_much(found, within):
                return "..."
            return {key: self.plain(item, within) for key, item in found.items()}
        is_set = isinstance(value, (set, frozenset))
        if is_set or isinstance(value, (list, tuple)) or kind.__name__ == "ListConfig":
            if self._is_too_much(value, within):
                return "..."
            items = [self.plain(item, within) for item in value]
            return sorted(items, key=str) if is_set else items
        return str(value)

    def _is_too_much(self, items: Sized, within: tuple[int, ...]) -> bool:
        if len(within) <= limits.NESTING and len(items) <= self._left:
            return False
        warn_of_limit(
            f"part of a config or summary is stored as '...': it is over the limit of "
            f"{limits.NESTING} levels or {limits.CONFIG_VALUES:,} values"
        )
        return True


@functools.cache
def warn_of_limit(what: str) -> None:
    """Once for each text."""
    warn(f"{what}. The job goes on.")
