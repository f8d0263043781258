"""A run's config and summary: dicts that record what is put into them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tracker.api.warning import warn_once
from tracker.runners.probe.instruments.script.values import entries

OnChange = Callable[[dict[str, Any]], None]
_DEFAULTS = "config-defaults.yaml"


def settings_in(source: Any) -> dict[str, Any]:
    """The settings of a dict, namespace, dataclass or the like, or of the file at a path."""
    if source is None:
        return {}
    try:
        if isinstance(source, (str, os.PathLike)):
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
    """Those of the file that W&B reads by default."""
    return settings_in(_DEFAULTS) if os.path.isfile(_DEFAULTS) else {}


def _parse(path: Path) -> Any:
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix == ".json":
        return json.loads(text)
    if path.suffix == ".toml":
        import tomllib

        return tomllib.loads(text)
    import yaml

    settings = {**(yaml.safe_load(text) or {})}
    settings.pop("wandb_version", None)
    for key, item in settings.items():
        # W&B's own files wrap each setting as `{value: ..., desc: ...}`.
        if isinstance(item, dict) and item.keys() - {"desc", "description"} == {"value"}:
            settings[key] = item["value"]
    return settings


class Config(dict[str, Any]):
    """Settings by key or by attribute. The script reads back its own values, never masked ones."""

    __slots__ = ("_on_change",)
    _on_change: OnChange | None

    def __init__(self, values: Iterable[Any] = (), on_change: OnChange | None = None) -> None:
        super().__init__(values)
        object.__setattr__(self, "_on_change", on_change)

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
        if not given and named.keys() == {"d"} and not isinstance(named["d"], (int, float, list)):
            given, named = (named["d"],), {}
        changes = settings_in(given[0] if given else None) | named
        super().update(changes)
        if changes and self._on_change is not None:
            self._on_change(changes)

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


class _Statistic:
    """What `define_metric` kept of a key: a number, and W&B's `summary["loss"]["min"]` too."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)

    def __reduce__(self) -> tuple[Any, ...]:
        (value,) = vars(self).values()
        return type(value), (value,)


class _Float(_Statistic, float):
    pass


class _Int(_Statistic, int):
    pass


_WITH_STATISTIC: dict[type, type] = {float: _Float, int: _Int}


class Summary(Config):
    """Keys are flat, as `eval.accuracy`, and can be read as they were logged: `["eval"]`."""

    __slots__ = ("_position", "_statistics")
    _position: dict[str, float]  # W&B's `_step`, `_runtime` and `_timestamp`, which are not stored
    _statistics: dict[str, str]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        object.__setattr__(self, "_position", {})
        object.__setattr__(self, "_statistics", {})

    def refresh(
        self, values: dict[str, Any], statistics: dict[str, str], **position: float
    ) -> None:
        dict.update(self, values)
        self._statistics.update(statistics)
        self._position.update(position)

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if key not in self._statistics or type(value) not in _WITH_STATISTIC:
            return value
        named = _WITH_STATISTIC[type(value)](value)
        vars(named)[self._statistics[key]] = value
        return named

    def __missing__(self, key: str) -> Any:
        if key in self._position:
            return self._position[key]
        prefix = f"{key}."
        inner = Summary(
            [(k.removeprefix(prefix), v) for k, v in self.items() if k.startswith(prefix)],
            lambda changes: self.update({prefix + k: v for k, v in changes.items()}),
        )
        if not inner:
            raise KeyError(key)
        inner.refresh({}, {k.removeprefix(prefix): v for k, v in self._statistics.items()})
        return inner

    def __contains__(self, key: object) -> bool:
        if super().__contains__(key) or key in self._position:
            return True
        return any(name.startswith(f"{key}.") for name in self)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
