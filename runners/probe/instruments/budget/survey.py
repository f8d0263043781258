"""How full the data folder is. One rank walks it now and then, and tells the others in a file."""

from __future__ import annotations

import contextlib
import os
import threading
import time

NOTE = "folder-size"  # in the run's folder: bytes used, and bytes free on the disk
FRESH_S = 300
OWN_SHARE, OWN_SHARE_OF_FREE = 0.01, 0.05


class Survey:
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
        threading.Thread(target=self.walk, name="tracker-survey", daemon=True).start()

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
