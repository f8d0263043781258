"""Samples the memory that a rank holds between steps, and how much is left."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..core import Instrument, Probe, Step
from ..device.tensors import tensors_in
from ..events import MemoryEvent
from .script.containers import largest_containers
from .training.epochs import Epochs

MIN_STRIDE, STRIDE_SHARE, MAX_INTERVAL_S = 4, 1 / 32, 30.0  # the share is of the steps so far
GROWTH_BYTES = 16 << 20  # after which what is left is read again
WATCHED_LOSSES = 8
# The script's containers are looked at only if memory grows after the start, ever less often.
WARM_UP_STEPS, SEARCH_SPACING = 16, 1.125
# By version: where the hierarchy is, its files of limit and use, and its name for the page cache
# that the kernel would take back first.
_CGROUP_V2 = "sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"
_CGROUP_V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)


class Memory(Instrument):
    name = "memory"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self.on_rank()

    def on_rank(self) -> None:
        self._due = 1
        self._last = 0, time.monotonic()  # the step and time of the last sample
        self._losses: deque[weakref.ref[Any]] = deque(maxlen=WATCHED_LOSSES)
        self._loss: weakref.ref[Any] | None = None
        self._workers: list[int] = []
        self._batch_values: int | None = None
        self._batch_number: int | None = None
        self._host_when_read = 0
        self._searched: tuple[int, int] | None = None  # the step, and the bytes then in use

    def on_batch(self, batch: Any, iterator: Any) -> None:
        if self.probe.completed + 1 >= self._due:
            self._workers = [worker.pid for worker in getattr(iterator, "_workers", ())]
            self._batch_values = next((one.numel() for one in tensors_in(batch)), None)
            is_stream = (
                iterator._dataset_kind == sys.modules["torch"].utils.data._DatasetKind.Iterable
            )
            self._batch_number = None if is_stream else iterator._num_yielded

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        if self.probe.completed + 1 >= self._due and roots and getattr(roots[0], "grad_fn", None):
            self._loss = weakref.ref(roots[0])

    def after_update(self, step: Step) -> None:
        if step.number < self._due:
            return
        (before, then), now = self._last, time.monotonic()
        in_interval = MAX_INTERVAL_S * (step.number - before) / max(now - then, 1e-6)
        self._due = step.number + max(MIN_STRIDE, int(min(step.number * STRIDE_SHARE, in_interval)))
        self._last = step.number, now
        self.probe.sleep(self.on_batch, self.on_backward_roots, self.after_update, until=self._due)

        event = MemoryEvent(step=step.number)
        event.host, event.allocated = _private_bytes("self")
        event.workers = sum(_private_bytes(pid)[0] or 0 for pid in self._workers) or None
        event.batch_values, event.batch_number = self._batch_values, self._batch_number
        event.kept_losses = sum(loss() is not None for loss in self._losses)
        if self._loss is not None:
            self._losses.append(self._loss)
            self._loss = None
        used = (event.host or 0) + (event.workers or 0)
        if abs(used - self._host_when_read) >= GROWTH_BYTES:
            self._host_when_read, event.host_free = used, free_host_bytes()
        if step.parameters and getattr(step.parameters[-1], "is_cuda", False):
            event.device, event.device_free = _device_bytes(step.parameters[-1].device)
        if self._is_search_due(step.number, (event.host or 0) + (event.device or 0)):
            event.containers = largest_containers(self.probe.instrument(Epochs).samples)
        self.probe.emit(event)

    def _is_search_due(self, step: int, used: int) -> bool:
        if self._searched is None or step <= WARM_UP_STEPS:
            self._searched = step, used
        last, before = self._searched
        if is_due := used >= before + GROWTH_BYTES and step >= SEARCH_SPACING * last:
            self._searched = step, used
        return is_due


def _private_bytes(process: int | str) -> tuple[int | None, int | None]:
    """Resident and allocated. Without mapped files, which the kernel can drop."""
    try:
        _, resident, shared, _, _, allocated = map(int, _text(f"/proc/{process}/statm").split()[:6])
    except (OSError, ValueError):
        return None, None
    page = os.sysconf("SC_PAGE_SIZE")
    return (resident - shared) * page, allocated * page or None


def _device_bytes(device: Any) -> tuple[int | None, int | None]:
    """In use, and left at a step's peak. These are the allocator's own counts: no call to CUDA."""
    cuda = sys.modules["torch"].cuda
    try:
        allocated = cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    except (RuntimeError, KeyError):  # the script's own allocator keeps none
        return None, None
    return allocated["current"], cuda.get_device_properties(device).total_memory - allocated["peak"]


def free_host_bytes(root: str = "") -> int | None:
    """The least of what the host has available and what each cgroup around this process allows."""
    amounts = []
    with contextlib.suppress(OSError, ValueError, KeyError):
        amounts.append(1024 * _numbers(f"{root}/proc/meminfo")["MemAvailable:"])
    with contextlib.suppress(OSError, ValueError):
        amounts += _free_in_cgroups(root)
    return max(0, min(amounts)) if amounts else None


def _free_in_cgroups(root: str) -> Iterator[int]:
    for line in _text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, limit, usage, cache = _CGROUP_V1 if controllers else _CGROUP_V2
        names = path.rstrip("/").split("/")
        # A container sees its own cgroup at the top, and Slurm sets the limit on a parent.
        for depth in range(len(names)):
            folder = "/".join([root, top, *names[1 : depth + 1]])
            with contextlib.suppress(OSError, ValueError, KeyError):  # no limit reads "max"
                left = int(_text(f"{folder}/{limit}")) - int(_text(f"{folder}/{usage}"))
                yield left + _numbers(f"{folder}/memory.stat")[cache]


def _numbers(path: str) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, _text(path).splitlines())}


def _text(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read(1 << 14).decode()
