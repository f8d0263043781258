"""Decides whether a GPU may use the Triton kernels: only once they have passed a self-test on it.

The test runs in a process of its own, since a faulty kernel spoils its whole CUDA context. Its
result is kept for each model of GPU, Triton and torch.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import variables
from ..checksums import cache
from ..device.plans import Located
from ..hooks.guard import is_from_signal_handler
from ..log import warn

POLL_S = 1.0
# The self-test's process takes some hundreds of megabytes of the job's GPU, for some seconds.
ROOM_BYTES, ROOM_SHARE = 2 << 30, 0.1
LIMIT_S = 300  # of the self-test's process
CLAIM_S = 2 * LIMIT_S  # after which a self-test that left no result is over
RETRY_S = 86_400  # after a failure, whose cause may be a missing compiler or a busy GPU
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_OF_A_RANK = (variables.RUN_FOLDER, variables.RECORD, "RANK", "LOCAL_RANK", "WORLD_SIZE")


class DeviceKernels:
    """The kernels on one GPU of this process, or why there are none."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._self_test: SelfTest | None = None  # while there is no result
        self._next_poll, self._was_started = 0.0, False
        self.missing: str | None = None
        setting = os.environ.get(variables.KERNEL)
        if setting == "torch":
            self.missing = f"{variables.KERNEL} is torch"
        elif os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
            self.missing = "TRITON_INTERPRET is set"  # the host would read a device's addresses
        elif not triton_source():
            self.missing = "Triton is not installed"
        elif setting != "triton":
            self._self_test = SelfTest(device)
            self.missing = "it had yet to pass its self-test on this GPU"
            self._read_result()

    def poll(self) -> None:
        """Start the self-test, or take its result."""
        if self._self_test is None or time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + POLL_S
        self._read_result()
        if self._self_test is None:
            return
        if cache.is_claimed(self._self_test.path, CLAIM_S):
            self._was_started = True
        elif self._was_started:
            self._give_up("its self-test on this GPU ended without a result")
        elif not self._has_room():
            self._give_up("the GPU has no room for its self-test; run `tracker doctor --gpu` once")
        elif not self._self_test.start():
            self._give_up("the cache folder, which keeps its self-test, cannot be written")

    def _has_room(self) -> bool:
        free, total = sys.modules["torch"].cuda.mem_get_info(self._device)
        return bool(free >= max(ROOM_BYTES, ROOM_SHARE * total))

    def _read_result(self) -> None:
        if self._self_test is not None and (result := self._self_test.result()) is not None:
            self._self_test, self.missing = None, result.problem

    def _give_up(self, why: str) -> None:
        self._self_test, self.missing = None, why

    def run(self, function: str, located: Located, *more: Any) -> tuple[Sequence[int], Any]:
        """The positions that a function of `launches` has taken, and its result for them."""
        if self.missing is None:
            try:
                from . import launches

                launch = getattr(launches, function)
                found: tuple[Sequence[int], Any] = launch(self._device, located, *more)
                return found
            except Exception as error:  # Triton's errors share no base class
                if is_from_signal_handler(error):
                    raise
                self._give_up(f"it failed with {headline(error)}")
                warn(f"the Triton kernel is not used: {self.missing}. The job goes on.")
        return [], None


_by_device: dict[Any, DeviceKernels] = {}


def kernels_on(device: Any) -> DeviceKernels:
    return _by_device.get(device) or _by_device.setdefault(device, DeviceKernels(device))


def poll_self_tests() -> None:
    for kernels in list(_by_device.values()):
        kernels.poll()


class Result(NamedTuple):
    problem: str | None


class SelfTest:
    def __init__(self, device: Any) -> None:
        torch = sys.modules["torch"]
        self._index = device.index
        gpu = torch.cuda.get_device_properties(device)
        setting = repr((gpu.name, gpu.major, gpu.minor, str(torch.__version__))).encode()
        self.path = cache.path(f"triton-{zlib.crc32(setting + triton_source() + _source()):08x}")

    def result(self) -> Result | None:
        with contextlib.suppress(OSError, ValueError, KeyError), open(self.path) as file:
            problem = json.load(file)["problem"]
            if problem is None or time.time() - os.fstat(file.fileno()).st_mtime < RETRY_S:
                return Result(problem)
        return None

    def write(self, problem: str | None) -> None:
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        draft = f"{self.path}.{os.getpid()}"
        with open(draft, "w") as file:
            json.dump({"problem": problem}, file)
        os.replace(draft, self.path)

    def start(self) -> bool:
        """False if it cannot be started, here or by another process."""
        environment = {name: value for name, value in os.environ.items() if name not in _OF_A_RANK}
        environment.update(PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
        command = [sys.executable, "-m", f"{__package__}.self_test", str(self._index)]
        return cache.start_once(self.path, CLAIM_S, command, environment)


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
    for name in ("kernels.py", "launches.py", "self_test.py"):
        with open(os.path.join(_FOLDER, name), "rb") as file:
            source += file.read()
    return source
