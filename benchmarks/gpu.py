"""Tests and times the CUDA checksum paths. It needs torch alone: `python -m benchmarks.gpu`.

With TRITON_INTERPRET=1 it tests the Triton kernel on the CPU instead, and times nothing.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracker.runners.probe.checksums import fused, kernels, measure, portable
from tracker.runners.probe.readback import resolve

SPAN = 1024 * fused.ROWS * fused.ROUNDS


def cases(dtype: torch.dtype) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    for shape in ((), (1,), (1023,), (3, 1024), (SPAN,), (SPAN + 1,), (3, SPAN - 7)):
        yield torch.randn(shape, generator=generator).to(dtype)
    images = torch.randn(5, 70, 3, 3, generator=generator).to(dtype)
    yield images.contiguous(memory_format=torch.channels_last)
    yield images[:, :, None].contiguous(memory_format=torch.channels_last_3d)
    limits = torch.finfo(dtype)
    for value in (0.0, -0.0, limits.tiny * limits.eps, limits.max, float("inf")):
        yield torch.full((9,), value, dtype=dtype)


def check(device: torch.device) -> None:
    paths = [fused.measure_alike, portable.measure_alike, measure]
    for dtype in fused.DTYPES:
        assert kernels.device_kernel(device, dtype) is fused
        on_host = list(cases(dtype))
        expected = portable.measure_alike(on_host)
        tensors = [tensor.to(device) for tensor in on_host]
        assert all(map(fused.accepts, tensors))
        for path in paths:
            assert kernels.agree(resolve(path(tensors)), expected), (path.__module__, dtype)
            (norm,) = resolve(path([tensors[2] * float("nan")])).norms
            assert norm != norm, (path.__module__, dtype)
    print(f"Every path agrees on {device}.")


def time_paths(device: torch.device) -> None:
    layer = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), *[(768,)] * 6]
    tensors = [torch.randn(shape, device=device) for shape in [(50257, 768), *layer * 12]]
    flat = torch.cat([tensor.view(-1) for tensor in tensors])
    paths: dict[str, Callable[[], Any]] = {
        "tensor.sum()": flat.sum,
        "Triton": lambda: fused.measure_alike(tensors),
        "torch": lambda: portable.measure_alike(tensors),
    }
    print(f"GPT-2 small's parameters on {torch.cuda.get_device_name(device)}:")
    for name, path in paths.items():
        path()
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")  # no path may make the host wait
        began = time.perf_counter()
        for _ in range(20):
            path()
        host = (time.perf_counter() - began) / 20
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        whole = (time.perf_counter() - began) / 20
        print(f"  {name:13} {flat.nbytes / whole / 1e9:6.0f} GB/s, host {host * 1e3:.2f} ms")


def main() -> None:
    os.environ[kernels.SETTING] = "triton"
    if os.environ.get("TRITON_INTERPRET") == "1":
        check(torch.device("cpu"))
    elif torch.cuda.is_available():
        check(torch.device("cuda", 0))
        time_paths(torch.device("cuda", 0))
    else:
        sys.exit("There is no GPU. TRITON_INTERPRET=1 tests the kernel without one.")


if __name__ == "__main__":
    main()
