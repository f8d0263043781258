"""Keeps the verdict of the kernels' proof, for each model of GPU and each Triton.

The proof runs in a process of its own, since a faulty kernel spoils its whole CUDA context.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
import zlib
from typing import Any, NamedTuple

from .. import cache, variables

LIMIT_S = 300  # of the proof's process
RETRY_S = 86_400  # after a failure, whose cause may be a missing compiler or a busy GPU
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_OF_A_RANK = (variables.RUN_FOLDER, "TRACKER_RECORD", "RANK", "LOCAL_RANK", "WORLD_SIZE")


class Verdict(NamedTuple):
    problem: str | None


class Proof:
    def __init__(self, device: Any) -> None:
        torch = sys.modules["torch"]
        self._index = device.index
        gpu = torch.cuda.get_device_properties(device)
        setting = repr((gpu.name, gpu.major, gpu.minor, str(torch.__version__))).encode()
        self.path = cache.path(f"triton-{zlib.crc32(setting + triton_source() + _source()):08x}")

    def verdict(self) -> Verdict | None:
        with contextlib.suppress(OSError, ValueError, KeyError), open(self.path) as file:
            problem = json.load(file)["problem"]
            if problem is None or time.time() - os.fstat(file.fileno()).st_mtime < RETRY_S:
                return Verdict(problem)
        return None

    def write(self, problem: str | None) -> None:
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        draft = f"{self.path}.{os.getpid()}"
        with open(draft, "w") as file:
            json.dump({"problem": problem}, file)
        os.replace(draft, self.path)

    def has_started(self) -> bool:
        return cache.is_claimed(self.path, 2 * LIMIT_S)

    def start(self) -> bool:
        """False if it cannot be started, here or by another process."""
        environment = {name: value for name, value in os.environ.items() if name not in _OF_A_RANK}
        environment.update(PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
        command = [sys.executable, "-m", f"{__package__}.proof", str(self._index)]
        return cache.start_once(self.path, 2 * LIMIT_S, command, environment)


def headline(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200].rstrip('.') if lines else ''}"


@functools.cache
def triton_source() -> bytes:
    """The file that holds Triton's version, without importing it. Empty where there is none."""
    import importlib.util

    with contextlib.suppress(OSError, ValueError):
        spec = importlib.util.find_spec("triton")
        if spec is not None and spec.origin:
            with open(spec.origin, "rb") as file:
                return file.read()
    return b""


def _source() -> bytes:
    source = b""
    for name in ("kernels.py", "launches.py", "proof.py"):
        with open(os.path.join(_FOLDER, name), "rb") as file:
            source += file.read()
    return source
