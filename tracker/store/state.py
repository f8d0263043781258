"""The committed store: read-only connections to it, and whether it is whole."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import duckdb

from tracker.errors import TrackerError
from tracker.store import schema, views
from tracker.store.connection import Connection, attach, connect, cursor_of, fetch_rows
from tracker.store.files import FileVersion, StoreFiles
from tracker.store.imports import Imports
from tracker.store.segments import Segments

_NEWER_STORE = (
    "the store in this data folder was written by a newer tracker and is left as it is. "
    "Upgrade tracker, or delete the folder `store` there to derive it again from the logs."
)


@dataclass(frozen=True)
class StoreState:
    """The defaults describe a store that has yet to be made."""

    revision: str | None = None
    generation: str = ""
    home: str = ""  # the views name Parquet files by absolute path
    views: str = ""  # a hash of their definitions
    imports: Imports = field(default_factory=Imports)

    @classmethod
    def read(cls, connection: Connection) -> Self:
        [(revision,)] = connection.execute("FROM internal.alembic_version").fetchall()
        if revision not in schema.REVISIONS:
            raise TrackerError(_NEWER_STORE)
        if not cls(revision).is_migrated:  # its other tables may have other columns
            return cls(revision)
        [about] = fetch_rows(connection, "FROM internal.store")
        return cls(revision, **about, imports=Imports(connection))

    @property
    def is_migrated(self) -> bool:
        return self.revision == schema.REVISIONS[-1]

    def has_current_views(self, files: StoreFiles) -> bool:
        return (self.home, self.views) == (str(files.home), views.DIGEST)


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
            cursor = cursor_of(connection)
        with cursor:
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
