"""Brings values from a device to the host without making the host wait for it.

A GPU copies them into pinned memory, which is reused and never freed, and then sets a flag there.
So any thread can see that they have arrived with no call to CUDA, which could break a graph's
capture or block behind a stuck device.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, Callable, cast

from ..events import Event, GapEvent, StepEvent, WarningEvent
from ..hooks.guard import is_from_signal_handler
from ..log import warn
from .cuda import capturing, immortal, stream_of, upload
from .tensors import local

MAX_WAITING = 4096  # events; the host is never this far ahead of a working device
DRAIN_TIMEOUT_S = 10.0  # at the end, for a device from which nothing more arrives

ALIGNMENT = 16  # the flag takes the first such piece of a buffer
MIN_BUFFER_BYTES = 64
BLOCK_BYTES = 1 << 16  # allocated at a time, for small buffers

OMITTED: Any = object()  # as the value of a field: the event has turned out to say nothing

_is_cpu = attrgetter("is_cpu")
_spare: dict[int, deque[_Buffer]] = defaultdict(deque)  # by size, the longest unused first


class Late:
    """A value that exists once the device has caught up. Any thread may ask for it."""

    def __init__(
        self, convert: Callable[..., Any], parts: Sequence[Any], copies: Sequence[Copies] = ()
    ) -> None:
        self._recipe: tuple[Callable[..., Any], Sequence[Any], Sequence[Copies]] | None
        self._recipe = convert, parts, copies
        self._value: Any = None

    @property
    def is_converted(self) -> bool:
        return self._recipe is None

    def ready(self) -> bool:
        if (recipe := self._recipe) is None:
            return True
        return all(map(Copies.have_arrived, recipe[2])) and all(map(is_ready, recipe[1]))

    def value(self) -> Any:
        if (recipe := self._recipe) is not None:
            convert, parts, copies = recipe
            if not all(map(Copies.have_arrived, copies)):
                raise RuntimeError("a value was asked for before it had come from the device")
            self._value, self._recipe = convert(*map(resolve, parts)), None
        return self._value


def is_ready(value: Any) -> bool:
    return not isinstance(value, Late) or value.ready()


def resolve(value: Any) -> Any:
    """Only for a value that is ready."""
    return value.value() if isinstance(value, Late) else value


def fetch(convert: Callable[..., Any], *tensors: Any) -> Any:
    """`convert` of host copies of small tensors: at once on the CPU, otherwise as a `Late`.

    `convert` must keep none of them, since their memory is used again.
    """
    if all(map(_is_cpu, tensors)):
        return convert(*tensors)
    if capturing():
        raise RuntimeError("a copy to the host would become part of the job's CUDA graph")
    parts = list(tensors)
    by_gpu: dict[int, list[int]] = {}
    for place, tensor in enumerate(tensors):
        if tensor.is_cuda:
            by_gpu.setdefault(tensor.get_device(), []).append(place)
        else:
            parts[place] = tensor.detach().to("cpu", copy=True)
    copies = [Copies([tensors[place] for place in places]) for places in by_gpu.values()]
    for places, own in zip(by_gpu.values(), copies):
        for place, copy in zip(places, own.tensors):
            parts[place] = copy
    return Late(convert, parts, copies)


def fetch_number(value: Any, kind: type = float) -> Any:
    """Of a number, a `Late` or a tensor of any class with one value."""
    if type(value) is kind:
        return value
    return fetch(kind, local(value)) if hasattr(value, "numel") else then(kind, value)


def then(convert: Callable[..., Any], *values: Any) -> Any:
    """`convert` of values that may be `Late`; itself `Late` if any of them is."""
    for value in values:
        if isinstance(value, Late):
            return Late(convert, values)
    return convert(*values)


class Outbox:
    """Writes events in order, each as soon as its fields have arrived. Any thread may use it.

    Any field of an event may hold a `Late` of its value. An event must not change once it is put.
    """

    def __init__(self, write: Callable[[Event], None]) -> None:
        self._write = write
        self._unreadable: set[tuple[str, str]] = set()  # the type of an event, and a field
        self.clear()

    def clear(self) -> None:
        self.waiting: deque[Event] = deque()
        self._sending = threading.Lock()  # never waited for: a signal handler may be the caller
        self.is_stuck = False  # the last wait for the device was in vain

    def put(self, event: Event) -> None:
        if self.waiting or any(map(isinstance, vars(event).values(), repeat(Late))):
            self.waiting.append(event)
        else:
            self._write_unless_omitted(event)

    def _write_unless_omitted(self, event: Event) -> None:
        if OMITTED not in vars(event).values():
            self._write(event)

    def send(self) -> None:
        """Write what has arrived."""
        if self.waiting:
            self._send(MAX_WAITING, lambda _: self._write(GapEvent(events=1)))

    def drain(self) -> None:
        """Wait for the rest, for as long as more of it keeps arriving."""
        left, deadline = len(self.waiting), time.monotonic() + DRAIN_TIMEOUT_S
        while self.waiting and time.monotonic() < deadline:
            self.send()
            if len(self.waiting) < left:
                left, deadline = len(self.waiting), time.monotonic() + DRAIN_TIMEOUT_S
            else:
                time.sleep(0.002)
        lost: list[Event] = []
        self._send(0, lost.append)
        self.is_stuck = bool(lost)
        if lost:
            steps = [cast(StepEvent, event).step for event in lost if event.TYPE == StepEvent.TYPE]
            what = f"the steps from {min(steps)} on" if steps else "the last values"
            self._write(WarningEvent(message=f"{what}, which the GPU never finished."))

    def _send(self, may_wait: int, give_up: Callable[[Event], None]) -> None:
        events = self.waiting
        if not self._sending.acquire(blocking=False):
            return
        try:
            while events:
                event = events[0]
                has_arrived = all(map(is_ready, vars(event).values()))
                if not has_arrived and len(events) <= may_wait:
                    break
                try:
                    if has_arrived:
                        self._write_resolved(event)
                    else:
                        give_up(event)
                finally:
                    events.popleft()  # only now, or another thread's event could overtake it
        finally:
            self._sending.release()

    def _write_resolved(self, event: Event) -> None:
        """A field is one instrument's, whose fault must not cost the others their step."""
        kind, fields = type(event), {}
        for name, value in vars(event).items():
            try:
                fields[name] = resolve(value)
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
                self._warn_once(event.TYPE, name, error)
                if not hasattr(kind, name):  # it has no default
                    return
        self._write_unless_omitted(kind(**fields))

    def _warn_once(self, kind: str, field: str, error: Exception) -> None:
        if (kind, field) not in self._unreadable:
            self._unreadable.add((kind, field))
            what, reason = f"`{field}` of some `{kind}` events", f"{type(error).__name__}: {error}"
            warn(f"{what} could not be read ({reason}). The job goes on.")
            self._write(WarningEvent(message=f"{what}, which could not be read ({reason})."))


class Copies:
    """Host copies of some tensors of one GPU, under way on its current stream."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        layout = [(tensor.dtype, tensor.shape) for tensor in tensors]
        self._buffer = buffer = _take(ALIGNMENT + sum(_room(*piece) for piece in layout))
        self._pid = os.getpid()
        self.tensors = buffer.views(layout)
        buffer.flag.value = 0
        for copy, tensor in zip(self.tensors, tensors):
            copy.copy_(tensor.detach(), non_blocking=True)
        device = tensors[0].device
        buffer.flag_tensor.copy_(_one(device, stream_of(device)), non_blocking=True)

    def have_arrived(self) -> bool:
        # A forked child does not have the memory at all.
        return self._pid == os.getpid() and self._buffer.flag.value == 1

    def __del__(self) -> None:
        if (buffer := vars(self).get("_buffer")) is not None:
            buffer.home.append(buffer)


class _Buffer:
    def __init__(self, block: Any, start: int, size: int) -> None:
        import ctypes

        self._block, self._start, self.home = block, start, _spare[size]
        self.flag = ctypes.c_int64.from_address(block.data_ptr() + start)
        self.flag.value = 1
        self._layout: Any = None
        self._views: list[Any] = []

    @functools.cached_property
    def flag_tensor(self) -> Any:
        return self._block[self._start : self._start + 8].view(sys.modules["torch"].int64)

    def views(self, layout: list[tuple[Any, Any]]) -> list[Any]:
        if layout != self._layout:
            self._layout, self._views, start = layout, [], self._start + ALIGNMENT
            for dtype, shape in layout:
                piece = self._block[start : start + shape.numel() * dtype.itemsize]
                self._views.append(piece.view(dtype).view(shape))
                start += _room(dtype, shape)
        return self._views


def _room(dtype: Any, shape: Any) -> int:
    return int(-(-shape.numel() * dtype.itemsize // ALIGNMENT) * ALIGNMENT)


def _take(needed: int) -> _Buffer:
    size = max(MIN_BUFFER_BYTES, 1 << (needed - 1).bit_length())
    spare = _spare[size]
    for _ in range(len(spare)):
        try:
            buffer = spare.popleft()
        except IndexError:  # another thread was faster
            break
        if buffer.flag.value:
            return buffer
        spare.append(buffer)  # no one wants its values, and the device has yet to write them
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # or nothing could be copied into it outside that mode
        block = torch.empty(
            max(size, BLOCK_BYTES), dtype=torch.uint8, device="cpu", pin_memory=True
        )
    first, *rest = (_Buffer(block, start, size) for start in range(0, len(immortal(block)), size))
    spare.extendleft(rest)
    return first


@functools.cache
def _one(device: Any, stream: int) -> Any:
    return immortal(upload(array("q", [1]), device))
