"""Bounds the keys that a process logs: a key for every step or sample would fill its memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ... import limits
from .values import refuse

if TYPE_CHECKING:
    from ...core import Probe


class Keys:
    def __init__(self, probe: Probe) -> None:
        self.known: set[str] = set()
        self._probe = probe
        self._refused: set[str] = set()

    def admitted(self, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if self.admits(key)}

    def admits(self, key: str) -> bool:
        if key in self.known:
            return True
        if len(key) > limits.KEY_LENGTH:
            self._refuse(f"keys over the limit of {limits.KEY_LENGTH:,} characters")
        elif len(self.known) >= limits.KEYS:
            self._refuse(f"new keys past the limit of {limits.KEYS:,}")
        else:
            self.known.add(key)
        return key in self.known

    def _refuse(self, which: str) -> None:
        if which not in self._refused:
            self._refused.add(which)
            refuse(f"{which} are not logged")
            self._probe.emit("warning", message=f"values logged under {which}.")
