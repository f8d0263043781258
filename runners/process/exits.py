"""Sees processes end, and reads each one's exit code before its parent collects it.

A rank that is killed writes nothing, and its launcher keeps the code to itself.
"""

import contextlib
import os
import sys
from pathlib import Path

import psutil

from .family import is_alive

_EXIT_CODE = 49  # the field of /proc/PID/stat, counted from the one after the name


class Exits:
    def __init__(self) -> None:
        self._watched: dict[int, psutil.Process] = {}
        self._handles: dict[int, int] = {}

    def watch(self, process: psutil.Process) -> None:
        self._watched[process.pid] = process
        if sys.platform == "linux":
            with contextlib.suppress(OSError, AttributeError):  # an old kernel or C library
                self._handles[process.pid] = os.pidfd_open(process.pid)

    @property
    def handles(self) -> list[int]:
        """Descriptors that become readable when a process ends."""
        return list(self._handles.values())

    @property
    def needs_polling(self) -> bool:
        return len(self._handles) < len(self._watched)

    def take(self) -> dict[int, int | None]:
        """The processes that have ended since the last call, with their codes where known."""
        ended = {pid: _code(pid) for pid, one in self._watched.items() if not is_alive(one)}
        for pid in ended:
            del self._watched[pid]
            if pid in self._handles:
                os.close(self._handles.pop(pid))
        return ended

    def close(self) -> None:
        while self._handles:
            os.close(self._handles.popitem()[1])


def _code(pid: int) -> int | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        status = int(fields[_EXIT_CODE])
        # 0 is also what a kernel shows that keeps the code back.
        return os.waitstatus_to_exitcode(status) if status and fields[0] == b"Z" else None
    except (OSError, IndexError, ValueError):
        return None
