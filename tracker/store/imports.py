"""What the store holds of each run: the table `internal.imports`."""

import threading
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from tracker.store.connection import Connection, among, cursor_of


class ImportRecord(NamedTuple):
    run_id: str
    signature: str = ""  # of the logs' names and sizes
    settled: int | None = None  # the folder's mtime, once that alone tells of a change
    status: str | None = None
    live: bool = True
    assessment: str = ""  # this and the next are hashes of what is stored
    layout: str = ""
    problem: str | None = None  # why the run could not be read


class Imports:
    """Nearly all runs have settled, so their records are read only when asked for."""

    def __init__(self, connection: Connection | None = None) -> None:
        """Without a connection, those of a store that has yet to be made."""
        self._cursor = connection and cursor_of(connection)
        self._lock = threading.Lock()
        self.unsettled = self._records("settled IS NULL")
        self._known: dict[str, ImportRecord | None] = {**self.unsettled}

    def get(self, run_id: str) -> ImportRecord | None:
        if run_id not in self._known:
            self.load([run_id])
        return self._known[run_id]

    def load(self, run_ids: Iterable[str]) -> None:
        """So that `get` makes no query for each of them."""
        if missing := [run_id for run_id in run_ids if run_id not in self._known]:
            self._known |= dict.fromkeys(missing) | self._records(among("run_id", missing))

    @cached_property
    def ids(self) -> set[str]:
        """As one text, which comes several times as fast as rows. No folder's name has a slash."""
        joined = self._select("string_agg(run_id, '/')")
        return {run_id for (text,) in joined if text for run_id in text.split("/")}

    @cached_property
    def settled(self) -> set[tuple[str, int | None]]:
        """Each run, with `ImportRecord.settled`."""
        return set(self._select("run_id, settled"))

    def _records(self, where: str) -> dict[str, ImportRecord]:
        rows = self._select(", ".join(ImportRecord._fields), where)
        return {row[0]: ImportRecord._make(row) for row in rows}

    def _select(self, columns: str, where: str = "true") -> list[Any]:
        if self._cursor is None:
            return []
        with self._lock:
            query = f"SELECT {columns} FROM internal.imports WHERE {where}"
            return self._cursor.execute(query).fetchall()
