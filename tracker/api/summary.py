"""A run's summary as a script reads it."""

from typing import Any

from tracker.api.config import Config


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


_NAMED: dict[type, type] = {float: _Float, int: _Int}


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
        if key not in self._statistics or type(value) not in _NAMED:
            return value
        named = _NAMED[type(value)](value)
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
