"""`alert`, as a script calls it."""

from __future__ import annotations

import math
import time
from datetime import timedelta
from enum import Enum
from typing import Any

from ...events import AlertEvent
from ...masking import mask_printed

_SEVERITIES = {"INFO": "info", "WARN": "warning", "WARNING": "warning", "ERROR": "error"}
_WAIT_S = 60.0
_MAX_TITLE, _MAX_TEXT = 200, 4096  # characters
_MAX_TITLES = 1000


class AlertLevel(Enum):
    INFO = "INFO"
    WARN = "WARN"
    ERROR = "ERROR"


class AlertLimiter:
    """Keeps an alert that is raised at every step from filling the log."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def event(self, title: Any, text: Any, level: Any, wait: Any) -> AlertEvent | None:
        """None while its title has to wait."""
        name = str(getattr(level, "value", level) or "INFO").upper()
        if name not in _SEVERITIES:
            raise ValueError(f"its level must be INFO, WARN or ERROR, not {level!r}")
        seconds = wait.total_seconds() if isinstance(wait, timedelta) else wait
        seconds = _WAIT_S if seconds is None else float(seconds)
        if not 0 <= seconds < math.inf:
            raise ValueError(f"its wait_duration cannot be {wait!r}")
        title, now = _cut(title, _MAX_TITLE), time.monotonic()
        if now < self._quiet_until.get(title, now):
            return None
        if len(self._quiet_until) >= _MAX_TITLES:
            self._quiet_until.clear()  # whoever reads the log applies the wait too
        self._quiet_until[title] = now + seconds
        text = _cut(text, _MAX_TEXT)
        return AlertEvent(title=title, text=text, severity=_SEVERITIES[name], wait=seconds)


def _cut(value: Any, length: int) -> str:
    text = mask_printed(str(value))  # first, since half a secret would not be recognised
    return text if len(text) <= length else text[: length - 1] + "…"
