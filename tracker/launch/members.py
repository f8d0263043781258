"""Notices a run's processes by the logs that they open, and has their ends recorded."""

import contextlib
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass

from tracker.logs.folder import RunFolder
from tracker.logs.reader import header
from tracker.runners.probe.events import Event
from tracker.runners.probe.log import SUFFIX
from tracker.runners.probe.trials.sweep import ending_of


@dataclass
class _Member:
    log: str
    pid: int
    attempt: int | None  # None for a driver
    ending: Event | None = None


class Members:
    """Those of this node."""

    def __init__(
        self, folder: RunFolder, node: str | None, follow: Callable[[Event], None]
    ) -> None:
        """`follow` gets the first event of each process of this host."""
        self._folder, self._node, self._follow = folder, node, follow
        self._known: set[str] = set()
        self._members: list[_Member] = []
        self.pids: set[int] = set()

    def look(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            names = os.listdir(self._folder.path)
            if self._known.issuperset(name for name in names if name.endswith(SUFFIX)):
                return
        for log in self._folder.logs():
            if log.name + SUFFIX in self._known or not (identity := header(log)):
                continue
            self._known.add(log.name + SUFFIX)
            if identity.get("role") not in ("rank", "driver") or identity.get("node") != self._node:
                continue
            self._members.append(_Member(log.location, identity["pid"], identity.get("attempt")))
            self.pids.add(identity["pid"])
            if identity["host"] == socket.gethostname():
                self._follow(identity)

    def endings(self, reaped: dict[int, int | None]) -> list[Event | None]:
        """Of the ranks of the last attempt, or else of the drivers. None for one that goes on."""
        last = max((m.attempt for m in self._members if m.attempt is not None), default=None)
        found: list[Event | None] = []
        for member in (member for member in self._members if member.attempt == last):
            member.ending = member.ending or ending_of(member.log)
            if member.ending is None and member.pid in reaped:
                found.append({"code": reaped[member.pid]})
            elif member.ending is None or member.ending["type"] == "exit":
                found.append(member.ending)
        return found
