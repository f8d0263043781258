"""A stored run's summary, and the lookup of dotted keys that filters share with it."""

from collections.abc import Callable, Mapping
from typing import Any

MISSING: Any = object()


def lookup(values: dict[str, Any], path: str) -> Any:
    """`a.b` is a key of its own, or `b` within `a`. `a` is also all that is under `a.`."""
    if path in values.keys():  # noqa: SIM118 (a Summary's `in` comes here)
        return values[path]
    for index, letter in enumerate(path):
        inner = dict.get(values, path[:index]) if letter == "." else None
        if isinstance(inner, dict) and (found := lookup(inner, path[index + 1 :])) is not MISSING:
            return found
    prefix = f"{path}."
    below = {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
    return _Section(below, values, prefix) if below else MISSING


class Summary(dict[str, Any]):
    """Keys are flat, as `eval.accuracy`, and can be read as they were logged: `["eval"]`."""

    def __init__(self, values: Mapping[str, Any], save: Callable[[], None] | None = None) -> None:
        super().__init__(values)
        self._save = save

    @property
    def _json_dict(self) -> dict[str, Any]:
        return dict(self)

    def __missing__(self, key: str) -> Any:
        if not isinstance(key, str) or (found := lookup(self, key)) is MISSING:
            raise KeyError(key)
        return found

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and lookup(self, key) is not MISSING

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        below = [name for name in self if name.startswith(f"{key}.")]
        for name in below if below and key not in self.keys() else [key]:
            self._remove(name)

    def _remove(self, key: str) -> None:
        super().__delitem__(key)

    def pop(self, key: str, *default: Any) -> Any:
        if key not in self:
            return super().pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self:
            raise AttributeError(f"the summary has no {name!r}")
        return self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Summary, (dict(self),)  # a copy has no tie to the store

    def update(self, *given: Any, overwrite: bool = True, **named: Any) -> None:
        """As a dict's, and then stores every change, as W&B's does."""
        for key, value in dict(*given, **named).items():
            if overwrite or key not in self:
                self[key] = value
        if self._save is not None:
            self._save()


class _Section(Summary):
    """The keys under one prefix. What changes here changes in the whole."""

    def __init__(self, values: Mapping[str, Any], whole: dict[str, Any], prefix: str) -> None:
        super().__init__(values, whole.update)
        self._whole, self._prefix = whole, prefix

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._whole[self._prefix + key] = value

    def _remove(self, key: str) -> None:
        super()._remove(key)
        del self._whole[self._prefix + key]
