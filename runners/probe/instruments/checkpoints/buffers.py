"""Reads buffers between a load and the next forward pass, which may change them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...device.readback import then
from ...device.tensors import local
from ...events import SavedTensor
from ...models.state import buffers_of
from .contents import describe_tensors

MAX_READINGS = 16  # after one load


class BufferReadings:
    def __init__(self) -> None:
        # Each may be `Late`. A key is the id of a module and an attribute.
        self._readings: list[Any] = []

    def read(self, modules: Iterable[Any]) -> None:
        """The modules' own buffers, without their children's."""
        if len(self._readings) < MAX_READINGS:
            own = ((f"{id(m)}.{name}", one) for m in modules for name, one in m._buffers.items())
            self._readings.append(_describe(own))

    def of(self, models: list[Any]) -> Any:
        """For each of their buffers that has been read: the last reading, and its present value."""
        buffers = [buffer for model in models for buffer in buffers_of(model)]
        names = {f"{id(one.module)}.{one.attribute}": one.name for one in buffers}

        def joined(now: list[SavedTensor], *readings: list[SavedTensor]) -> list[SavedTensor]:
            last = {one.key: one for reading in readings for one in reading if one.key in names}
            read = [one._replace(key=names[key]) for key, one in last.items()]
            both = {one.key for one in read} & {one.key for one in now}
            return [one for one in (*read, *now) if one.key in both]

        return then(joined, describe_buffers(models), *self._readings)


def describe_buffers(models: list[Any]) -> Any:
    """The persistent ones: a list of `SavedTensor`, which may be `Late`."""
    buffers = (buffer for model in models for buffer in buffers_of(model))
    return _describe((one.name, one.tensor) for one in buffers if one.is_persistent)


def _describe(buffers: Iterable[tuple[str, Any]]) -> Any:
    own = ((name, local(tensor)) for name, tensor in buffers)
    return describe_tensors([(n, t) for n, t in own if t is not None and t.is_floating_point()])
