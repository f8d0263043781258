"""Measures tensors in host memory with the C kernel, all in one call."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Sequence
from typing import Any

from ..tensors import is_freed
from .definition import Measures, zeros

KINDS = ("float32", "bfloat16", "float16", "float64", "int8", "uint8", "int16", "int32", "int64")
_NOTHING = (0, 0, 0)


class NativeKernel:
    def __init__(self, library: Any) -> None:
        torch = sys.modules["torch"]
        self._library = library
        self._kinds = {getattr(torch, name): kind for kind, name in enumerate(KINDS)}
        self._kinds[torch.bool] = KINDS.index("uint8")
        self._strided = torch.strided

    def measure(self, tensors: Sequence[Any]) -> tuple[Measures, list[int]]:
        """What the kernel can read, with zeros at the positions that it cannot, and those."""
        kind_of, strided = self._kinds.get, self._strided
        table: list[int] = []
        left = []
        # This loop runs for every parameter twice a step: each call in it shows in the step time.
        for position, tensor in enumerate(tensors):
            if tensor is None:
                table += _NOTHING
            elif (
                (kind := kind_of(tensor.dtype)) is None
                or not tensor.is_cpu
                or tensor.layout is not strided
                or tensor.is_neg()
                or (tensor.storage_offset() and is_freed(tensor))
            ):
                table += _NOTHING
                left.append(position)
            elif tensor.is_contiguous():
                table += (tensor.data_ptr(), tensor.numel(), kind)
            else:
                table += (tensor.data_ptr(), tensor.numel(), ~kind, tensor.dim())
                table += (*tensor.shape, *tensor.stride())
        return measure_table(self._library, table, len(tensors)), left


def measure_table(library: Any, table: list[int], count: int) -> Measures:
    """For each of `count` tensors, the table starts with its address, its size and its kind."""
    packed, found = array("q", table), zeros(count)
    library.tracker_measure_1(
        packed.buffer_info()[0], count, found.digests.buffer_info()[0], found.norms.buffer_info()[0]
    )
    return found
