"""Events whose run is not known yet. After a kill, the supervisor recovers their copy on disk."""

from __future__ import annotations

import contextlib
import copy
import os
import time
from collections import deque
from collections.abc import Iterator

from ..events import Event, PlacementEvent, ProcessEvent, UpdateEvent
from ..log import Log, stamp

ROLE = "held"  # of the copy's writer
MAX_WAIT_S = 30.0  # then the events go where they most likely belong
_MAX_EVENTS = 10_000


class EventBuffer:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._events: deque[Event] = deque()
        self._copy: Log | None = None
        self._placement: PlacementEvent | None = None
        self._waiting_since: float | None = None

    def __len__(self) -> int:
        return len(self._events)

    @property
    def is_waiting(self) -> bool:
        """For the next update, which will show the trial."""
        return self._waiting_since is not None

    @property
    def is_overdue(self) -> bool:
        since = self._waiting_since
        return len(self) >= _MAX_EVENTS or bool(since and time.monotonic() - since > MAX_WAIT_S)

    def start_waiting(self) -> None:
        self._waiting_since = self._waiting_since or time.monotonic()

    def add(self, event: Event) -> None:
        event = copy.copy(event)
        # Of two `update` events the later one counts, and the trial's name is yet to be written.
        if event.TYPE != UpdateEvent.TYPE:
            event.time = event.time or stamp()
        self._events.append(event)
        if self._copy is not None:
            self._copy.write(event)

    def place(self, placement: PlacementEvent) -> None:
        """Say in the copy where the events most likely belong."""
        with contextlib.suppress(OSError):
            if self._copy is None:
                self._copy = Log(self._folder, ProcessEvent(role=ROLE, parent=os.getppid()))
            if placement != self._placement:
                self._placement = placement
                self._copy.write(placement)

    def drain(self) -> Iterator[Event]:
        self._waiting_since = None
        while self._events:
            yield self._events.popleft()
        log, self._copy, self._placement = self._copy, None, None
        if log is not None:
            log.close()
            with contextlib.suppress(OSError):
                os.unlink(log.path)
