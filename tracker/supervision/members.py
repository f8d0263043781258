"""Notices the job's processes by the logs that they open, and has their ends recorded."""

import contextlib
import os
import socket

from tracker.logs.folder import RunFolder
from tracker.logs.reader import header
from tracker.runners.probe.log import SUFFIX
from tracker.runners.supervisor.job import Job


class Members:
    def __init__(self, job: Job, folder: RunFolder, node: str | None) -> None:
        self.rank_pids: list[int] = []  # on this host
        self.has_any = False
        self._job, self._folder, self._node = job, folder, node
        self._known: set[str] = set()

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
            self.has_any = True
            if identity["host"] == socket.gethostname():
                self._job.follow(identity["pid"], identity.get("parent"))
                if identity["role"] == "rank":
                    self.rank_pids.append(identity["pid"])
