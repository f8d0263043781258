"""One value for each logged key: the last, unless the script asks for another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

STATISTICS = ("last", "first", "min", "max", "mean")


def statistics_in(summary: object, goal: object = None) -> list[str] | None:
    """What `define_metric(summary=...)` asks for. None if it names an unknown statistic."""
    meaning = {"best": "max" if goal == "maximize" else "min", "copy": "last"}
    words = [meaning.get(word, word) for word in str(summary).replace(",", " ").split()]
    return [w for w in words if w != "none"] if set(words) <= {*STATISTICS, "none"} else None


class _Statistics:
    def __init__(self, first: float) -> None:
        self.first = self.last = self.min = self.max = self.mean = first
        self._count, self._total = 1, first

    def add(self, value: float) -> None:
        self.last = value
        self._count, self._total = self._count + 1, self._total + value
        self.mean = self._total / self._count
        if value < self.min or math.isnan(self.min):
            self.min = value
        if value > self.max or math.isnan(self.max):
            self.max = value


class Summary:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.statistic_of: dict[str, str] = {}  # the keys of `values` that one statistic gave
        self._changed: dict[str, Any] = {}
        self._rules: dict[str, Sequence[str]] = {}
        self._statistics: dict[str, _Statistics] = {}

    def define(self, pattern: str, statistics: Sequence[str]) -> None:
        """Summarise a key, or those that start like `val/*`. With several, as `key.min` etc."""
        self._rules[pattern] = statistics
        for key in list(self._statistics):
            if self._rule(key) is statistics:
                self.set(self._kept(key, statistics))

    def resume(self, earlier: Iterable[tuple[str, float]]) -> None:
        """Count in what earlier attempts logged, oldest first. Call it before `define`."""
        for key, value in earlier:
            self._add(key, value)

    def see(self, logged: dict[str, Any]) -> None:
        values = self._summarised(logged) if self._rules else logged
        self.values.update(values)  # as `set`, which would be one more call in every `log`
        self._changed.update(values)

    def set(self, values: dict[str, Any]) -> None:
        self.values.update(values)
        self._changed.update(values)

    def take_changes(self) -> dict[str, Any]:
        changed, self._changed = self._changed, {}
        return changed.copy()  # another thread may still hold the old one

    def _summarised(self, logged: dict[str, Any]) -> dict[str, Any]:
        found = {}
        for key, value in logged.items():
            if (wanted := self._rule(key)) is None:
                found[key] = value
            else:
                self._add(key, value)
                found.update(self._kept(key, wanted))
        return found

    def _add(self, key: str, value: float) -> None:
        if key in self._statistics:
            self._statistics[key].add(value)
        else:
            self._statistics[key] = _Statistics(value)

    def _kept(self, key: str, wanted: Sequence[str]) -> dict[str, float]:
        statistics = self._statistics[key]
        if len(wanted) != 1:
            return {f"{key}.{name}": getattr(statistics, name) for name in wanted}
        self.statistic_of[key] = wanted[0]
        return {key: getattr(statistics, wanted[0])}

    def _rule(self, key: str) -> Sequence[str] | None:
        if key in self._rules:
            return self._rules[key]
        for pattern in reversed(self._rules):
            if pattern.endswith("*") and key.startswith(pattern[:-1]):
                return self._rules[pattern]
        return None
