"""A long run's assessment, left in its folder so that others need not read its logs again.

Whoever keeps a live run's current holds a lock on the folder, which ends with that process.
"""

import contextlib
import fcntl
import json
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from tracker import __version__
from tracker.analysis.assessment import Assessment
from tracker.logs.detached import start_detached
from tracker.logs.folder import LogFile, RunFolder
from tracker.monitor.whereabouts import Whereabouts

FILE = "assessment.json"
LARGE = 4 << 20  # bytes of logs; a smaller run is read in a moment
FOLLOWED = 16 << 20  # a run with more is worth a process of its own
_EVERY_S = 1.0
_FRESH_S = 5.0  # a live run's file that is older has lost its publisher
_MAX_SHARE_OF_TIME = 0.05


class Published(NamedTuple):
    run: Assessment
    whereabouts: Whereabouts


class Publisher:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.path / FILE
        self._due = 0.0
        self._gist: object = None  # a change of it does not wait for its turn
        self._unlock: Callable[[], object] | None = None

    def offer(
        self, run: Assessment, logs: Sequence[LogFile], locate: Callable[[], Whereabouts]
    ) -> None:
        """Where the folder is read-only or full, readers do the work themselves."""
        self._hold_lock(run.ended_at is None)
        if size_of(logs) < LARGE:
            return
        began = time.monotonic()
        gist = run.status, [(one.id, one.severity, one.resolved) for one in run.findings]
        with contextlib.suppress(OSError):
            if run.ended_at is None and began < self._due and gist == self._gist:
                os.utime(self._path)
                return
            stored = {"source": _source(logs), "assessment": run.to_json()}
            stored["whereabouts"] = msgspec.to_builtins(locate())
            scratch = self._path.with_name(f".{FILE}.{os.getpid()}")
            try:
                scratch.write_text(json.dumps(stored))
                scratch.replace(self._path)
            finally:
                scratch.unlink(missing_ok=True)
            self._gist = gist
        self._due = began + max(_EVERY_S, (time.monotonic() - began) / _MAX_SHARE_OF_TIME)

    def _hold_lock(self, is_live: bool) -> None:
        if is_live and self._unlock is None:
            if (lock := _lock(self._folder, fcntl.LOCK_SH)) is not None:
                self._unlock = weakref.finalize(self, os.close, lock)
        elif not is_live and self._unlock is not None:
            self._unlock()
            self._unlock = None


def read(folder: RunFolder, logs: Sequence[LogFile]) -> Published | None:
    """What was published, if it is of these very logs or its publisher is still at work."""
    path = folder.path / FILE
    try:
        age, stored = time.time() - path.stat().st_mtime, json.loads(path.read_bytes())
        run, source = Assessment.from_json(stored["assessment"]), _source(logs)
        if run.run_id != folder.id or stored["source"]["tracker"] != __version__:
            return None
        is_current = abs(age) < _FRESH_S if run.ended_at is None else stored["source"] == source
        where = msgspec.convert(stored["whereabouts"], Whereabouts)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return Published(run, where) if is_current else None


def current(folder: RunFolder, logs: Sequence[LogFile]) -> Assessment | None:
    found = read(folder, logs)
    return found.run if found else None


def leave_follower(folder: RunFolder) -> None:
    """For a live run that had to be read: if no one publishes it, start a process that does."""
    if size_of(folder.logs()) < FOLLOWED or not os.access(folder.path, os.W_OK):
        return
    if (lock := _lock(folder, fcntl.LOCK_EX)) is not None:
        with contextlib.suppress(OSError):
            start_detached("tracker.launch.follower", folder.path, keep=[lock])
        os.close(lock)


def size_of(logs: Sequence[LogFile]) -> int:
    return sum(log.size for log in logs if not log.is_edit)


def _lock(folder: RunFolder, how: int) -> int | None:
    """A descriptor that holds it. None if another does, or the file system has no locks."""
    try:
        lock = os.open(folder.path, os.O_RDONLY)
    except OSError:
        return None
    try:
        fcntl.flock(lock, how | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
        return None
    return lock


def _source(logs: Sequence[LogFile]) -> dict[str, object]:
    count = sum(not log.is_edit for log in logs)
    return {"tracker": __version__, "logs": count, "bytes": size_of(logs)}
