"""What one rank sends to each of the others in a collective, and expects from each."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any, NamedTuple

MAX_LISTED = 64  # ranks


class Parts(NamedTuple):
    """Numbers of values, by rank in the group. One number stands for all where they are equal."""

    sends: int | tuple[int, ...]
    receives: int | tuple[int, ...]


def parts_of(op: str, args: Any, size: int) -> tuple[Any, Parts] | None:
    """With one of its input tensors. None for other calls, and where torch will refuse this one."""
    if op not in ("all_to_all", "reduce_scatter") or len(args) < 2:
        return None
    outputs, inputs = args[:2]
    if op == "reduce_scatter":
        if not (_is_list(inputs, 1) and _is_list(inputs[0], size) and _is_list(outputs, 1)):
            return None
        inputs, outputs = inputs[0], list(outputs) * size
    if _is_list(inputs, size) and _is_list(outputs, size):
        tensor = inputs[0]
        sends, receives = (_short([one.numel() for one in side]) for side in (inputs, outputs))
    elif len(args) > 3 and hasattr(inputs, "shape") and hasattr(outputs, "shape"):
        tensor = inputs
        sends, receives = _split(inputs, args[3], size), _split(outputs, args[2], size)
    else:
        return None
    return None if sends is None or receives is None else (tensor, Parts(sends, receives))


def _is_list(value: Any, length: int) -> bool:
    return isinstance(value, (list, tuple)) and len(value) == length


def _split(tensor: Any, rows: Any, size: int) -> int | tuple[int, ...] | None:
    if _is_list(rows, 0):
        return int(tensor.numel()) // size
    # Reading a tensor's value could wait for its device.
    if not _is_list(rows, size) or not all(isinstance(n, Integral) for n in rows):
        return None
    width = math.prod(tensor.shape[1:])
    return _short([int(n) * width for n in rows])


def _short(counts: list[int]) -> int | tuple[int, ...] | None:
    if len(set(counts)) == 1:
        return counts[0]
    return tuple(counts) if len(counts) <= MAX_LISTED else None
