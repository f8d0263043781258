"""How far to thin. Strides are powers of two, so ranks that choose differently share steps."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque

MAX_STRIDE = 1 << 16
DAY_S = 86_400
MIN_STEP_S = 1e-3  # a host that runs ahead of its device can seem to need no time at all

NOTE = "folder-size"  # in the run's folder: bytes used, and bytes free on the disk
FRESH_S = 300
OWN_SHARE, OWN_SHARE_OF_FREE = 0.01, 0.05


def detail_bytes(parameters: int) -> float:
    """14 bytes each in base64, and the names of three fields."""
    return parameters * 14 * 4 / 3 + 40


def stride_for(needed: float, current: int) -> int:
    """The power of two that covers `needed`. It shrinks only with room to spare, so it settles."""
    stride = 1
    while stride < min(MAX_STRIDE, needed if stride >= current else needed * 1.25):
        stride *= 2
    return stride


class TimeStride:
    """Keeps the time that measuring takes under a share of the job's own."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._measured: deque[float] = deque(maxlen=7)
        self._own: deque[float] = deque(maxlen=31)
        self.stride = 1

    def count(self, seconds: float, measuring: float) -> None:
        """A step took `seconds`, of which `measuring` is 0 unless it was measured."""
        if measuring:
            self._measured.append(measuring)
        self._own.append(seconds - measuring)

    def review(self) -> None:
        if self._measured:
            allowed = self._share * max(_median(self._own), MIN_STEP_S)
            self.stride = stride_for(_median(self._measured) / allowed, self.stride)


class DiskStride:
    """Keeps one rank's log within its share of the bytes that a day may take.

    A twentieth of the share can be spent at any speed, so a short run is never thinned. The rest
    is a rate, of which the detail gets what the other events leave.
    """

    MEMORY_S = 300  # over which the rates are averaged
    MIN_ROOM = 0.02  # of the rate, for the detail, however much the other events take

    def __init__(self, bytes_a_day: float) -> None:
        self._reserve = self._credit = bytes_a_day / 20
        self._rate = (bytes_a_day - self._reserve) / DAY_S
        self._seconds = self._other = self._wanted = 0.0
        self.stride = 1

    def spend(self, written: float) -> None:
        """Bytes that say nothing of the rate to come, such as those of the first steps."""
        self._credit -= written

    def review(self, seconds: float, written: float, detail: float, wanted: float) -> None:
        """In `seconds` the log grew by `written`, of which `detail` was detail; unthinned, the
        detail would have been `wanted`."""
        self._credit = min(self._reserve, self._credit + self._rate * seconds - written)
        kept = self.MEMORY_S / (self.MEMORY_S + seconds)
        self._seconds = self._seconds * kept + seconds
        self._other = self._other * kept + max(0, written - detail)
        self._wanted = self._wanted * kept + wanted
        if self._credit < self._reserve / 4 or self.stride > 1:
            allowed = self._rate * self._seconds
            room = max(allowed - self._other, allowed * self.MIN_ROOM, 1e-9)
            self.stride = stride_for(self._wanted / room, self.stride)


def cap_stride(fullness: float) -> int:
    """For a data folder that is this share of its cap."""
    return 1024 if fullness >= 1 else 128 if fullness >= 0.9 else 16 if fullness >= 0.8 else 1


def _median(values: deque[float]) -> float:
    return sorted(values)[len(values) // 2]


class DiskUsage:
    """How full the data folder is. One rank walks it at times, and tells the others in a file."""

    def __init__(self, run_folder: str, cap: float) -> None:
        self._note, self._cap = os.path.join(run_folder, NOTE), cap
        self._data = data_folder(run_folder)
        self._used, self._free = 0, cap
        self._written_then = 0.0

    def fullness(self, written: float) -> float:
        """The share of the cap, or of a smaller disk, in use once the run has `written` bytes.

        0 for as long as the run is small, since thinning it would save next to nothing.
        """
        # A run too small to matter is spared the walk.
        if written >= self._cap / 10_000:
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                self._start_if_stale()
                self._read(written)
        if written < min(self._cap * OWN_SHARE, self._free * OWN_SHARE_OF_FREE):
            return 0.0
        limit = max(1, min(self._cap, self._used + self._free))
        return (self._used + written - self._written_then) / limit

    def walk(self) -> None:
        with contextlib.suppress(OSError):
            used, disk = _size(self._data), os.statvfs(self._data)
            free = disk.f_bavail * disk.f_frsize if disk.f_blocks else int(self._cap)
            draft = f"{self._note}.{os.getpid()}"
            with open(draft, "w") as file:
                file.write(f"{used} {free}\n")
            os.replace(draft, self._note)

    def _start_if_stale(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if time.time() - os.stat(self._note).st_mtime < FRESH_S:
                return
        with open(self._note, "a"):
            os.utime(self._note)  # the other ranks now leave the walk to this one
        # In a thread, because the data folder may be large, or on a network file system.
        threading.Thread(target=self.walk, name="tracker-disk-usage", daemon=True).start()

    def _read(self, written: float) -> None:
        with open(self._note) as file:
            used, free = map(int, file.read().split())
        if (used, free) != (self._used, self._free):
            self._used, self._free, self._written_then = used, free, written


def data_folder(run_folder: str) -> str:
    parent = os.path.dirname(os.path.abspath(run_folder))
    if os.path.basename(parent) == "runs":
        return os.path.dirname(parent)
    return os.environ.get("TRACKER_DIR") or run_folder  # the run's folder is a local spool


def _size(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
