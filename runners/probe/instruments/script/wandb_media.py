"""The tables, images, sound and video that the W&B client has just taken."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Callable

from ...events import MediaEvent
from . import media_files
from .metrics import Metrics
from .tables import is_dataframe, media_cell, rows_of, table_events
from .values import warn_of_limit

_KINDS = {"Table": "table", "Image": "image", "Audio": "audio", "Video": "video"}


class WandbMedia:
    """Of one of the client's runs."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        # A table, and how many rows it had. Not its id, which the next table may get.
        self._logged: dict[str, tuple[Callable[[], Any], int]] = {}

    def record(self, values: Iterable[tuple[str, Any]], step: int) -> None:
        for key, value in values:
            if isinstance(value, (list, tuple)) and value and _kind(value[0]):
                self.record(((f"{key}.{index}", one) for index, one in enumerate(value)), step)
            elif _kind(value) and self._metrics.keys.admits(key):
                try:
                    for event in self._events(key, value, step):
                        self._metrics.record_media(event)
                except (OSError, ValueError) as error:
                    warn_of_limit(f"{key!r} cannot be logged: {error}")

    def _events(self, key: str, value: Any, step: int) -> Iterator[MediaEvent]:
        if not (folder := self._metrics.probe.log.folder):
            return
        cell = functools.partial(_cell, Path(folder))
        if is_dataframe(value):
            yield from table_events(key, step, value.columns, rows_of(value), cell)
        elif _kind(value) == "table":
            adds = getattr(value, "log_mode", None) == "INCREMENTAL"
            table, rows = self._logged.get(key, (lambda: None, 0))
            first = rows if adds and table() is value and rows <= len(value.data) else 0
            self._logged[key] = weakref.ref(value), len(value.data)
            yield from table_events(key, step, value.columns, value.data[first:], cell, first, adds)
        elif found := cell(value):
            yield MediaEvent(step=step, key=key, kind=found.pop("_type"), **found)


def _kind(value: Any) -> str | None:
    own = (kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("wandb."))
    return "table" if is_dataframe(value) else next(filter(None, map(_KINDS.get, own)), None)


def _cell(run_folder: Path, value: Any) -> dict[str, Any] | None:
    kind, path = _kind(value), getattr(value, "_path", None)
    if kind is None or kind == "table" or not path:
        return None
    content, caption = media_files.read(path), getattr(value, "_caption", None)
    file = media_files.store(run_folder, content, media_files.suffix_of(content))
    return media_cell(kind, file, None if caption is None else str(caption))
