"""Read-only connections to the committed state."""

import contextlib
import secrets
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import duckdb

from tracker.store.connection import Connection, attach, connect
from tracker.store.files import StoreFiles, Version
from tracker.store.ledger import Ledger, NewerStore
from tracker.store.segments import Segments


@dataclass(frozen=True)
class _Opened:
    files: StoreFiles
    version: Version | None
    connection: Connection
    ledger: Ledger


class State:
    """Keeps one database open until another is committed. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened: _Opened | None = None

    def _open(self, files: StoreFiles) -> _Opened:
        with self._lock:
            opened, version = self._opened, files.version()
            if not opened or (opened.files, opened.version) != (files, version):
                connection = connect(temp_directory=spill_folder())
                attach(connection, files.state)
                opened = self._opened = _Opened(files, version, connection, Ledger.read(connection))
            return opened

    def ledger(self, files: StoreFiles) -> Ledger:
        """An empty one where the store is missing or cannot be read: it is then made anew."""
        if files.version() is None:
            return Ledger()
        try:
            return self._open(files).ledger
        except (duckdb.Error, ValueError) as error:
            if "newer version" in str(error):
                raise NewerStore from error
            return Ledger()

    @contextlib.contextmanager
    def cursor(self, files: StoreFiles) -> Iterator[Connection]:
        opened = self._open(files)
        with self._lock:
            cursor = opened.connection.cursor()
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
            return Segments(connection, files.segments).are_intact()
    except duckdb.Error:
        return False


def spill_folder() -> str:
    """DuckDB makes it only if a query outgrows memory; its default is in the user's own folder."""
    return f"{tempfile.gettempdir()}/tracker-{secrets.token_hex(8)}"
