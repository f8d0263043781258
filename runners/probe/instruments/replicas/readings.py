"""When buffers and optimizer state are read, and in what form.

A few small tensors are read at every step, at first, which dates a fault. All are read now and
then, which tells what it has reached. Ranks can be compared only if they read at the same steps, so
those depend on the step's number alone.
"""

from __future__ import annotations

import math
import sys
from array import array
from collections.abc import Iterable
from typing import Any

from ...checksums.definition import Measures
from ...checksums.dispatch import Replay, measure, measure_any
from ...device.readback import then

MAX_STRIDE = 64
SAMPLED_STEPS = 1024  # after which only buffers that change are read between the full readings
NONE, NON_FINITE, FINITE = 0, 1, 2  # a short digest from FINITE up is part of the whole one
PRIME = 4294967291


def last_full_reading(step: int) -> int:
    """Each of the first 16 steps, then 8 between two powers of two, down to one in 64."""
    return step - step % min(1 << max(step.bit_length() - 4, 0), MAX_STRIDE)


def within(sizes: Iterable[tuple[int, int]], count: int, values: int) -> list[int]:
    """Of (position, size) pairs, the first positions that fit into both limits."""
    chosen: list[int] = []
    for position, size in sizes:
        if len(chosen) < count and size <= values:
            chosen.append(position)
            values -= size
    return sorted(chosen)


def measure_state(tensors: list[Any], replay: Replay | None = None) -> Any:
    """As `measure_any`, and as quick as `measure` where they are plain."""
    if replay is not None and (found := replay.again(tensors)) is not None:
        return found
    torch = sys.modules["torch"]
    for place, tensor in enumerate(tensors):
        if type(tensor) is torch.Tensor:
            if tensor.dtype is torch.float64 and tensor.is_cuda and not tensor.is_sparse:
                tensors[place] = tensor.detach().view(torch.int64)  # which the Triton kernel reads
        elif tensor is not None:
            return measure_any(tensors, replay)
    return measure(tensors, replay)


def short_digests(tensors: list[Any], replay: Replay | None = None) -> Any:
    """An array of 32 bits for each tensor or None, or a `Late` of it."""
    absent = [place for place, tensor in enumerate(tensors) if tensor is None]
    return then(_shortened, measure_state(tensors, replay), absent)


def short_digest(number: float) -> int:
    return FINITE + hash(number) % PRIME if math.isfinite(number) else NON_FINITE


def _shortened(measures: Measures, absent: list[int]) -> array[int]:
    short = array("I", [FINITE + digest % PRIME for digest in measures.digests])
    if not math.isfinite(sum(measures.norms)):
        for place, norm in enumerate(measures.norms):
            short[place] = short[place] if math.isfinite(norm) else NON_FINITE
    for place in absent:
        short[place] = NONE
    return short
