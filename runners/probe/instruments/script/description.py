"""Writes the run's description as the script gives it: name, tags, config and summary.

Every rank may give one, each a little differently, and the run has room for one. Rank 0's wins: it
lists the keys that it has claimed in a file, and the other ranks write only the rest. In the
config, what the script sets outranks a framework's settings, and those outrank its arguments.
"""

from __future__ import annotations

import contextlib
import os
import sys
import zlib
from collections.abc import Collection, Iterable
from typing import Any, Callable

from ... import variables
from ...core import Instrument, Probe
from ...events import UpdateEvent
from ...masking import remember
from ...process_log import group_rank, launcher_rank
from ...record import UNSET
from .values import abridged, entries, plain

# What can be claimed.
_TEXTS = ("name", "project", "group", "notes")
_CONFIG, SUMMARY, _TAGS, _ARGUMENTS = "config", "summary", "add_tags", "arguments"
_EXPLICIT = "chosen"  # a key of the config that the script set or excluded, in any attempt


class _Changes:
    """What has yet to be written."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self.add_tags: list[str] = []
        self.remove_tags: list[str] = []
        self.config: dict[str, Any] = {}
        self.summary: dict[str, Any] = {}


class DescriptionWriter(Instrument):
    name = "description"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self.arguments: Callable[[], dict[str, Any]] = dict  # those that the script has parsed
        self._excluded: set[str] = set()  # kept from one trial to the next
        self.reset()

    def reset(self) -> None:
        self._pending = _Changes()
        self._claimed: set[tuple[str, str]] = set()
        self._explicit_texts: set[str] = set()
        self._explicit_keys: set[str] = set()
        self._suggested_keys: set[str] = set()
        self._arguments_written: dict[str, Any] = {}
        self._has_seen_init = False

    @property
    def is_leader(self) -> bool:
        """Whether this process is rank 0, or no rank at all."""
        rank = self.probe.log.rank
        return not (rank if rank is not None else (group_rank() or launcher_rank() or (0,))[0])

    @property
    def expects_init(self) -> bool:
        """Whether an `init` may yet exclude arguments, which once written cannot be taken back."""
        return not self._has_seen_init and ("tracker" in sys.modules or "wandb" in sys.modules)

    def on_init(self, include: Collection[str] | None, exclude: Collection[str] | None) -> None:
        """Take `config_include_keys` and `config_exclude_keys`, before anything is described."""
        self._has_seen_init = True
        self._excluded = {key for key in self.arguments() if include and key not in include}
        self._excluded.update(map(str, exclude or ()))
        self.claim(_EXPLICIT, self._excluded)
        self.claim(_TAGS)

    def describe(self, update: UpdateEvent) -> None:
        """What the script itself says. Its config and summary may hold any object."""
        given = update.name, update.project, update.group, update.notes
        texts = {field: text for field, text in zip(_TEXTS, given) if isinstance(text, str)}
        keys = [str(key) for key in update.config or ()]
        self._explicit_texts.update(texts)
        self._explicit_keys.update(keys)
        self.claim(_EXPLICIT, keys)
        self._pending.add_tags.extend(map(str, update.add_tags))
        self._pending.remove_tags.extend(map(str, update.remove_tags))
        if update.summary:
            self._pending.summary.update(plain(update.summary))
        self._add(texts, update.config)

    def suggest(self, config: Any, name: Any = None, project: Any = None) -> None:
        """What a framework says of the run, where the script has not said otherwise."""
        settings = {key: abridged(value) for key, value in (entries(config) or {}).items()}
        self._suggested_keys.update(settings)
        texts = {
            field: str(text)
            for field, text in (("name", name), ("project", project))
            if text is not None and field not in self._explicit_texts
        }
        self._add(texts, self._without_explicit(settings))

    def write_arguments(self) -> None:
        """Those that are new, or have changed since."""
        if self._add_arguments():
            self.flush()

    def has_arguments(self) -> bool:
        """Whether any process of the run has written its own."""
        return _claim_line(_ARGUMENTS) in self._read_claims()

    def write_summary(self, values: dict[str, Any]) -> None:
        """At once, from any thread."""
        changes = _Changes()
        changes.summary = plain(values)
        self._write(changes)

    def flush(self) -> None:
        changes, self._pending = self._pending, _Changes()
        self._write(changes)

    def claim(self, field: str, keys: Iterable[str] = ("",)) -> None:
        new = [key for key in keys if (field, key) not in self._claimed]
        if new and self.is_leader and self.probe.log.folder is not None:
            self._claimed.update((field, key) for key in new)
            with contextlib.suppress(OSError), open(self._claims_path(), "a") as file:
                file.write("".join(f"{_claim_line(field, key)}\n" for key in new))

    def on_exit(self) -> None:
        self.flush()

    def on_fork(self) -> None:
        self.reset()

    def _add(self, texts: dict[str, str], config: dict[str, Any] | None) -> None:
        """Rank 0 writes at once. The others wait for `flush`, to let it claim first."""
        if not self._arguments_written:
            self._add_arguments()
        given = os.environ.get(variables.GIVEN, "").split(",")
        self._pending.texts.update((f, text) for f, text in texts.items() if f not in given)
        if config:
            settings = plain(config)
            self._pending.config.update(settings)
            if not self.is_leader:  # it may print what it never writes
                remember(settings)
        if self.is_leader:
            self.flush()

    def _add_arguments(self) -> bool:
        if not self.is_leader or self.probe.log.folder is None:
            return False
        written = self._arguments_written
        new = {k: v for k, v in self.arguments().items() if k not in written or written[k] != v}
        if new:
            written.update(new)
            self.claim(_ARGUMENTS)
            free = {key: value for key, value in new.items() if key not in self._suggested_keys}
            self._pending.config.update(self._without_explicit(free))
        return bool(new)

    def _without_explicit(self, settings: dict[str, Any]) -> dict[str, Any]:
        claims = self._read_claims() if settings else ()
        own = self._explicit_keys | self._excluded
        return {
            key: value
            for key, value in settings.items()
            if key not in own and _claim_line(_EXPLICIT, key) not in claims
        }

    def _write(self, changes: _Changes) -> None:
        if not any(vars(changes).values()) or self.probe.log.folder is None:
            return
        if self.is_leader:
            for field in changes.texts:
                self.claim(field)
            if changes.add_tags or changes.remove_tags:
                self.claim(_TAGS)
            self.claim(_CONFIG, changes.config)
            self.claim(SUMMARY, changes.summary)
        else:
            self._drop_claimed(changes)
        texts = changes.texts
        update = UpdateEvent(
            name=texts.get("name") or None,
            project=texts.get("project") or UNSET,
            group=texts.get("group") or UNSET,
            notes=texts.get("notes") or UNSET,
            add_tags=changes.add_tags or (),
            remove_tags=changes.remove_tags or (),
            config=changes.config or None,
            summary=changes.summary or None,
            unasked=[key for key in changes.config if key not in self._explicit_keys] or (),
        )
        if update.as_dict():
            if self.probe.log.rank is None and (group_rank() or launcher_rank()):
                self.probe.take_rank()
            self.probe.emit(update)

    def _drop_claimed(self, changes: _Changes) -> None:
        claims = self._read_claims()

        def is_free(field: str, key: str = "") -> bool:
            return _claim_line(field, key) not in claims

        changes.texts = {field: text for field, text in changes.texts.items() if is_free(field)}
        if not is_free(_TAGS):
            changes.add_tags, changes.remove_tags = [], []
        changes.summary = {k: v for k, v in changes.summary.items() if is_free(SUMMARY, k)}
        changes.config = {
            key: value
            for key, value in changes.config.items()
            if is_free(_EXPLICIT if key in self._explicit_keys else _CONFIG, key)
        }

    def _read_claims(self) -> set[str]:
        try:
            with open(self._claims_path(), errors="replace") as file:
                return set(file.read().split())
        except OSError:
            return set()

    def _claims_path(self) -> str:
        return os.path.join(str(self.probe.log.folder), variables.SPOKEN_FOR)


def _claim_line(field: str, key: str = "") -> str:
    return f"{field}:{zlib.crc32(key.encode(errors='replace')):08x}"


class PeftConfig(Instrument):
    """Adds the settings of PEFT's adapters, such as LoRA's rank, to the config."""

    name = "peft"

    def on_modules(self, modules: list[Any], placements: Any) -> None:
        if "peft" not in sys.modules:
            return
        found: dict[str, Any] = {}
        for module in modules:
            # The first is that of LoRA and its like, the second that of prompt tuning.
            for attribute in ("peft_config", "_peft_config"):
                if isinstance(adapters := vars(module).get(attribute), dict):
                    found.update(adapters)
        if found:
            # Under the name and in the shape that the Trainer gives to W&B.
            self.probe.instrument(DescriptionWriter).suggest({"peft_config": plain(found)})
