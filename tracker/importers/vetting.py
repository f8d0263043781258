"""Tells whether an event from someone else's log has the shape that tracker writes.

A checksum shows only that a line is whole. These fields are trusted by every command that lists or
shows runs; a detector that stumbles over any other is turned off and named in the coverage.
"""

from collections.abc import Callable
from typing import Any

from tracker.importers import limits
from tracker.importers.records import LAST_TIME
from tracker.runners.probe.events import Event

Check = Callable[[Any], bool]

_ENVELOPE = 4  # levels that an event may put around a config


def _is(*kinds: type) -> Check:
    return lambda value: type(value) in kinds


def _whole(least: int, most: int) -> Check:
    return lambda value: type(value) is int and least <= value <= most


def _time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= LAST_TIME


def _texts(value: Any) -> bool:
    return type(value) is list and all(type(item) is str for item in value)


_CODE, _STEP = _whole(-(2**63), 2**63), _whole(0, 2**63 - 1)
_DESCRIPTION: dict[str, Check] = {
    "name": _is(str),
    **dict.fromkeys(("project", "group", "notes"), _is(str, type(None))),
    **dict.fromkeys(("tags", "add_tags", "remove_tags", "command"), _texts),
    **dict.fromkeys(("config", "summary", "provenance", "settings"), _is(dict)),
    "archived": _is(bool),
    "started_at": _time,
}
_FIELDS: dict[str, dict[str, Check]] = {
    "process": {
        **dict.fromkeys(("role", "host", "node"), _is(str)),
        **dict.fromkeys(("attempt", "rank", "nodes"), _whole(0, limits.RANKS)),
        "world_size": _whole(1, limits.RANKS),
        "pid": _whole(1, 2**31 - 1),
    },
    "run": _DESCRIPTION,
    "update": _DESCRIPTION,
    "baseline": {"step": _STEP},
    "step": {"step": _STEP},
    "warning": {"message": _is(str)},
    "unseen": {"what": _is(str)},
    "parameters": {"device": _is(str, type(None))},
    "ended": {"code": _CODE},
    **{kind: {"code": lambda code: code is None or _CODE(code)} for kind in ("exit", "reaped")},
}


def fault(event: Event) -> str | None:
    """The field that is wrong, if any."""
    kind = event["type"]
    if type(kind) is not str or not _time(event["time"]):
        return "an event's type or time"
    for name, is_right in _FIELDS.get(kind, {}).items():
        if name in event and not is_right(event[name]):
            return f"`{name}` of `{kind}`"
    return None


def is_too_deep(value: dict[str, Any] | list[Any], room: int = limits.NESTING + _ENVELOPE) -> bool:
    value = getattr(value, "raw", value)  # TRANSITION
    items = value.values() if isinstance(value, dict) else value
    return not room or any(
        is_too_deep(item, room - 1) for item in items if type(item) in (dict, list)
    )
