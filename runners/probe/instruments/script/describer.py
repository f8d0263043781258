"""Writes what the script says about its run: name, tags, config, summary.

Every rank may say it, each a little differently, and the run has room for one answer. Rank 0's
counts: it lists the keys that it has spoken for in a file, and the other ranks add only the rest.
In the config, what the script sets outranks a framework's settings, and those its own arguments.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Callable

from ...instrument import Instrument
from ...journal import joined_place, launched_place
from ...masking import remember
from .values import abridged, entries, plain

if TYPE_CHECKING:
    from ...core import Probe

GIVEN = "TRACKER_GIVEN"  # the fields that the command line gave, which the script leaves alone
_SPOKEN_FOR = "described"
_CHOSEN = "chosen"  # in that file: a setting that the script gave, in any process or attempt
_ARGUMENTS = "arguments"
_DICTS = ("config", "summary")


class Describer(Instrument):
    name = "description"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self.arguments: Callable[[], dict[str, Any]] = dict  # those that the script has parsed
        self._waiting: dict[str, Any] = {}
        self.reset()

    @property
    def leads(self) -> bool:
        """Whether this process is rank 0, or no rank at all."""
        rank = self.probe.journal.rank
        return not (rank if rank is not None else (joined_place() or launched_place() or (0,))[0])

    def describe(self, changes: dict[str, Any]) -> None:
        self._chosen.update(field for field, value in changes.items() if value is not None)
        keys = [str(key) for key in changes.get("config") or ()]
        self._chosen_settings.update(keys)
        self.claim(_CHOSEN, keys)
        self._add_first_arguments()
        self._take(changes)

    def suggest(self, config: Any, **fields: Any) -> None:
        """What a framework says of the run, where the script has not said otherwise."""
        settings = {key: abridged(value) for key, value in (entries(config) or {}).items()}
        self._suggested.update(settings)
        self._add_first_arguments()
        free = {field: value for field, value in fields.items() if field not in self._chosen}
        self._take({**free, "config": self._unchosen(settings)})

    def say_arguments(self) -> None:
        """Those that are new, or have changed since."""
        if self._add_arguments():
            self.flush()

    def has_arguments(self) -> bool:
        """Whether any process of the run has said its own."""
        return _mark(_ARGUMENTS, "") in self._marks()

    def _add_first_arguments(self) -> None:
        if not self._arguments_said:
            self._add_arguments()

    def _add_arguments(self) -> bool:
        if not self.leads or self.probe.journal.folder is None:
            return False
        said = self._arguments_said
        new = {k: v for k, v in self.arguments().items() if k not in said or said[k] != v}
        if new:
            said.update(new)
            self.claim(_ARGUMENTS, [""])
            free = self._unchosen({key: new[key] for key in new if key not in self._suggested})
            self._waiting.setdefault("config", {}).update(free)
        return bool(new)

    def _unchosen(self, settings: dict[str, Any]) -> dict[str, Any]:
        taken = self._marks() if settings else ()
        return {
            key: value
            for key, value in settings.items()
            if key not in self._chosen_settings and _mark(_CHOSEN, key) not in taken
        }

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
        self.write(changes)

    def write(self, changes: dict[str, Any]) -> None:
        """From any thread."""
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
            if unasked := [k for k in changes.get("config", ()) if k not in self._chosen_settings]:
                changes["unasked"] = unasked
            self.probe.emit("update", **changes)

    def claim(self, field: str, keys: Iterable[str]) -> None:
        new = [key for key in keys if (field, key) not in self._claimed]
        if new and self.leads and self.probe.journal.folder is not None:
            self._claimed.update((field, key) for key in new)
            with contextlib.suppress(OSError), open(self._path(), "a") as file:
                file.write("".join(f"{_mark(field, key)}\n" for key in new))

    def _unclaimed(self, changes: dict[str, Any]) -> dict[str, Any]:
        taken = self._marks()

        def is_free(field: str, key: str) -> bool:
            is_chosen = field == "config" and key in self._chosen_settings
            return _mark(_CHOSEN if is_chosen else field, key) not in taken

        return {
            field: {key: item for key, item in value.items() if is_free(field, key)}
            if field in _DICTS
            else value
            for field, value in changes.items()
            if _mark(field, "") not in taken
        }

    def _marks(self) -> set[str]:
        try:
            with open(self._path(), errors="replace") as file:
                return set(file.read().split())
        except OSError:
            return set()

    def _path(self) -> str:
        return os.path.join(str(self.probe.journal.folder), _SPOKEN_FOR)

    def reset(self) -> None:
        self._waiting = {}
        self._claimed: set[tuple[str, str]] = set()
        self._chosen: set[str] = set()  # the fields that the script has set
        self._chosen_settings: set[str] = set()
        self._suggested: set[str] = set()
        self._arguments_said: dict[str, Any] = {}

    def on_exit(self) -> None:
        self.flush()

    def on_fork(self) -> None:
        self.reset()


def _mark(field: str, key: str) -> str:
    return f"{field}:{zlib.crc32(key.encode(errors='replace')):08x}"
