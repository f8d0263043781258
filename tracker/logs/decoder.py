"""Turns a line of a log into its typed event. Nothing else reads an event's JSON."""

import dataclasses
import json
import re
import zlib
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import chain, pairwise
from typing import Any, NotRequired, Required, TypedDict, get_type_hints

import msgspec

from tracker.logs.parameter_rows import ParameterRows
from tracker.runners.probe import events
from tracker.runners.probe.events import Event
from tracker.runners.probe.log import encode

START = b'{"crc":"'
TYPES: dict[str, type[Event]] = {
    declared.TYPE: declared for declared in vars(events).values() if hasattr(declared, "TYPE")
}

_BY_NAME = {name.encode(): declared for name, declared in TYPES.items()}
_BODY = len(b'{"crc":"00000000",')
_PREFIX = re.compile(rb'\{"crc":"[0-9a-f]{8}",')
_TYPE = re.compile(rb'"type":"(\w+)","time":')
_LINE = vars(Event)["_line"]
# Held in numbers, so their lines are let go.
_LARGE = (events.StepEvent, events.ParametersEvent, events.PackedMetricsEvent)
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_texts = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_ranks = lru_cache(maxsize=4096)(msgspec.json.Decoder(list[int], strict=False).decode)
_decode_calls = lru_cache(maxsize=16)(
    msgspec.json.Decoder(list[events.Collective], strict=False).decode
)
# Long values that many ranks repeat. They are decoded once, so readers must not change them.
_SHARED_FIELDS: dict[type[Event], dict[str, Callable[[bytes], Any]]] = {
    events.CollectivesEvent: {"entries": _decode_calls},
    events.GroupEvent: {"ranks": _decode_ranks},
    events.ParametersEvent: {
        "rows": ParameterRows.decode,
        "groups": lambda text: [_decode_ranks(bytes(one)) for one in _decode_texts(text)],
    },
}


class InvalidEvent(ValueError):
    """A line is whole, but is not what its type declares."""


class UnknownEvent(Event):
    """Of a type that a later version has added."""

    TYPE = "unknown"
    type: str


class _Envelope(msgspec.Struct):
    type: str
    time: float


class _Version(msgspec.Struct):
    format: Any = events.FORMAT


@cache
def _decoder(name: str) -> Callable[[bytes], dict[str, Any]]:
    """Gives only the fields that a line has. For a dataclass, msgspec would set all the others."""
    hints = get_type_hints(declared := TYPES[name])
    fields = {
        field.name: (Required if field.default is dataclasses.MISSING else NotRequired)[
            hints[field.name]
        ]
        for field in dataclasses.fields(declared)
    }
    # Not strict, so that the strings `NaN`, `Infinity` and `-Infinity` are read as floats.
    return msgspec.json.Decoder(TypedDict("Fields", fields), strict=False).decode  # type: ignore


def format_of(line: bytes) -> Any:
    """The format that a whole first line gives, whatever else a later format puts there."""
    try:
        return msgspec.json.decode(line, type=_Version).format
    except (ValueError, RecursionError):
        return events.FORMAT


def is_whole(line: bytes) -> bool:
    return line[:_BODY] == b'%b%08x",' % (START, zlib.crc32(memoryview(line)[_BODY:]))


def decode(line: bytes) -> Event:
    """The event in a whole line. Raises `InvalidEvent`, which names the field that is wrong."""
    event = _decode(line)
    if not isinstance(event, _LARGE):
        _LINE.__set__(event, line)
    elif type(event) is events.PackedMetricsEvent:
        _check_arrays(event)
    return event


def _check_arrays(event: events.PackedMetricsEvent) -> None:
    from tracker.logs.metric_values import MetricValues  # not every reader has loaded numpy

    try:
        MetricValues.unpack(event)
    except (ValueError, OverflowError) as error:
        raise InvalidEvent(f"`{event.TYPE}` is not as tracker writes it: {error}") from None


def logged_fields(event: Event) -> dict[str, Any]:
    """Its line's JSON, with the fields that this version does not know. For showing it whole."""
    line = getattr(event, "_line", None) or encode(event)
    text = b"{" + line[_BODY:]
    try:
        return dict(msgspec.json.decode(text))
    except ValueError:  # as in `_decode_unusual`
        return dict(json.loads(text))


def _decode(line: bytes) -> Event:
    try:
        if (start := _TYPE.match(line, _BODY)) and (declared := _BY_NAME.get(start[1])):
            event, shared = object.__new__(declared), _SHARED_FIELDS.get(declared)
            event.__dict__ = (
                _with_shared(line, declared) if shared else _decoder(declared.TYPE)(line)
            )
            return event
    except (ValueError, RecursionError):
        pass
    return _decode_unusual(line)


def _with_shared(line: bytes, declared: type[Event]) -> dict[str, Any]:
    fields, shared = _decode_fields(line), _SHARED_FIELDS[declared]
    texts = {name: bytes(fields[name]) for name in shared if name in fields}
    rest = _decoder(declared.TYPE)(msgspec.json.encode(fields | {name: [] for name in texts}))
    return rest | {name: shared[name](text) for name, text in texts.items()}


def _decode_unusual(line: bytes) -> Event:
    """For what format 1 allows and msgspec's parser refuses. msgspec still checks the types.

    That is a lone surrogate, as Python spells a file name that is not UTF-8, and null for a field
    that has no value.
    """
    kind = "an event"
    try:
        fields = json.loads(line)
        name = msgspec.convert(fields, _Envelope).type
        kind, declared = f"`{name}`", TYPES.get(name, UnknownEvent)
        if not issubclass(declared, events.UpdateEvent):  # in which null removes a text
            fields = _without_nulls(fields)
        return msgspec.convert(fields, declared, strict=False, str_keys=True)
    except (ValueError, RecursionError) as error:
        raise InvalidEvent(f"{kind} is not as tracker writes it: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Of an event, and of the records in its lists."""
    if not isinstance(value, dict):
        return value
    return {
        name: list(map(_without_nulls, field)) if isinstance(field, list) else field
        for name, field in value.items()
        if field is not None
    }


def intact(line: bytes) -> Event | None:
    """None for a line that fails its checksum or its declaration."""
    try:
        return decode(line) if is_whole(line) else None
    except InvalidEvent:
        return None


def salvaged(line: bytes) -> Iterator[Event]:
    """Damage to a newline joins two lines, of which either may be whole."""
    starts = chain((found.start() for found in _PREFIX.finditer(line)), [len(line)])
    for start, end in pairwise(starts):
        zero = line.find(b"\0", start, end)
        part = line[start : end if zero < 0 else zero]
        if event := intact(part) or intact(part[: part.rfind(b"}", 0, -1) + 1]):
            yield event
