"""Measures, projects and sketches tensors in host memory with the C kernel, all in one call."""

from __future__ import annotations

import math
import os
import sys
import time
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

from ..device.plans import Form, Located, Plan, Reader, locate
from ..log import warn
from ..projections.portable import agrees
from ..sketches.definition import RECORD, matrix_shape
from ..sketches.portable import sketch_on
from ..variables import KERNEL
from . import library
from .definition import BLOCK, Measures, zeros
from .portable import measure_alike

KINDS = ("float32", "bfloat16", "float16", "float64", "int8", "uint8", "int16", "int32", "int64")
FLOATS = KINDS[:4]


class CKernel:
    """Given tensors, it takes those that it can read, and returns their positions."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._torch = sys.modules["torch"]
        self._host = self._torch.device("cpu")

    def measure(self, located: Located) -> tuple[Sequence[int], Measures]:
        """The measures are those of all positions, with zeros at the others."""
        batch, addresses = located.batch(self._host, _ANY)
        count = len(located.tensors)
        found = measure_table(self._library, batch.table, batch.positions, count, addresses)
        return batch.positions, found

    def measurer(self, plan: Plan) -> Callable[[array[int]], Measures] | None:
        """What takes the addresses of a plan's dense tensors, if it can read them all."""
        batch, count = plan.batch(self._host, _ANY), len(plan.is_dense)
        if not batch.is_all:
            return None
        return partial(measure_table, self._library, batch.table, batch.positions, count)

    def project(self, located: Located, seed: int, sign: int, totals: Any) -> Sequence[int]:
        """As `projections.portable.project`, into the row of each one's position."""
        batch, addresses = located.batch(self._host, _FLOATS)
        self._library.tracker_project_2(
            batch.table,
            *addresses.buffer_info(),
            batch.positions.buffer_info()[0],
            *(seed, sign, totals.data_ptr(), totals.shape[1] - 1),
        )
        return batch.positions

    def sketch(self, located: Located) -> tuple[Sequence[int], Any]:
        """A row of a record's values for each position."""
        batch, addresses = located.batch(self._host, _FLOATS)
        torch = self._torch
        values = torch.empty(len(addresses), RECORD - 1, dtype=torch.float32, device=self._host)
        self._library.tracker_sketch_2(batch.table, *addresses.buffer_info(), values.data_ptr())
        return batch.positions, values

    def mark(self, measures: Measures, present: bytes) -> array[int]:
        """As `summaries.mark_all`."""
        count = min(len(present), len(measures.digests), len(measures.norms))
        marks = array("H", bytes(2 * count))
        digests, norms = measures.digests.buffer_info()[0], measures.norms.buffer_info()[0]
        self._library.tracker_mark_2(digests, norms, present, count, marks.buffer_info()[0])
        return marks

    def encode(
        self, positions: array[int], norms: array[float], divisor: float, codes: array[int]
    ) -> None:
        """Set the codes of some `summaries.Norms`."""
        self._library.tracker_encode_2(
            *positions.buffer_info(),
            *(norms.buffer_info()[0], divisor, codes.buffer_info()[0], min(len(norms), len(codes))),
        )


def _row(kinds: Sequence[str], form: Form) -> bytes | None:
    kind = str(form.dtype).removeprefix("torch.").replace("bool", "uint8")
    strides = () if form.is_contiguous else form.strides
    return table_row(kind, form.shape, strides) if kind in kinds else None


def _table(rows: list[bytes], positions: Sequence[int]) -> bytes:
    return b"".join(rows)


_ANY, _FLOATS = Reader(partial(_row, KINDS), _table), Reader(partial(_row, FLOATS), _table)


def table_row(kind: str, shape: Sequence[int], strides: Sequence[int] = ()) -> bytes:
    """A tensor as `next_tensor` of kernel/tensors.h reads it. Without strides it is contiguous."""
    layout = (len(shape), *shape, *strides) if strides else (0,)
    row = KINDS.index(kind), math.prod(shape), matrix_shape(shape)[1], *layout
    return array("q", row).tobytes()


def measure_table(
    library: Any, table: bytes, positions: array[int], count: int, addresses: array[int]
) -> Measures:
    """Of `count` tensors, of which the table has those at these positions."""
    digests, norms = found = zeros(count)
    results = positions.buffer_info()[0], digests.buffer_info()[0], norms.buffer_info()[0]
    library.tracker_measure_2(table, *addresses.buffer_info(), *results)
    return found


class CKernelLoader:
    """Gives the C kernel from the moment that it has been built, and agrees with plain torch."""

    def __init__(self) -> None:
        self.loaded: Any = None  # so far; any thread may look
        self._next_poll = 0.0
        self._give_up: float | None = None

    def get(self) -> Any:
        if self.loaded is None and (now := time.monotonic()) >= self._next_poll:
            self._next_poll = math.inf
            if os.environ.get(KERNEL) != "torch" and sys.byteorder == "little":
                self._load(now)
        return self.loaded

    def _load(self, now: float) -> None:
        try:
            built = library.load()
        except OSError:
            return
        if built is not None:
            self.loaded = self._checked(built)
            return
        if self._give_up is None:
            self._give_up = now + library.RETRY_S if library.start_build() else now
        if now < self._give_up:
            self._next_poll = now + 0.5

    def _checked(self, loaded: Any) -> Any:
        kernel = CKernel(loaded)
        groups = [samples(getattr(sys.modules["torch"], name)) for name in KINDS]
        if all(_agrees_on(kernel, group, name in FLOATS) for name, group in zip(KINDS, groups)):
            return kernel
        warn("the C checksum kernel disagrees with torch, so the slower torch path is used.")
        return None


def _agrees_on(kernel: CKernel, group: list[Any], is_float: bool) -> bool:
    located = locate(group)
    if not agree(kernel.measure(located)[1], measure_alike(group)):
        return False
    if not is_float:
        return True
    order, expected = sketch_on(group[0].device, dict(enumerate(group)))
    is_near = (kernel.sketch(located)[1][order] - expected).abs() <= 1e-5 * expected[:, :1]
    return bool(is_near.all()) and agrees(kernel.project, group, group)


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
