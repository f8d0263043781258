"""Holds the kernels to values worked out on the host. As a program, it keeps the result."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ..checksums import portable
from ..checksums.c_kernel import agree
from ..checksums.definition import BLOCK
from ..device.plans import locate
from ..device.readback import resolve
from ..log import unpack
from ..projections.portable import agrees
from ..sketches.definition import RECORD
from ..sketches.kernel import sketch
from . import selection

NORM_TOLERANCE = 2e-6
SKETCH_TOLERANCE = 1e-4  # of the tensor's norm


def cases(dtype: Any, device: Any, large: bool) -> Iterator[Any]:
    """The same values on any device, in each arrangement that takes another way in a kernel."""
    generator = torch.Generator().manual_seed(0)

    def values(*shape: int) -> Any:
        if dtype.is_floating_point:
            # With a mean other than 0, the rounding of the keys would add up in a large sketch.
            drawn = torch.randn(shape, generator=generator)
            return (drawn if dtype.itemsize > 1 else drawn.abs()).to(dtype).to(device)
        limits = torch.iinfo(torch.uint8 if dtype is torch.bool else dtype)
        low, high = (0, 2) if dtype is torch.bool else (limits.min, limits.max)
        return torch.randint(low, high, shape, generator=generator).to(dtype).to(device)

    yield from (values(), values(3, BLOCK + 5), values(5000)[1:], values(9000)[::7])
    yield values(5, 70, 3, 3).permute(0, 3, 1, 2)
    if dtype.itemsize == 1 or not dtype.is_floating_point:
        return
    yield from (values(17 * BLOCK + 8), values(66, 40), values(2, 1064), values(70, 33).T)
    if large:  # enough partial sums for the second launch to go round its loop
        yield from (values(4200, 4104), values(70 * BLOCK + 3))


def extremes(dtype: Any, device: Any) -> Iterator[Any]:
    limits = torch.finfo(dtype)
    for value in (0.0, -0.0, limits.tiny * limits.eps, limits.max, float("inf"), float("nan")):
        yield torch.full((BLOCK + 9,), value, dtype=dtype).to(device)


def disagreement(device: Any, large: bool = True) -> str | None:
    """What the kernels get wrong on a device, if anything."""
    from . import launches

    host = torch.device("cpu")
    for dtype in launches.DTYPES:
        on_host, tensors = list(cases(dtype, host, large)), list(cases(dtype, device, large))
        if dtype in launches.FLOATS:
            taken, records = launches.sketches(device, locate(tensors))
            if len(taken) < len(tensors) or not all(map(_is_sketch_of, on_host, records.cpu())):
                return f"its sketches of {dtype} are wrong"
            if not agrees(partial(launches.projections, device), tensors, on_host):
                return f"its projections of {dtype} are wrong"
            on_host += extremes(dtype, host)
            tensors += extremes(dtype, device)
        _, found = launches.checksums(device, locate(tensors))
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        if not agree(resolve(found), portable.measure_alike(on_host), NORM_TOLERANCE):
            return f"its checksums of {dtype} are wrong"
    return None


def _is_sketch_of(tensor: Any, found: Any) -> bool:
    expected = torch.tensor(unpack("f", sketch({0: tensor}))[1:RECORD])
    limit = SKETCH_TOLERANCE * torch.maximum(expected[0], expected.abs())
    return bool(((found - expected).abs() <= limit).all())


def run(device: Any) -> str | None:
    """Returns the problem, if there is one."""
    test = selection.SelfTest(device)
    try:
        torch.cuda.set_device(device)
        problem = disagreement(device)
    except Exception as error:  # Triton's errors share no base class
        problem = selection.headline(error)
    problem = problem and f"it failed its self-test on this GPU ({problem})"
    test.write(problem)
    return problem


if __name__ == "__main__":
    signal.alarm(selection.LIMIT_S)
    os.nice(10)
    torch.set_num_threads(1)
    run(torch.device("cuda", int(sys.argv[1])))
