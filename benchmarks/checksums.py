"""What the probe costs for each byte, in the C kernel, and for each tensor of a wide model."""

import base64
import hashlib
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from statistics import fmean

from benchmarks.results import Row
from benchmarks.timing import in_new_process, interleave, noise, seconds
from benchmarks.turns import Job
from benchmarks.workspace import RECORDED, Workspace, environment, output, script
from tracker.store import Store

_BYTES = 100_000_000
Shapes = list[tuple[int, ...]]
_GPT2_BLOCK: Shapes = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,)]
_GPT2_BLOCK += [(768,)] * 6
_SKETCHED: dict[str, tuple[str, Shapes]] = {
    "distilgpt2's tensors, float32": ("float32", [(50257, 768), (1024, 768), *_GPT2_BLOCK * 6]),
    "a layer of Llama 7B, bfloat16": ("bfloat16", [*[(4096, 4096)] * 4, *[(11008, 4096)] * 3]),
    "LoRA adapters of rank 16, float32": ("float32", [(16, 4096), (4096, 16)] * 128),
}
_WIDE_STEPS, _EARLY = 72, 8


def checksum(workspace: Workspace) -> list[Row]:
    where = [workspace.peer(), "-c", "import site; print(site.getsitepackages()[0])"]
    rates = in_new_process(_rates, output(where, environment()).strip())
    limit = (rates["sum"] + rates["again"]) / 2
    of_limit, of_sha1 = rates["tracker"] / limit, rates["tracker"] / rates["sha1"]
    row = Row(
        "Checksum and norm of 100 MB, one core",
        f"{rates['tracker']:.1f} GB/s: {of_limit:.2f}× the limit, {of_sha1:.1f}× SHA-1; "
        f"{rates['torch']:.1f} GB/s without the C kernel",
        f"`tensor.sum()`, the limit, {limit:.1f} GB/s, {noise(rates['sum'], rates['again'])}; "
        f"SHA-1 {rates['sha1']:.1f}; xxh3 {rates['xxh3']:.1f}",
        "≥ 0.8× the limit, ≥ 5× SHA-1",
        of_limit >= 0.8 and of_sha1 >= 5,
    )
    return [row]


def _rates(peers: str) -> dict[str, float]:
    sys.path.append(peers)
    import torch
    import xxhash

    from tracker.runners.probe.checksums import portable
    from tracker.runners.probe.checksums.dispatch import measure

    torch.set_num_threads(1)
    tensor = torch.randn(_BYTES // 4)
    raw = tensor.numpy().data
    _await_kernel()
    paths: dict[str, Callable[[], object]] = {
        "sum": tensor.sum,
        "tracker": partial(measure, [tensor]),
        "again": tensor.sum,
        "xxh3": partial(xxhash.xxh3_64_digest, raw),
        "sha1": partial(hashlib.sha1, raw),
        "torch": partial(portable.measure_alike, [tensor]),
    }
    times = interleave({name: partial(seconds, path) for name, path in paths.items()}, rounds=20)
    return {name: _BYTES / took / 1e9 for name, took in times.items()}


def _await_kernel() -> None:
    from tracker.runners.probe.checksums.dispatch import host_kernel

    give_up = time.monotonic() + 60  # in a checkout, the first use builds the kernel
    while not host_kernel().get():
        if time.monotonic() > give_up:
            raise RuntimeError("the C kernel could not be built")
        time.sleep(0.1)


def sketch(workspace: Workspace) -> list[Row]:
    rows = []
    for name, times in in_new_process(_sketch_times).items():
        summed = (times["checksum"] + times["again"]) / 2
        ratio = times["sketch"] / summed
        measured = f"{ratio:.2f}× ({times['sketch'] * 1e3:.1f} ms)"
        beside = (
            f"their checksum, {summed * 1e3:.1f} ms, {noise(times['checksum'], times['again'])}"
        )
        rows.append(Row(f"A sketch of {name}", measured, beside, "≤ 2×", ratio <= 2))
    return rows


def _sketch_times() -> dict[str, dict[str, float]]:
    import numpy as np
    import torch

    from tracker.runners.probe.checksums.dispatch import measure
    from tracker.runners.probe.sketches import arrays, kernel
    from tracker.runners.probe.sketches.definition import RECORD

    def records(packed: str) -> np.ndarray:
        return np.frombuffer(base64.b64decode(packed), "<f4").reshape(-1, RECORD)

    torch.set_num_threads(1)
    _await_kernel()
    found = {}
    for name, (dtype, shapes) in _SKETCHED.items():
        tensors = {at: torch.randn(own).to(getattr(torch, dtype)) for at, own in enumerate(shapes)}
        summing = partial(measure, list(tensors.values()))
        paths = {"checksum": summing, "sketch": partial(kernel.sketch, tensors), "again": summing}
        turns = {key: partial(seconds, path, time.process_time) for key, path in paths.items()}
        found[name] = interleave(turns, rounds=20)
        in_float64 = arrays.sketch_arrays((at, one.float().numpy()) for at, one in tensors.items())
        expected = records(in_float64)
        if (abs(records(kernel.sketch(tensors)) - expected) > 5e-6 * expected[:, 1:2]).any():
            raise RuntimeError(f"the sketches of {name} are wrong")
    return found


def wide(workspace: Workspace) -> list[Row]:
    return [_wide(workspace, *model) for model in ((3_000, 1), (30_000, 1), (30_000, 50))]


def _wide(workspace: Workspace, tensors: int, every: int) -> Row:
    data = workspace.new_data()
    command = [sys.executable, *script("wide", "--tensors", tensors, "--every", every)]
    # A model with so many tensors of real size has this many sketched first steps.
    env = environment(data, TRACKER_SKETCH_STEPS=5, PYTHONUNBUFFERED=1)
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job(line, env)) for line in (command, [*RECORDED, *command])]
        clocks: list[list[float]] = [[], []]
        for step in range(_WIDE_STEPS + 1):
            for job, clock in zip(jobs, clocks, strict=True):
                if step:
                    job.tell("on")
                clock.append(float(job.line_with(f"s at step {step}\n").split()[0]))
        for job in jobs:
            job.tell("")
            job.finish()
    store = Store(data)
    store.sync()
    last = store.frame(f"FROM checksums WHERE step = {_EARLY}")
    if len(last) != tensors or store.runs()[0].steps != _WIDE_STEPS:
        raise RuntimeError(f"{len(last)} checksums at a step, and {store.runs()[0].steps} steps")
    plain, recorded = ([b - a for a, b in pairwise(clock)] for clock in clocks)
    added = [one - other for one, other in zip(recorded, plain, strict=True)]
    each = fmean(added[_EARLY:]) / tensors * 1e6
    frozen = f", {1 - 1 / every:.0%} frozen" if every > 1 else ""
    return Row(
        f"The probe, with {tensors:,} tensors{frozen}",
        f"{each:.2f} µs a tensor and step; steps 1-{_EARLY} add {sum(added[:_EARLY]):.1f} s",
        f"a step of {fmean(plain[_EARLY:]) * 1e3:.0f} ms without tracker",
        "≤ 1 µs",
        each <= 1,
    )
