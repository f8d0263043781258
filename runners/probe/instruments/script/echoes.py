"""Knows a logged value again when a framework hands it on to TensorBoard, W&B or tracker."""

from __future__ import annotations

from typing import Any, NamedTuple

ON_DEVICE = object()  # a value that has yet to arrive, and may turn out to be any


class _Heard(NamedTuple):
    value: Any
    step: int
    sources: set[str]


class Echoes:
    def __init__(self) -> None:
        self._last: dict[str, _Heard] = {}

    def expect(self, key: str, value: Any, step: int, source: str) -> None:
        """Take the value as recorded already."""
        self._last[_spelling(key)] = _Heard(value, step, {source})

    def is_new(self, key: str, value: Any, step: int, source: str) -> bool:
        """A key's last value is an echo at the same step, and once from each other source."""
        last = self._last.get(_spelling(key))
        repeats = last is not None and value is not ON_DEVICE and _is_same(last.value, value)
        if last is not None and repeats and (step == last.step or source not in last.sources):
            last.sources.add(source)
            return False
        self.expect(key, value, step, source)
        return True


def _spelling(key: str) -> str:
    return key.replace("/", ".")  # TensorBoard's way with a nested dict, and tracker's


def _is_same(last: Any, value: Any) -> bool:
    return bool(last is ON_DEVICE or last == value or (last != last and value != value))
