"""Lets the readers in one process share decoded events, so that each line is decoded once."""

import contextlib
import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from tracker.logs.folder import LogFile
from tracker.logs.reader import CHUNK, DAMAGE, LogReader
from tracker.runners.probe.events import Event, StepEvent

# Of text without sketches, for so many logs. A reader that lags further decodes the lines again.
MAX_BYTES, _LOGS = 8 << 20, 128
_SKETCHES = [name for name in StepEvent.__dataclass_fields__ if name.endswith("_sketches")]


class _Chunk(NamedTuple):
    end: int
    events: list[Event]
    damaged: int
    is_torn: bool
    size: int


class DecodeCache:
    """The most recently read lines of some runs' logs. Readers must not change the events.

    Steps come without their sketches, which are most of their size. Only comparisons read those.

    No lock is held while a file is read, so detection never waits for the store. Two readers that
    come to new lines at the same moment both decode them.
    """

    def __init__(self) -> None:
        self.run_ids: set[str] = set()  # the runs that have several readers
        self._chunks: dict[str, dict[int, _Chunk]] = defaultdict(dict)  # by log and offset
        self._ends: dict[str, int] = {}  # by log: how far any reader has got
        self._oldest_first: deque[tuple[str, int]] = deque()
        self._bytes = 0
        self._lock = threading.Lock()

    def reader(self, offset: int = 0, marks: bool = False) -> LogReader:
        return _CachedReader(self, offset, marks)

    @contextlib.contextmanager
    def last_reading(self) -> Iterator[None]:
        """Afterwards, the lines that it held before are let go."""
        with self._lock:
            held = set(self._oldest_first)
        yield
        with self._lock:
            while self._oldest_first and self._oldest_first[0] in held:
                self._drop_oldest()

    def _chunk(self, log: LogFile, offset: int, limit: int) -> _Chunk:
        key = f"{_run_of(log)}/{log.name}"  # the same in a spool and in its copy
        with self._lock:
            cached = self._chunks[key].get(offset)
            if cached is None and offset < self._ends.get(key, 0):
                # Stop where the cached chunks begin, so that the next read finds one.
                limit = min([limit, *(at - offset for at in self._chunks[key] if at > offset)])
        if cached and _reaches(log, cached.end):
            return cached
        chunk = _decode(log, offset, limit)
        with self._lock:
            if self._ends.get(key, 0) <= offset < chunk.end:
                self._add(key, offset, chunk)
        return chunk

    def _add(self, key: str, offset: int, chunk: _Chunk) -> None:
        self._chunks[key][offset], self._ends[key] = chunk, chunk.end
        self._oldest_first.append((key, offset))
        self._bytes += chunk.size
        while self._bytes > MAX_BYTES * max(1, len(self._ends) / _LOGS):
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        key, offset = self._oldest_first.popleft()
        self._bytes -= self._chunks[key].pop(offset).size


class _CachedReader(LogReader):
    def __init__(self, cache: DecodeCache, offset: int, marks: bool) -> None:
        super().__init__(offset, marks)
        self._cache, self._keeps_marks = cache, marks

    def read(self, log: LogFile, limit: int = CHUNK) -> list[Event]:
        if self.offset >= log.size or _run_of(log) not in self._cache.run_ids:
            _drop_sketches(events := super().read(log, limit))
            return events
        chunk = self._cache._chunk(log, self.offset, limit)
        self.offset, self.is_torn = chunk.end, chunk.is_torn
        self.damaged += chunk.damaged
        return [event for event in chunk.events if self._keeps_marks or event is not DAMAGE]


def _decode(log: LogFile, offset: int, limit: int) -> _Chunk:
    reader = LogReader(offset, marks=True)
    events = reader.read(log, limit)
    size = reader.offset - offset - _drop_sketches(events)
    return _Chunk(reader.offset, events, reader.damaged, reader.is_torn, size)


def _drop_sketches(events: list[Event]) -> int:
    """Returns their bytes."""
    dropped = 0
    for event in events:
        if isinstance(event, StepEvent) and (event.weight_sketches or event.gradient_sketches):
            for sketches in filter(None, (vars(event).pop(name, None) for name in _SKETCHES)):
                is_text = isinstance(sketches, str)
                dropped += len(sketches) if is_text else sum(map(len, sketches.values()))
    return dropped


def _run_of(log: LogFile) -> str:
    return log.location.rsplit(os.sep, 2)[-2]


def _reaches(log: LogFile, end: int) -> bool:
    """Since the chunk was read, the log may have been cut short; since it was listed, grown."""
    try:
        return end <= log.size or end <= os.path.getsize(log.location)
    except OSError:
        return False
