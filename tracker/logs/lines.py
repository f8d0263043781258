"""Finds the intact events in a line of a log, by their checksums."""

import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

Event = dict[str, Any]

START = b'{"crc":"'
_BODY = len(b'{"crc":"00000000",')
_PREFIX = re.compile(rb'\{"crc":"[0-9a-f]{8}",')
_decode = json.JSONDecoder().raw_decode


def intact(line: bytes) -> Event | None:
    if line[:_BODY] != b'%b%08x",' % (START, zlib.crc32(line[_BODY:])):
        return None
    try:
        event: Event = _decode("{" + line[_BODY:].decode())[0]
    except (ValueError, RecursionError):
        return None
    return event if "type" in event and "time" in event else None


def salvaged(line: bytes) -> Iterator[Event]:
    """Damage to a newline joins two lines, of which either may be whole."""
    starts = chain((found.start() for found in _PREFIX.finditer(line)), [len(line)])
    for start, end in pairwise(starts):
        zero = line.find(b"\0", start, end)
        part = line[start : end if zero < 0 else zero]
        if event := intact(part) or intact(part[: part.rfind(b"}", 0, -1) + 1]):
            yield event
