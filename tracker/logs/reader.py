"""Reads whole, intact events from a log that may be growing, torn or damaged."""

import json
import zlib
from collections.abc import Iterator
from typing import Any

from tracker.errors import TrackerError
from tracker.logs.folder import LogFile
from tracker.runners.probe.log import FORMAT

Event = dict[str, Any]

CHUNK = 1 << 20
_START = b'{"crc":"'
_BODY = len(b'{"crc":"00000000",')
_decode = json.JSONDecoder().raw_decode


class NewerFormat(TrackerError):
    """A later version of tracker wrote this log."""


class LogReader:
    """A position in one log. A last line without its newline is left for the next read."""

    def __init__(self, offset: int = 0) -> None:
        self.offset = offset
        self.damaged = 0  # lines that failed their checksum

    def read(self, log: LogFile, limit: int = CHUNK) -> list[Event]:
        """The next events, about `limit` bytes of them. At the end, `offset` stays as it is."""
        if self.offset >= log.size:
            return []
        try:
            with log.open() as file:
                file.seek(self.offset)
                data = file.read(min(limit, log.size - self.offset))
                if not data.endswith(b"\n"):
                    data += file.readline()
        except FileNotFoundError:
            return []
        whole = data.rfind(b"\n") + 1
        events = [
            event for line in data[:whole].split(b"\n") if line for event in self._parse(line)
        ]
        if not self.offset and events and events[0].get("format", FORMAT) > FORMAT:
            raise NewerFormat(
                f"{log.path} has log format {events[0]['format']}, and this tracker reads up to "
                f"{FORMAT}. Upgrade tracker."
            )
        self.offset += whole
        return events

    def _parse(self, line: bytes) -> list[Event]:
        if (event := _intact(line)) is not None:
            return [event]
        self.damaged += 1
        # Damage to a newline joins two lines, of which either may be whole.
        parts = (_START + part for part in line.split(_START)[1:])
        found = (_intact(part) or _intact(part[: part.rfind(b"}", 0, -1) + 1]) for part in parts)
        return [event for event in found if event is not None]


def _intact(line: bytes) -> Event | None:
    if line[:_BODY] != b'%b%08x",' % (_START, zlib.crc32(line[_BODY:])):
        return None
    try:
        event: Event = _decode("{" + line[_BODY:].decode())[0]
    except (ValueError, RecursionError):
        return None
    return event if "type" in event and "time" in event else None


def header(log: LogFile) -> Event:
    """The `process` event that says who writes the log. Empty until it is there."""
    return next(iter(LogReader().read(log, limit=1)), {})


def all_events(log: LogFile) -> Iterator[Event]:
    reader = LogReader()
    while True:
        before = reader.offset
        yield from reader.read(log)
        if reader.offset == before:
            return
