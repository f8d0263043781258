"""Reads whole, intact events from a log that may be growing, torn or damaged."""

import contextlib
from collections.abc import Iterator

from tracker.errors import TrackerError
from tracker.logs.decoder import START, format_of, intact, is_whole, salvaged
from tracker.logs.folder import LogFile, RunFolder
from tracker.logs.identity import inferred_header
from tracker.runners.probe import limits
from tracker.runners.probe.events import FORMAT, Event, ProcessEvent

CHUNK = 1 << 20


class Damage(Event):
    """Stands where events may be missing. No log holds it."""

    TYPE = "damage"


DAMAGE = Damage()


class NewerFormat(TrackerError):
    """A later version of tracker wrote this log."""


class LogReader:
    """A position in one log. A last line without its newline is left for the next read."""

    def __init__(self, offset: int = 0, marks: bool = False) -> None:
        """With `marks`, `DAMAGE` stands among the events wherever some may be missing."""
        self.offset = offset
        self._mark = [DAMAGE] if marks else []
        self.damaged = 0  # lines that failed their checksum or their declaration
        self.is_torn = False  # it ends inside a line, which is damage once its writer has gone

    def read(self, log: LogFile, limit: int = CHUNK) -> list[Event]:
        """The next events, about `limit` bytes of them. At the end, `offset` stays as it is."""
        if self.offset >= log.size:
            return []
        try:
            with log.open() as file:
                file.seek(self.offset)
                data = file.read(min(limit, log.size - self.offset))
                if not data.endswith(b"\n"):
                    data += file.readline(limits.RECORD_BYTES)
        except FileNotFoundError:
            return []
        whole = data.rfind(b"\n") + 1
        self.is_torn = whole < len(data)
        if len(data) - whole > limits.RECORD_BYTES:
            # No record is that long. One may have begun near the end, so that part is kept.
            last = data.rfind(START, whole + 1)
            whole = last if last > 0 else len(data) - len(START)
        lines, events = _lines(data, whole), []
        for line in lines:
            if (event := intact(line)) is not None:
                events.append(event)
            else:
                self.damaged += 1
                events += (*self._mark, *salvaged(line))
        if lines and not self.offset:
            self._check_start(log, lines[0], events)
        self.offset += whole
        return events

    def _check_start(self, log: LogFile, line: bytes, events: list[Event]) -> None:
        first = next((event for event in events if event is not DAMAGE), None)
        is_named = isinstance(first, ProcessEvent)
        format = format_of(line) if is_whole(line) else getattr(first, "format", FORMAT)
        if not isinstance(format, int) or format > FORMAT:
            raise NewerFormat(
                f"{log.path} has log format {format}, and this tracker reads up to {FORMAT}. "
                "Upgrade tracker."
            )
        if self.damaged and not is_named and (found := inferred_header(log)):
            events.insert(0, found)


def _lines(data: bytes, end: int) -> list[bytes]:
    """`split` looks at one byte after another, which takes as long as decoding a long line."""
    lines, start = [], 0
    while start < end:
        if (stop := data.find(b"\n", start, end)) < 0:
            stop = end
        if stop > start:
            lines.append(data[start:stop])
        start = stop + 1
    return lines


def writer_of(log: LogFile) -> ProcessEvent | None:
    """Who writes the log. None until its first line is there."""
    first = next(iter(LogReader().read(log, limit=1)), None)
    return first if isinstance(first, ProcessEvent) else None


def refuse_newer(run: RunFolder) -> None:
    """Before adding to a run. Its latest log speaks for the rest, which may be thousands."""
    with contextlib.suppress(OSError):
        if logs := run.logs():
            writer_of(max(logs, key=lambda log: log.modified))


def all_events(log: LogFile, reader: LogReader | None = None) -> Iterator[Event]:
    reader = reader or LogReader()
    while True:
        before = reader.offset
        yield from reader.read(log)
        if reader.offset == before:
            return
