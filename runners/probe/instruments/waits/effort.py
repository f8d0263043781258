"""Signs that a rank is working although it completes no step and no collective."""

from __future__ import annotations

import contextlib
import glob
import os
import time

from .frames import Place, within_torch

BUSY_SHARE = 0.05  # of one core; a rank that waits in gloo uses a tenth of that
BUSY_BYTES_PER_S = 1 << 16
MOST_STACKS = 4096
MOST_CHILDREN = 256


class Effort:
    """Lives for one pause. Only the heartbeat's thread may use it, whose own work is left out."""

    def __init__(self) -> None:
        self.cpu = 0.0  # cores in use, lately
        self.still = 0.0  # seconds since the last sign of getting anywhere
        self._seen: set[int] = set()
        self._last: tuple[int, int] | None = None
        self._measured = _measure()

    @property
    def busy(self) -> bool:
        return self.cpu >= BUSY_SHARE

    def look(self, stack: list[Place], activity: int, seconds: float) -> None:
        """A loop that sleeps and polls soon shows no new line; an evaluation calls modules."""
        key = hash(tuple(stack))
        changed = self._last is not None and key != self._last[0]
        drew = self._last is not None and activity != self._last[1]
        in_module = any(within_torch(file).startswith("nn/modules") for file, _, _ in stack)
        moved = drew or (changed and (self.busy or in_module or key not in self._seen))
        self.still = 0.0 if moved else self.still + seconds
        self._last = key, activity
        if len(self._seen) < MOST_STACKS:
            self._seen.add(key)

    def measure(self) -> None:
        before, self._measured = self._measured, _measure()
        seconds, own, children, moved = (new - old for new, old in zip(self._measured, before))
        if seconds > 0:
            self.cpu = max(0.0, own / seconds)
            if children / seconds >= BUSY_SHARE or moved / seconds >= BUSY_BYTES_PER_S:
                self.still = 0.0


def _measure() -> tuple[float, float, float, float]:
    own = time.process_time() - time.thread_time()
    return time.monotonic(), own, _children_cpu(), _bytes("self") - _bytes("thread-self")


def _bytes(whose: str) -> int:
    """Read and written so far; 0 where there is no /proc."""
    with contextlib.suppress(OSError, ValueError, IndexError), open(f"/proc/{whose}/io") as file:
        words = file.read().split()
        return int(words[1]) + int(words[3])
    return 0


def _children_cpu() -> float:
    """Seconds used by descendants, such as a DataLoader's workers or a compiler."""
    ticks, family = 0, [str(os.getpid())]
    for pid in family:
        with contextlib.suppress(OSError, ValueError):
            with open(f"/proc/{pid}/stat", "rb") as stat:
                times = stat.read().rpartition(b")")[2].split()[11:15]
            ticks += sum(map(int, times[2:] if pid == family[0] else times))
            for path in glob.glob(f"/proc/{pid}/task/*/children"):
                with open(path) as file:
                    family += file.read().split()[: max(0, MOST_CHILDREN - len(family))]
    return ticks / os.sysconf("SC_CLK_TCK")
