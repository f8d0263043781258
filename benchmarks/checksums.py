"""The C kernel beside the speed of memory, and beside two hashes that give no norm."""

import hashlib
import sys
import time
from collections.abc import Callable
from functools import partial

from benchmarks.results import Row
from benchmarks.timing import in_new_process, interleave, noise, seconds
from benchmarks.workspace import Workspace, environment, output

_BYTES = 100_000_000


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
    from tracker.runners.probe.checksums.dispatch import kernel_for as path_on
    from tracker.runners.probe.checksums.dispatch import measure

    torch.set_num_threads(1)
    tensor = torch.randn(_BYTES // 4)
    raw = tensor.numpy().data
    give_up = time.monotonic() + 60  # in a checkout, the first use builds the kernel
    while path_on(tensor) != "c":
        if time.monotonic() > give_up:
            raise RuntimeError("the C kernel could not be built")
        time.sleep(0.1)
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
