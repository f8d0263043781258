"""Records the room that is left for checkpoints, and how much of it they keep."""

from __future__ import annotations

import contextlib
import os

from ..core import Instrument, Probe, Step
from ..events import DiskEvent
from .checkpoints.renames import Renames

MAX_FILES = 256  # that are looked for after a save; older ones are taken to remain


class Disk(Instrument):
    name = "disk"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._renames = probe.instrument(Renames)
        self.on_run()

    def on_run(self) -> None:
        self._sizes: dict[str, int] = {}  # by path, the oldest first
        self._older = 0
        self._seen: object = None  # the last save

    on_fork = on_run

    def after_update(self, step: Step) -> None:
        """Only by the next step has the script renamed the new files and deleted the old ones."""
        saves = self._renames.saves
        if not saves or (last := saves[-1]) is self._seen:
            return
        self._seen = last
        # The folder of a distributed checkpoint holds every rank's files, so one rank measures it.
        if self.probe.log.rank and os.path.isdir(last.current):
            return
        paths = [save.current for save in saves.copy()]
        known, self._sizes = self._sizes, {}
        for path in dict.fromkeys([*known, *paths]):
            with contextlib.suppress(OSError):
                size = os.path.getsize(path)
                self._sizes[path] = known.get(path) or _in_folder(path) or size
        while len(self._sizes) > MAX_FILES:
            self._older += self._sizes.pop(next(iter(self._sizes)))
        with contextlib.suppress(OSError):
            folder, kept = os.path.dirname(last.current), self._older + sum(self._sizes.values())
            disk = os.statvfs(folder)
            free = disk.f_bavail * disk.f_frsize
            self.probe.emit(DiskEvent(step=last.step, folder=folder, free=free, kept=kept))


def _in_folder(path: str) -> int:
    if not os.path.isdir(path):
        return 0
    with os.scandir(path) as entries:
        return sum(entry.stat().st_size for entry in entries)
