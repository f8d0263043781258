"""Events that wait to learn their run. A copy on disk is adopted by the supervisor after a kill."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..log import Log, stamp

ROLE = "held"
PLACE = "place"  # the event in the copy that says where the others most likely belong


class Held:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._events: deque[tuple[str, dict[str, Any]]] = deque()
        self._copy: Log | None = None
        self._place: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self._events)

    def add(self, kind: str, fields: dict[str, Any]) -> None:
        # Of two `update` events the later one counts, and the trial's name is yet to be written.
        fields = fields if kind == "update" else {"time": stamp(), **fields}
        self._events.append((kind, fields))
        if self._copy is not None:
            self._copy.write(kind, fields)

    def place(self, place: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            self._copy = self._copy or Log(self._folder, ROLE, parent=os.getppid())
            if place != self._place:
                self._place = place
                self._copy.write(PLACE, place)

    def take(self) -> Iterator[tuple[str, dict[str, Any]]]:
        while self._events:
            yield self._events.popleft()
        copy, self._copy, self._place = self._copy, None, None
        if copy is not None:
            copy.close()
            with contextlib.suppress(OSError):
                os.unlink(copy.path)
