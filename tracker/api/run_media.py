"""Writes the values of one `log` call that are no numbers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from tracker.api.logged_values import as_media
from tracker.api.media import Media, Text
from tracker.api.recording import Recording
from tracker.api.unsupported import Unsupported, warn_unsupported
from tracker.api.warning import warn_once
from tracker.runners.probe import limits

_MAX_SUMMARY_TEXT = 200  # characters of logged text


def log_media(recording: Recording, items: Iterable[tuple[str, Any]], step: int) -> None:
    for key, value in itertools.islice(_expand_lists(items), limits.KEYS + 1):
        if not isinstance(value, Unsupported):  # it has said so itself
            _log_one(recording, key, value, step)


def holds_media(value: Any) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return any(isinstance(item, Media) for item in items)


def _log_one(recording: Recording, key: str, value: Any, step: int) -> None:
    try:
        media = as_media(value)
        if media is None or media.problem is not None:
            raise ValueError(media.problem if media else f"its type is {type(value).__name__}")
        if not recording.metrics.keys.admits(key):
            return
        for event in media.events(key, step, recording.folder):
            recording.metrics.record_media(event)
    except (OSError, TypeError, ValueError) as error:
        warn_once(f"key {key}", f"{key!r} cannot be logged: {error}. The job goes on.")
        return
    if type(media) is Text and len(media.text) <= _MAX_SUMMARY_TEXT:
        recording.metrics.summary.set({key: media.text})
    for name in media.ignored:
        warn_unsupported(f"{type(media).__name__}({name}=...)")


def _expand_lists(
    items: Iterable[tuple[str, Any]], within: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """A list of images or strings stands for each of them."""
    for key, value in items:
        if not (
            isinstance(value, (list, tuple)) and any(isinstance(v, (Media, str)) for v in value)
        ):
            yield key, value
        elif len(within) < limits.NESTING and id(value) not in within:
            numbered = ((f"{key}.{index}", item) for index, item in enumerate(value))
            yield from _expand_lists(numbered, (*within, id(value)))
        else:
            warn_once("nesting", f"lists nested over {limits.NESTING} levels are not logged.")
