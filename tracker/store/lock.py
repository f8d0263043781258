"""The lock that lets one process at a time change the store. The kernel frees it at a kill.

Its holder keeps touching the file, so that a waiter can tell a long sync from a suspended process.
filelock has no such heartbeat, and would add audit and fork hooks to a script that calls `sql`.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tracker.errors import TrackerError

HEARTBEAT_TIMEOUT_S = 10.0
_HEARTBEAT_S = 0.5
_POLL_S = 0.02


class HolderSuspended(TrackerError):
    """The lock's holder shows no sign of life, as after Ctrl-Z."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"a suspended tracker process holds {path}; resume it or end it.")
        self.heartbeat = heartbeat(path)


def heartbeat(path: Path) -> int | None:
    """Keeps changing while a holder of the lock runs."""
    try:
        with path.open("rb") as file:  # opening makes a network file system ask its server
            return os.fstat(file.fileno()).st_mtime_ns
    except OSError:
        return None


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[bool]:
    """Whether the lock was taken. It waits for as long as the holder is at work."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        if not _take(file, path, wait):
            yield False
            return
        done = threading.Event()
        thread = threading.Thread(target=_send_heartbeats, args=(path, done), daemon=True)
        try:
            thread.start()
            yield True
        finally:
            done.set()
            # Closing is not enough: a child forked meanwhile shares the descriptor.
            fcntl.flock(file, fcntl.LOCK_UN)


def _take(file: BinaryIO, path: Path, wait: bool) -> bool:
    last, since = heartbeat(path), time.monotonic()
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if not wait:
            return False
        if (now := heartbeat(path)) != last:
            last, since = now, time.monotonic()
        elif time.monotonic() - since > HEARTBEAT_TIMEOUT_S:
            raise HolderSuspended(path)
        time.sleep(_POLL_S)


def _send_heartbeats(path: Path, done: threading.Event) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)
        while not done.wait(_HEARTBEAT_S):
            os.utime(path)
