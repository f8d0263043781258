"""Follows one copy: a glance at each use, and a reading of all its weights ever more rarely."""

from __future__ import annotations

import ctypes
import sys
import time
from array import array
from collections import deque
from typing import Any

from ... import stacks
from ...checksums.definition import Measures
from ...checksums.dispatch import measure_any
from ...device.readback import Late, then
from ...device.tensors import own_shard, stored
from ...events import CopyEvent, CopyReadEvent, Refresh
from ...log import pack
from ..training.frozen import MIN_BYTES
from .call_watch import is_plain_call
from .discovery import Copy, address

# So many uses of a small copy are all read, and as many of its refreshes. Of a large one, fewer.
FULL_USES = 64
FULL_REFRESHES_IF_LARGE = 8
REFRESHES_PER_READING = 32  # after those
MAX_STRIDE = 1024  # uses
MAX_REFRESHES = 256  # between two readings
SAMPLE_BYTES = 512
MAX_FRAMES = 4


class Readings:
    """It outlives its copy, and goes on with one that the script puts in that one's place."""

    def __init__(self, copy: Copy) -> None:
        self.uses = self.refreshed = self.adapters = 0
        self.used_at = -1  # the step
        self.how: str | None = None  # of a refresh that a hook has seen since the last glance
        self.addresses: set[int] = set()
        self.description: CopyEvent | None = None  # from its first use on
        self.events: list[CopyReadEvent] = []  # that wait to be written
        self._refreshes: deque[Refresh] = deque(maxlen=MAX_REFRESHES)
        self._next_reading = 0
        self.last: Any = None  # `Measures`, or a `Late` of them
        self._told_unused: list[int] = []
        self._dtypes: set[Any] = set()
        self.follow(copy)

    def follow(self, copy: Copy) -> None:
        self.copy = copy
        self.unused = dict(copy.layers)
        parts = (part for one in copy.parameters() for part in stored(one))
        self._is_small = sum(one.numel() * one.element_size() for one in parts) < MIN_BYTES
        self._versions: list[tuple[int, int]] = []
        self._glance_at(0, len(copy.places) - 1)

    def _glance_at(self, *positions: int) -> None:
        self._sentinels = [self.copy.places[position] for position in set(positions)]
        self._seen = [_glance(place.get()) for place in self._sentinels]

    def glance(self, step: int) -> bool:
        """Note a refresh since the last glance. It launches nothing, and reads no GPU's memory."""
        before, self._seen = self._seen, [_glance(place.get()) for place in self._sentinels]
        if self._seen != before and any(map(_was_written, before, self._seen)):
            self.how = self.how or "write"
        if self.how is None:
            return False
        self._note(step)
        return True

    def _note(self, step: int) -> None:
        if not (step and self._refreshes and self._refreshes[-1].step == step):
            self._refreshes.append(Refresh(step, round(time.time(), 6), self.how or "write"))
            self.refreshed += 1
        self.how = None

    def use(self, step: int, may_read: bool) -> None:
        self.uses += 1
        self.used_at = step
        self.glance(step)
        in_full = FULL_USES if self._is_small else FULL_REFRESHES_IF_LARGE
        waiting = len(self._refreshes)
        is_news = waiting >= (1 if self.refreshed <= in_full else REFRESHES_PER_READING)
        if (is_news or (may_read and self.uses >= self._next_reading)) and is_plain_call():
            self.read(step)

    def read(self, step: int) -> None:
        """Only at a use is a GPU's memory sure to be there."""
        parameters, last, uses = self.copy.parameters(), self.last, self.uses
        with sys.modules["torch"].no_grad():
            self.last = now = measure_any(parameters)
        written = self._written(parameters, last, now)
        dtypes, self._dtypes = self._dtypes, {getattr(one, "dtype", None) for one in parameters}
        if dtypes and dtypes != self._dtypes:
            self.how = "cast"
        if self.how or (written and not self._refreshes):
            self._note(step)
        if written:  # the last is the least likely to be frozen
            self._glance_at(written[-1])
        elif uses >= FULL_USES and len(self._sentinels) > 1:
            self._glance_at(len(parameters) - 1)
        self.addresses = set(map(address, parameters))
        event = CopyReadEvent(number=0, time=time.time(), step=step, uses=uses)
        changed = then(_if_changed, last, now)
        event.digests = then(lambda new: new and pack(new.digests), changed)
        event.norms = then(lambda new: new and pack(array("f", new.norms)), changed)
        event.refreshes = list(self._refreshes) or ()
        if self.adapters:
            event.adapters = self.adapters
        if uses > 1 and (unused := self._unused()) != self._told_unused:
            event.unused = self._told_unused = unused
        self._refreshes.clear()
        self.events.append(event)
        stride = (1 if uses < FULL_USES else uses // 8) if self._is_small else uses
        self._next_reading = uses + min(stride, MAX_STRIDE)

    def _written(self, parameters: list[Any], last: Any, now: Any) -> list[int]:
        """The positions whose values have changed, if the host knows; else those written to."""
        before, self._versions = self._versions, [_glance(one)[:2] for one in parameters]
        if last is not None and not isinstance(now, Late) and not isinstance(last, Late):
            pairs = enumerate(zip(last.digests, now.digests))
            if changed := [at for at, (old, new) in pairs if old != new]:
                return changed
        versions = enumerate(zip(before, self._versions))
        return [at for at, (old, new) in versions if old[0] == new[0] and old[1] < new[1]]

    def _unused(self) -> list[int]:
        layers = self.copy.layers
        if len(self.unused) == len(layers):  # compiled, so that none shows its calls
            return []
        used = {at for key, (_, own) in layers.items() if key not in self.unused for at in own}
        return sorted({at for _, own in list(self.unused.values()) for at in own} - used)

    def describe(self) -> CopyEvent:
        copy, stack = self.copy, stacks.walk(sys._getframe())
        if forward := copy.running_forward():
            functions = [(file, function) for file, _, function in stack]
            stack = stack[functions.index((forward.co_filename, forward.co_name)) + 1 :]
        own = [location for location in stack if stacks.is_own(location[0])][:MAX_FRAMES]
        first = copy.places[0].get()
        return CopyEvent(
            number=0,
            model=copy.model,
            rows=copy.rows,
            within=copy.within,
            engine=copy.engine,
            device=None if first is None else str(first.device),
            stack=stacks.as_frames(own),
        )


def _if_changed(last: Measures | None, now: Measures) -> Measures | None:
    return None if last is not None and last.digests == now.digests else now


def _glance(parameter: Any) -> tuple[int, int, Any]:
    """Its identity, its count of writes, and on the host its dtype and its first bytes."""
    if parameter is None:
        return 0, 0, None
    torch = sys.modules["torch"]
    shard = parameter if type(parameter) is torch.nn.Parameter else own_shard(parameter)
    version = 0 if shard.is_inference() else shard._version
    is_plain = shard is not parameter or type(shard) is torch.nn.Parameter
    if not (is_plain and shard.is_cpu and shard.layout is torch.strided and shard.is_contiguous()):
        return id(parameter), version, None
    storage = shard.untyped_storage()  # which another thread must not free meanwhile
    size = min(shard.nbytes, SAMPLE_BYTES) if storage.nbytes() else 0
    return id(parameter), version, (shard.dtype, ctypes.string_at(shard.data_ptr(), size))


def _was_written(old: tuple[int, int, Any], new: tuple[int, int, Any]) -> bool:
    """A move to another device or dtype is no write."""
    if old[0] == new[0] and old[1] < new[1]:
        return True
    return bool(old[2] and new[2] and old[2][0] is new[2][0] and old[2][1] != new[2][1])
