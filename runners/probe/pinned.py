"""Pinned host memory that a GPU copies small results into. It is reused, and never freed.

The device sets a flag in the buffer after the copies. So any thread can see that they have arrived
with no call to CUDA, which could break a graph's capture or block behind a stuck device.
"""

from __future__ import annotations

import functools
import os
import sys
from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from .cuda import immortal, stream_of, upload

ALIGNMENT = 16  # the flag takes the first such piece of a buffer
SMALLEST = 64
BLOCK_BYTES = 1 << 16  # allocated at a time, for small buffers

_spare: dict[int, deque[_Buffer]] = defaultdict(deque)  # by size, the longest unused first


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
    size = max(SMALLEST, 1 << (needed - 1).bit_length())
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
