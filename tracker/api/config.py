"""A run's config and summary: dicts that record what is put into them."""

import json
import os
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tracker.api.notices import warn_once
from tracker.runners.probe.instruments.script.values import entries

Record = Callable[[dict[str, Any]], None]
_DEFAULTS = "config-defaults.yaml"


def settings_in(source: Any) -> dict[str, Any]:
    """The settings of a dict, namespace, dataclass or the like, or of the file at a path."""
    if source is None:
        return {}
    try:
        if isinstance(source, str | os.PathLike):
            source = _parse(Path(source))
        found = dict(source) if type(source) in (list, tuple) else entries(source)
        if found is None:
            raise TypeError(f"a {type(source).__name__} has no names")
    except Exception as error:  # the job's own object or file, which may raise anything
        warn_once("config", f"the config cannot be read and is left out ({error}).")
        return {}
    # docopt gives `--lr`, which W&B stores as `lr`.
    return {k.strip("-") or k if isinstance(k, str) else k: item for k, item in found.items()}


def default_settings() -> dict[str, Any]:
    """Those of the file that W&B reads unasked."""
    return settings_in(_DEFAULTS) if os.path.isfile(_DEFAULTS) else {}


def _parse(path: Path) -> Any:
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix in (".json", ".toml"):
        return json.loads(text) if path.suffix == ".json" else tomllib.loads(text)
    import yaml

    # W&B's own files wrap each setting as `{value: ..., desc: ...}`.
    return {
        key: item["value"] if _is_wrapped(item) else item
        for key, item in (yaml.safe_load(text) or {}).items()
        if key != "wandb_version"
    }


def _is_wrapped(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() - {"desc", "description"} == {"value"}


class Config(dict[str, Any]):
    """Settings by key or by attribute. The script reads back its own values, never masked ones."""

    __slots__ = ("_record",)
    _record: Record | None

    def __init__(self, values: Iterable[Any] = (), record: Record | None = None) -> None:
        super().__init__(values)
        object.__setattr__(self, "_record", record)

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"there is no {name!r} among {sorted(self)}") from None

    def __missing__(self, key: str) -> Any:
        if isinstance(key, str) and key.strip("-") in self:
            return self[key.strip("-")]
        raise KeyError(key)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy, in a checkpoint or a data worker, has the values and no tie to the run.
        return Config, (list(self.items()),)

    def update(self, /, *given: Any, allow_val_change: bool | None = None, **named: Any) -> None:
        """As a dict's, or as W&B's `update(d, allow_val_change)`. A value may always change."""
        if not given and named.keys() == {"d"} and not isinstance(named["d"], int | float | list):
            given, named = (named["d"],), {}
        changes = settings_in(given[0] if given else None) | named
        super().update(changes)
        if changes and self._record is not None:
            self._record(changes)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self.setdefaults({key: default})
        return self[key]

    def setdefaults(self, d: Any) -> None:
        self.update({key: item for key, item in settings_in(d).items() if key not in self})

    def persist(self) -> None:
        """Record the values again, after a nested one was changed in place."""
        self.update(dict(self))

    def as_dict(self) -> dict[str, Any]:
        return dict(self)

    _as_dict = as_dict
