"""Keeps track of every process that a job starts, those in sessions of their own included."""

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from ..probe import variables

_PR_SET_CHILD_SUBREAPER = 36
_ABANDONED_S = 30
_EXIT_CODE = 49  # the field of /proc/PID/stat, counted from the one after the name


def adopt_orphans(adopt: bool) -> None:
    """Have the job's orphans become this process's children, so that none is lost from sight."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopt), 0, 0, 0)


class ProcessTree:
    """The command and its descendants, but not the supervisor's own helpers."""

    def __init__(self, command_pid: int, mark: str) -> None:
        """`mark` is the job's TRACKER_SWEEP, which unlike its run's folder is every trial's."""
        self._command_pid, self._mark = command_pid, mark
        self._self = psutil.Process()
        self.members: dict[int, psutil.Process] = {}
        self._zombies: dict[psutil.Process, float] = {}

    def scan(self) -> list[psutil.Process]:
        """The members that are alive now."""
        children: dict[int, list[psutil.Process]] = {}
        # Where orphans cannot be adopted, they are remembered from the last scan.
        found = [member for member in self.members.values() if member.is_running()]
        for process in self._self.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                children.setdefault(process.ppid(), []).append(process)
        self._zombies = {one: since for one, since in self._zombies.items() if one.is_running()}
        found += filter(self._is_of_job, children.get(self._self.pid, ()))
        for process in found:
            found += children.pop(process.pid, ())
        self.members = {process.pid: process for process in found}
        return [process for process in self.members.values() if is_alive(process)]

    def reap_orphans(self) -> dict[int, int]:
        """Collect adopted members that have ended, and return their exit codes."""
        codes = {}
        for pid in self.members.keys() - {self._command_pid}:
            with contextlib.suppress(ChildProcessError):
                reaped, status = os.waitpid(pid, os.WNOHANG)
                if reaped:
                    codes[pid] = os.waitstatus_to_exitcode(status)
        return codes

    def _is_of_job(self, child: psutil.Process) -> bool:
        if child.pid == self._command_pid:
            return True
        with contextlib.suppress(psutil.Error):
            if child.status() == psutil.STATUS_ZOMBIE:
                # Whoever started a helper collects it at once; no one comes for an orphan.
                since = self._zombies.setdefault(child, time.monotonic())
                return time.monotonic() - since > _ABANDONED_S
            return child.environ().get(variables.SWEEP) == self._mark
        return False


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


class ExitWatcher:
    """Sees processes end, and reads each one's exit code before its parent collects it.

    A rank that is killed writes nothing, and its launcher keeps the code to itself.
    """

    def __init__(self) -> None:
        self._watched: dict[int, psutil.Process] = {}
        self.handles: dict[int, int] = {}  # by pid: a descriptor, readable once it has ended

    def watch(self, process: psutil.Process) -> None:
        self._watched[process.pid] = process
        if sys.platform == "linux":
            with contextlib.suppress(OSError, AttributeError):  # an old kernel or C library
                self.handles[process.pid] = os.pidfd_open(process.pid)

    @property
    def needs_polling(self) -> bool:
        return len(self.handles) < len(self._watched)

    def take(self) -> dict[int, int | None]:
        """The processes that have ended since the last call, with their codes where known."""
        ended = {pid: _exit_code(pid) for pid, one in self._watched.items() if not is_alive(one)}
        for pid in ended:
            del self._watched[pid]
            if pid in self.handles:
                os.close(self.handles.pop(pid))
        return ended

    def close(self) -> None:
        while self.handles:
            os.close(self.handles.popitem()[1])


def _exit_code(pid: int) -> int | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        status = int(fields[_EXIT_CODE])
        # 0 is also what a kernel shows that keeps the code back.
        return os.waitstatus_to_exitcode(status) if status and fields[0] == b"Z" else None
    except (OSError, IndexError, ValueError):
        return None
