"""Brings values from a device to the host without making the host wait for it."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any, Callable

MOST_WAITING = 256  # events; the host is never this far ahead of a working device


class Late:
    """A value that exists once the device has caught up."""

    def __init__(self, convert: Callable[..., Any], parts: Sequence[Any], marks: Sequence[Any]):
        self._convert: Callable[..., Any] | None = convert
        self._parts, self._marks = parts, marks
        self._value: Any = None

    def ready(self) -> bool:
        return all(mark.query() for mark in self._marks) and all(
            part.ready() for part in self._parts if isinstance(part, Late)
        )

    def value(self) -> Any:
        if self._convert is not None:
            for mark in self._marks:
                mark.synchronize()
            self._value = self._convert(*map(resolve, self._parts))
            self._convert, self._parts, self._marks = None, (), ()
        return self._value


def resolve(value: Any) -> Any:
    return value.value() if isinstance(value, Late) else value


def fetch(convert: Callable[..., Any], *tensors: Any) -> Any:
    """`convert` of host copies of small tensors: at once on the CPU, otherwise as a `Late`."""
    if all(tensor.is_cpu for tensor in tensors):
        return convert(*tensors)
    torch = sys.modules["torch"]
    copies, marks = [], []
    for tensor in tensors:
        if tensor.is_cuda:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            copies.append(copy.copy_(tensor.detach(), non_blocking=True))
            marks.append(torch.cuda.current_stream(tensor.device).record_event())
        else:
            copies.append(tensor.detach().to("cpu", copy=True))
    return Late(convert, copies, marks)


def then(convert: Callable[..., Any], *values: Any) -> Any:
    """`convert` of values that may be `Late`; itself `Late` if any of them is."""
    if any(isinstance(value, Late) for value in values):
        return Late(convert, values, ())
    return convert(*values)


class Outbox:
    """Writes events in order, each as soon as its fields have arrived.

    A field that is None is left out. One whose key starts with `*` holds a dict of fields.
    """

    def __init__(self, write: Callable[[str, dict[str, Any]], None]) -> None:
        self._write = write
        self._events: deque[tuple[str, dict[str, Any]]] = deque()

    def __len__(self) -> int:
        return len(self._events)

    def put(self, kind: str, fields: dict[str, Any]) -> None:
        if self._events or any(isinstance(value, Late) for value in fields.values()):
            self._events.append((kind, fields))
        else:
            self._write(kind, _flatten(fields))

    def send(self, wait: bool = False) -> None:
        """Asks the device, so background threads must not call it."""
        while self._events:
            kind, fields = self._events[0]
            late = (value for value in fields.values() if isinstance(value, Late))
            if not (wait or len(self._events) > MOST_WAITING or all(v.ready() for v in late)):
                return
            self._events.popleft()
            self._write(kind, _flatten({key: resolve(value) for key, value in fields.items()}))

    def clear(self) -> None:
        self._events.clear()


def _flatten(fields: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in fields.items():
        if value is None:
            continue
        if key[0] == "*":
            flat.update((name, item) for name, item in value.items() if item is not None)
        else:
            flat[key] = value
    return flat
