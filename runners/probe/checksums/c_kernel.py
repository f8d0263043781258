"""Measures tensors in host memory with the C kernel, all in one call."""

from __future__ import annotations

import math
import os
import sys
import time
from array import array
from collections.abc import Sequence
from typing import Any

from ..device.tensors import is_freed
from ..log import warn
from ..projections.portable import agrees
from ..variables import KERNEL
from . import library
from .definition import BLOCK, Measures, zeros
from .portable import measure_alike

KINDS = ("float32", "bfloat16", "float16", "float64", "int8", "uint8", "int16", "int32", "int64")
_NOTHING = (0, 0, 0)


class CKernel:
    def __init__(self, library: Any) -> None:
        torch = sys.modules["torch"]
        self._library = library
        self._kinds = {getattr(torch, name): kind for kind, name in enumerate(KINDS)}
        self._kinds[torch.bool] = KINDS.index("uint8")
        self._strided = torch.strided

    def measure(self, tensors: Sequence[Any]) -> tuple[Measures, list[int]]:
        """What the kernel can read, with zeros at the positions that it cannot, and those."""
        table, left = self._table(tensors)
        return measure_table(self._library, table, len(tensors)), left

    def project(self, tensors: Sequence[Any], seed: int, sign: int, totals: Any) -> list[int]:
        """As `projections.portable.project`, into a row each. Returns those that it cannot read."""
        table, left = self._table(tensors)
        packed = array("q", table)
        self._library.tracker_project_1(
            packed.buffer_info()[0], len(tensors), seed, sign, totals.data_ptr()
        )
        return left

    def _table(self, tensors: Sequence[Any]) -> tuple[list[int], list[int]]:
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
        return table, left


def measure_table(library: Any, table: list[int], count: int) -> Measures:
    """For each of `count` tensors, the table starts with its address, its size and its kind."""
    packed, found = array("q", table), zeros(count)
    library.tracker_measure_1(
        packed.buffer_info()[0], count, found.digests.buffer_info()[0], found.norms.buffer_info()[0]
    )
    return found


class CKernelLoader:
    """Gives the C kernel from the moment that it has been built, and agrees with plain torch."""

    def __init__(self) -> None:
        self._kernel: Any = None
        self._next_poll = 0.0
        self._give_up: float | None = None

    def get(self) -> Any:
        if self._kernel is None and (now := time.monotonic()) >= self._next_poll:
            self._next_poll = math.inf
            if os.environ.get(KERNEL) != "torch" and sys.byteorder == "little":
                self._load(now)
        return self._kernel

    def _load(self, now: float) -> None:
        try:
            loaded = library.load()
        except OSError:
            return
        if loaded is not None:
            self._kernel = self._checked(loaded)
            return
        if self._give_up is None:
            self._give_up = now + library.RETRY_S if library.start_build() else now
        if now < self._give_up:
            self._next_poll = now + 0.5

    def _checked(self, loaded: Any) -> Any:
        kernel = CKernel(loaded)
        groups = [samples(getattr(sys.modules["torch"], name)) for name in KINDS]
        measures = all(agree(kernel.measure(group)[0], measure_alike(group)) for group in groups)
        if measures and all(agrees(kernel.project, group, group) for group in groups[:4]):
            return kernel
        warn("the C checksum kernel disagrees with torch, so the slower torch path is used.")
        return None


def samples(dtype: Any) -> list[Any]:
    """Tensors of several blocks, with a ragged end, and with strides. No generator is drawn on."""
    torch = sys.modules["torch"]
    values = (torch.arange(3 * BLOCK, device="cpu") * 7919 % 251 - 125).float() / 3
    values = values.to(dtype)
    return [values, values[1 : BLOCK + 6], values.view(4, 3, 8, -1).permute(0, 3, 1, 2)]


def agree(found: Measures, expected: Measures, tolerance: float = 1e-9) -> bool:
    return found.digests == expected.digests and all(
        math.isclose(one, other, rel_tol=tolerance) or (math.isnan(one) and math.isnan(other))
        for one, other in zip(found.norms, expected.norms)
    )
