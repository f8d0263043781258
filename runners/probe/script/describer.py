"""Writes what the script says about its run: name, tags, config, summary.

Every rank may say it, each a little differently, and the run has room for one answer. Rank 0's
counts: it lists the keys that it has spoken for in a file, and the other ranks add only the rest.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..instrument import Instrument
from ..journal import joined_place, launched_place
from ..masking import masked_event, remember
from .values import abridged, entries, plain

if TYPE_CHECKING:
    from ..core import Probe

GIVEN = "TRACKER_GIVEN"  # the fields that the command line gave, which the script leaves alone
_SPOKEN_FOR = "described"
_DICTS = ("config", "summary")


class Describer(Instrument):
    name = "description"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._waiting: dict[str, Any] = {}
        self.reset()

    @property
    def leads(self) -> bool:
        """Whether this process is rank 0, or no rank at all."""
        rank = self.probe.journal.rank
        return not (rank if rank is not None else (joined_place() or launched_place() or (0,))[0])

    def describe(self, changes: dict[str, Any]) -> None:
        self._chosen.update(field for field, value in changes.items() if value is not None)
        self._chosen_settings.update(changes.get("config") or ())
        self._take(changes)

    def suggest(self, config: Any, **fields: Any) -> None:
        """What a framework says of the run, where the script has not said otherwise."""
        settings = {
            key: abridged(value)
            for key, value in (entries(config) or {}).items()
            if key not in self._chosen_settings
        }
        free = {field: value for field, value in fields.items() if field not in self._chosen}
        self._take({**free, "config": settings})

    def _take(self, changes: dict[str, Any]) -> None:
        """Rank 0 writes at once. The others wait for `flush`, to let it speak first."""
        given = os.environ.get(GIVEN, "").split(",")
        for field, value in changes.items():
            if field in _DICTS:
                value = plain(value)
                if field == "config" and not self.leads:  # it may print what it never writes
                    remember(value)
                self._waiting.setdefault(field, {}).update(value)
            elif field.endswith("_tags"):
                self._waiting.setdefault(field, []).extend(map(str, value))
            elif value is not None and field not in given:
                self._waiting[field] = str(value)
        if self.leads:
            self.flush()

    def flush(self) -> None:
        changes, self._waiting = self._waiting, {}
        if not changes or self.probe.journal.folder is None:
            return
        if self.leads:
            for field, value in changes.items():
                self.claim(field, value if field in _DICTS else [""])
        else:
            changes = self._unclaimed(changes)
        changes = {field: value for field, value in changes.items() if value}
        if changes:
            if self.probe.journal.rank is None and (joined_place() or launched_place()):
                self.probe.take_rank()
            self.probe.emit("update", **masked_event("update", changes))

    def claim(self, field: str, keys: Iterable[str]) -> None:
        new = [key for key in keys if (field, key) not in self._claimed]
        if new and self.leads and self.probe.journal.folder is not None:
            self._claimed.update((field, key) for key in new)
            with contextlib.suppress(OSError), open(self._path(), "a") as file:
                file.write("".join(f"{_mark(field, key)}\n" for key in new))

    def _unclaimed(self, changes: dict[str, Any]) -> dict[str, Any]:
        taken: set[str] = set()
        with contextlib.suppress(OSError), open(self._path(), errors="replace") as file:
            taken = set(file.read().split())
        return {
            field: {key: item for key, item in value.items() if _mark(field, key) not in taken}
            if field in _DICTS
            else value
            for field, value in changes.items()
            if _mark(field, "") not in taken
        }

    def _path(self) -> str:
        return os.path.join(str(self.probe.journal.folder), _SPOKEN_FOR)

    def reset(self) -> None:
        self._waiting = {}
        self._claimed: set[tuple[str, str]] = set()
        self._chosen: set[str] = set()  # the fields that the script has set
        self._chosen_settings: set[Any] = set()

    def on_exit(self) -> None:
        self.flush()

    def on_fork(self) -> None:
        self.reset()


def _mark(field: str, key: str) -> str:
    return f"{field}:{zlib.crc32(key.encode(errors='replace')):08x}"
