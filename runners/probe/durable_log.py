"""The log of a running job, which outlasts a full disk and the deletion of its folder."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Hashable
from typing import Any, Callable, TypeVar

from . import events
from .events import Event, GapEvent, ProcessEvent
from .log import Log, encode, stamp, warn
from .variables import CUT, WARNED

LOOK_S = 2.0
_MAX_KEPT = 1024
_SAME_LAUNCH_S = 600
_LAST = (events.ExitEvent.TYPE, events.EndedEvent.TYPE)

E = TypeVar("E", bound=Event)


def _latest(
    kind: type[E], about: Callable[[E], Hashable] = lambda _: None
) -> tuple[str, Callable[[Any], Hashable]]:
    return kind.TYPE, about


# Kept in memory: events that later ones are read by, and those that tell how the job ended.
_KEPT = dict(
    [
        *map(_latest, (events.ProcessEvent, events.ParametersEvent, events.SwitchedOffEvent)),
        *map(_latest, (events.HandoverEvent, events.ExceptionEvent, events.ExitEvent)),
        *map(_latest, (events.SignalEvent, events.KillEvent, events.EndedEvent)),
        _latest(events.RunEvent, lambda event: event.name),
        _latest(events.UpdateEvent, lambda event: tuple(event.as_dict())),
        _latest(events.SettingsEvent, lambda event: event.optimizer),
        _latest(events.GroupEvent, lambda event: event.name),
        _latest(events.InstrumentFailedEvent, lambda event: event.instrument),
        _latest(events.ReapedEvent, lambda event: event.pid),
        _latest(events.FindingEvent, lambda event: event.id),
        _latest(events.WarningEvent, lambda event: event.message),
    ]
)


class DurableLog(Log):
    """While it cannot be written, an empty file beside it says so, which needs no room."""

    def __init__(self, folder: str | os.PathLike[str], writer: ProcessEvent) -> None:
        self.obstacle: OSError | None = None  # what has kept it from being created so far
        self._kept: dict[Any, bytes] = {}
        self._owed: dict[Any, bytes] = {}  # those of them that the file lacks
        self._written = 0  # other events in the file
        self._began = self._looked_at = stamp()
        self._is_cut = self._is_marked = self._is_closed = False
        self._looking = threading.Lock()  # never waited for
        self._speaks = not writer.rank
        super().__init__(folder, writer)

    def _create(self) -> int:
        try:
            file = super()._create()
        except OSError as error:
            self.obstacle = error
            return -1
        self.obstacle = None
        return file

    def _append(self, event: Event, line: bytes, now: float) -> None:
        if abs(now - self._looked_at) > LOOK_S or event.TYPE in _LAST:
            self.look()
        key = self._keep(event, line) if event.TYPE in _KEPT else None
        if (not self._is_cut or self._mend(now)) and self._put(line):
            self._written += key is None
            return
        if key is None:
            self._lost += 1
        else:
            self._owed[key] = line
        self._cut()

    def look(self) -> None:
        """Begin a new file if this one has been deleted, or could not be created."""
        self._looked_at = now = stamp()
        if self._is_closed or not self._looking.acquire(blocking=False):
            return
        try:
            with contextlib.suppress(OSError):
                if self._file < 0:
                    self._file = self._create()
                elif not os.fstat(self._file).st_nlink and not os.path.exists(self.path):
                    self._begin_again()
            if self._is_cut and not self._mend(now):
                self._cut()
        finally:
            self._looking.release()

    def _begin_again(self) -> None:
        folder = os.path.dirname(self.path)
        os.makedirs(folder, exist_ok=True)
        self._unmark()
        self.path = self._new_path(folder)
        file = super()._create()
        owed = self._kept.copy()
        start, taken = b"".join(owed.values()), 0
        with contextlib.suppress(OSError):  # before the swap, since other threads go on writing
            taken = os.write(file, start)
        os.dup2(file, self._file, inheritable=False)
        os.close(file)
        self._lost, self._written = self._lost + self._written, 0
        self._owed = owed if taken < len(start) else {}
        self._is_cut, self._is_torn = True, 0 < taken < len(start)
        self._warn(f"the logs in {folder} were deleted. The job goes on, and is recorded anew.")

    def _keep(self, event: Event, line: bytes) -> Any:
        subject = _KEPT[event.TYPE](event)
        key = (event.TYPE, subject)
        if len(self._kept) >= _MAX_KEPT and subject and key not in self._kept:
            return None
        self._kept[key] = line
        return key

    def _mend(self, now: float) -> bool:
        for key, line in self._owed.copy().items():
            if not self._put(line):
                return False
            self._owed.pop(key, None)
        lost, self._lost = self._lost, 0
        if lost and not self._put(encode(GapEvent(events=lost), now)):
            self._lost += lost
            return False
        self._unmark()
        return True

    def _cut(self) -> None:
        if not (self._is_closed or self._is_marked):
            self._is_cut = self._is_marked = True
            with contextlib.suppress(OSError):
                os.close(os.open(self.path + CUT, os.O_WRONLY | os.O_CREAT, 0o666))

    def _unmark(self) -> None:
        self._is_cut = self._is_marked = False
        with contextlib.suppress(OSError):
            os.unlink(self.path + CUT)

    def _failed(self, error: OSError) -> None:
        # A supervisor that cannot create its log starts no job, and says so itself.
        if not (self._is_closed or (self.obstacle and self._writer.startswith("supervisor-"))):
            super()._failed(self.obstacle or error)

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            if self._is_first_to_warn():
                warn(message)

    def _is_first_to_warn(self) -> bool:
        """Of all the processes that write in the folder."""
        token = os.path.join(os.path.dirname(self.path), WARNED)
        try:
            with contextlib.suppress(FileExistsError):
                os.close(os.open(token, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
                return True
            return self._speaks and os.stat(token).st_mtime < self._began - _SAME_LAUNCH_S
        except OSError:
            return self._speaks

    def close(self) -> None:
        self._is_closed = True
        super().close()
