"""The committed store: read-only connections to it, and which runs it is behind on."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import duckdb

from tracker.errors import TrackerError
from tracker.logs.folder import DataFolder, LogFile, RunFolder
from tracker.store import schema, views
from tracker.store.connection import Connection, attach, connect, fetch_rows
from tracker.store.files import FileVersion, StoreFiles, short_hash
from tracker.store.segments import Segments

# An ended run whose files have not changed for this long changes only by getting a new log.
_SETTLES_AFTER_S = 60.0
# Recording that this many runs have settled is worth a commit of its own.
_MANY_SETTLED = 100
_NEWER_STORE = (
    "the store in this data folder was written by a newer tracker and is left as it is. "
    "Upgrade tracker, or delete the folder `store` there to derive it again from the logs."
)


class ImportRecord(NamedTuple):
    """A row of `internal.imports`: what the store holds of one run. Each command reads them all."""

    run_id: str
    signature: str = ""  # of the logs' names and sizes
    settled: int | None = None  # the folder's mtime, once that alone tells of a change
    status: str | None = None
    live: bool = True
    assessment: str = ""  # this and the next are hashes of what is stored
    layout: str = ""
    problem: str | None = None  # why the run could not be read


@dataclass(frozen=True)
class StoreState:
    """The defaults describe a store that has yet to be made."""

    revision: str | None = None
    generation: str = ""
    home: str = ""  # the views name Parquet files by absolute path
    views: str = ""  # a hash of their definitions
    imports: dict[str, ImportRecord] = field(default_factory=dict)

    @classmethod
    def read(cls, connection: Connection) -> Self:
        [(revision,)] = connection.execute("FROM internal.alembic_version").fetchall()
        if revision not in schema.REVISIONS:
            raise TrackerError(_NEWER_STORE)
        if not cls(revision).is_migrated:  # its other tables may have other columns
            return cls(revision)
        [about] = fetch_rows(connection, "FROM internal.store")
        columns = ", ".join(ImportRecord._fields)
        rows = connection.execute(f"SELECT {columns} FROM internal.imports").fetchall()
        return cls(revision, **about, imports={row[0]: ImportRecord._make(row) for row in rows})

    @property
    def is_migrated(self) -> bool:
        return self.revision == schema.REVISIONS[-1]

    def has_current_views(self, files: StoreFiles) -> bool:
        return (self.home, self.views) == (str(files.home), views.DIGEST)


@dataclass(frozen=True)
class PendingChanges:
    """How the run folders differ from the store."""

    stale: list[RunFolder] = field(default_factory=list)  # new, grown, live or unreadable
    deleted: list[str] = field(default_factory=list)
    settled: dict[str, int] = field(default_factory=dict)

    @classmethod
    def scan(cls, data: DataFolder, state: StoreState) -> Self:
        """A settled run costs one `stat`."""
        times = data.change_times()
        pending = cls(deleted=list(state.imports.keys() - times.keys()))
        unsettled = [
            run_id
            for run_id, mtime in times.items()
            if not (mtime and (record := state.imports.get(run_id)) and record.settled == mtime)
        ]
        for folder in map(data.run, sorted(unsettled)):
            try:
                pending._check(folder, state.imports.get(folder.id))
            except (FileNotFoundError, NotADirectoryError):
                if folder.id in state.imports:
                    pending.deleted.append(folder.id)
            except OSError:
                pending.stale.append(folder)  # the sync reports it
        return pending

    def _check(self, folder: RunFolder, record: ImportRecord | None) -> None:
        stat = os.stat(folder.path)
        logs = folder.logs()
        # A log stays empty if its writer is killed at once, and then nothing could end the run.
        if not any(log.size for log in logs):
            if record:
                self.deleted.append(folder.id)
        elif not record or record.live or record.signature != signature(logs):
            self.stale.append(folder)
        elif record.status != "lost":  # a lost run's processes may yet be heard from
            last_change = max(stat.st_mtime, *(log.modified for log in logs))
            if time.time() - last_change > _SETTLES_AFTER_S:
                self.settled[folder.id] = stat.st_mtime_ns

    def need_commit(self, state: StoreState, files: StoreFiles) -> bool:
        """Whether one is due even if no stale run turns out to have changed."""
        return (
            not state.has_current_views(files)
            or not files.is_published(state.generation)
            or len(self.settled) >= _MANY_SETTLED
        )


def signature(logs: list[LogFile]) -> str:
    return short_hash(ascii([(log.name, log.size) for log in logs]).encode())


class StateReader:
    """Keeps one database open until another is committed. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened: dict[tuple[Path, FileVersion | None], tuple[Connection, StoreState]] = {}

    def _open(self, files: StoreFiles) -> tuple[Connection, StoreState]:
        with self._lock:
            if (key := (files.home, files.version())) not in self._opened:
                connection = connect()
                attach(connection, files.state)
                self._opened = {key: (connection, StoreState.read(connection))}
            return self._opened[key]

    def state(self, files: StoreFiles) -> StoreState:
        """An empty one if the store is missing or cannot be read, so that it is made again."""
        try:
            return self._open(files)[1] if files.version() else StoreState()
        except (duckdb.Error, ValueError) as error:
            if "newer version" in str(error):
                raise TrackerError(_NEWER_STORE) from error
            return StoreState()

    @contextlib.contextmanager
    def cursor(self, files: StoreFiles) -> Iterator[Connection]:
        connection, _ = self._open(files)
        with self._lock:
            cursor = connection.cursor()
        with cursor:
            cursor.execute("USE tracker; SET enable_progress_bar = false")
            yield cursor


def is_intact(files: StoreFiles) -> bool:
    """Read every byte. DuckDB checks its own blocks; Parquet files are checked by their CRC."""
    try:
        with connect() as connection:
            attach(connection, files.state)
            for (table,) in connection.execute("SELECT table_name FROM duckdb_tables").fetchall():
                connection.execute(f"SELECT max(hash(COLUMNS(*))) FROM internal.{table}").fetchall()
            Segments(connection, files.segments).check()
            return True
    except duckdb.Error:
        return False
