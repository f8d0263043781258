"""Lets the readers in one process share decoded events, so that each line is decoded once."""

import os
import threading
from collections import deque
from typing import NamedTuple

from tracker.logs.folder import LogFile
from tracker.logs.reader import CHUNK, DAMAGE, LogReader
from tracker.runners.probe.events import Event

MAX_BYTES = 8 << 20  # of log text; a reader that lags further decodes the lines again


class _Chunk(NamedTuple):
    end: int
    events: list[Event]
    damaged: int
    is_torn: bool


class DecodeCache:
    """The most recently read lines of some runs' logs. Readers must not change the events.

    No reader waits while another decodes. If two ask for a new line at once, both decode it.
    """

    def __init__(self) -> None:
        self.run_ids: set[str] = set()  # the runs that have several readers
        self._chunks: dict[str, dict[int, _Chunk]] = {}  # by log, then by offset
        self._oldest_first: deque[tuple[str, int]] = deque()
        self._bytes = 0
        self._lock = threading.Lock()

    def reader(self, offset: int = 0, marks: bool = False) -> LogReader:
        return _CachedReader(self, offset, marks)

    def _chunk(self, log: LogFile, offset: int, limit: int) -> _Chunk:
        key = f"{log.path.parent.name}/{log.name}"  # the same in a spool and in its copy
        with self._lock:
            chunks = self._chunks.get(key, {})
            found = chunks.get(offset)
            later = [] if found else [start for start in chunks if start > offset]
        if found and _reaches(log, found.end):
            return found
        # Stop where the cached chunks begin, so that the next read finds one.
        reader = LogReader(offset, marks=True)
        events = reader.read(log, min([limit, *(start - offset for start in later)]))
        chunk = _Chunk(reader.offset, events, reader.damaged, reader.is_torn)
        if chunk.end > offset and not later:
            self._add(key, offset, chunk)
        return chunk

    def _add(self, key: str, offset: int, chunk: _Chunk) -> None:
        with self._lock:
            if self._chunks.setdefault(key, {}).setdefault(offset, chunk) is chunk:
                self._oldest_first.append((key, offset))
                self._bytes += chunk.end - offset
            while self._bytes > MAX_BYTES:
                key, offset = self._oldest_first.popleft()
                self._bytes -= self._chunks[key].pop(offset).end - offset
                if not self._chunks[key]:
                    del self._chunks[key]


class _CachedReader(LogReader):
    def __init__(self, cache: DecodeCache, offset: int, marks: bool) -> None:
        super().__init__(offset, marks)
        self._cache, self._keeps_marks = cache, marks

    def read(self, log: LogFile, limit: int = CHUNK) -> list[Event]:
        if self.offset >= log.size or log.path.parent.name not in self._cache.run_ids:
            return super().read(log, limit)
        chunk = self._cache._chunk(log, self.offset, limit)
        self.offset, self.is_torn = chunk.end, chunk.is_torn
        self.damaged += chunk.damaged
        return [event for event in chunk.events if self._keeps_marks or event is not DAMAGE]


def _reaches(log: LogFile, end: int) -> bool:
    """Since the chunk was read, the log may have been cut short; since it was listed, grown."""
    try:
        return end <= log.size or end <= os.path.getsize(log.location)
    except OSError:
        return False
