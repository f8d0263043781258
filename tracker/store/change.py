"""One change to the store, made on a copy and committed by a rename."""

import time
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from tracker.errors import TrackerError
from tracker.logs.folder import LogFile
from tracker.logs.reader import LogReader
from tracker.store import conclusions, views
from tracker.store.conclusions import Conclusions
from tracker.store.connection import attach, connect, literal
from tracker.store.event_rows import Cursor, EventRows, Known
from tracker.store.files import StoreFiles
from tracker.store.ledger import REVISIONS, Entry, Ledger
from tracker.store.loader import Loader
from tracker.store.segments import BULK, Segments, sweep

_BATCH_BYTES = 32 << 20
# Ranks are rarely further apart than this at the moment of a sync.
_RECALLED_LISTS = 4096


class Change:
    """Nothing of it shows before `commit`, so rows and read positions cannot part."""

    def __init__(self, files: StoreFiles, ledger: Ledger) -> None:
        self._files = files
        self._ledger = ledger
        self._ended: set[str] = set()
        self._erases = False
        # A scratch folder is the mark of a sync that was killed, maybe after writing Parquet.
        self._untidy = files.scratch.exists()
        files.begin(afresh=ledger.revision is None)
        if ledger.revision != REVISIONS[-1]:
            from tracker.store.migration import upgrade  # Alembic takes a second to import

            upgrade(files.work)
        self._connection = connect(threads="2", temp_directory=str(files.scratch / "spill"))
        attach(self._connection, files.work, "READ_WRITE")
        self._connection.execute("BEGIN")
        self._loader = Loader(self._connection, files.scratch)
        self._segments = Segments(self._connection, files.segments)

    def close(self) -> None:
        self._connection.close()

    def forget(self, run_id: str) -> None:
        self._clear(run_id, [*BULK, *conclusions.TABLES, "logs", "shared", "imports"])

    def erase(self, run_id: str) -> None:
        """Forget a run that was deleted, and leave none of its text in any file."""
        self.forget(run_id)
        self._erases = True

    def record(self, entry: Entry) -> None:
        self._clear(entry.run_id, ["imports"])
        self._loader.add("imports", vars(entry))

    def conclude(self, found: Conclusions, before: Entry) -> None:
        run_id = found.assessment.run_id
        if found.digest != before.assessment:
            self._clear(run_id, conclusions.TABLES)
            for table, row in found.rows():
                self._loader.add(table, row)
        if found.layout_digest != before.layout:
            self._clear(run_id, ["layout"])
            for row in found.layout_rows():
                self._loader.add("layout", row)
        if found.assessment.ended_at is not None:
            self._ended.add(run_id)

    def _clear(self, run_id: str, tables: Iterable[str]) -> None:
        if run_id not in self._ledger.entries:
            return
        for table in tables:
            self._loader.clear(table, run_id)
        if sealed := BULK.keys() & tables:
            self._segments.drop(run_id, sealed)

    def cursors(self, run_id: str) -> dict[str, Cursor]:
        if run_id not in self._ledger.entries:
            return {}
        columns = ", ".join(column.name for column in fields(Cursor))
        rows = self._connection.execute(
            f"SELECT {columns} FROM internal.logs WHERE run_id = {literal(run_id)}"
        ).fetchall()
        return {row[1]: Cursor(*row) for row in rows}

    def read(self, run_id: str, logs: list[LogFile], cursors: dict[str, Cursor]) -> None:
        """Add the rows that lie beyond the cursors. What was read before a failure is kept."""
        known = self._known(run_id) if cursors else Known()
        try:
            # In turns, so that a batch holds the same steps of every rank.
            turn = max(1 << 16, min(1 << 20, _BATCH_BYTES // max(1, len(logs))))
            for log in logs:
                cursors.setdefault(log.name, Cursor(run_id, log.name))
            readers = [(log, LogReader(cursors[log.name].position)) for log in logs]
            while readers:
                readers = [
                    (log, reader)
                    for log, reader in readers
                    if self._read_some(log, reader, turn, cursors[log.name], known)
                ]
        finally:
            self._clear(run_id, ["logs", "shared"])
            for cursor in cursors.values():
                self._loader.add("logs", vars(cursor))
            shared = {"run_id": run_id, "names": sorted(known.names), "lists": known.next_list}
            self._loader.add("shared", shared)

    def _read_some(
        self, log: LogFile, reader: LogReader, limit: int, cursor: Cursor, known: Known
    ) -> bool:
        rows = EventRows(cursor, known, self._loader)
        try:
            events = reader.read(log, limit)
        except OSError as error:  # told apart from a failure to write the store
            raise TrackerError(f"cannot read {log.path}: {error.strerror}.") from error
        for event in events:
            rows.see(event)
        moved, cursor.position = reader.offset > cursor.position, reader.offset
        if self._loader.pending_bytes > _BATCH_BYTES:
            self._flush()
        return moved and reader.offset < log.size

    def _known(self, run_id: str) -> Known:
        of_run = f"WHERE run_id = {literal(run_id)}"
        [(names, next_list)] = self._connection.execute(
            f"SELECT names, lists FROM internal.shared {of_run}"
        ).fetchall()
        recent = self._connection.execute(
            f"SELECT content, list FROM internal.checksum_lists {of_run} "
            f"AND list >= {next_list - _RECALLED_LISTS}"
        ).fetchall()
        return Known(set(names), dict(recent), next_list)

    def _flush(self) -> None:
        self._segments.seal(self._loader.flush())

    def commit(self) -> None:
        files, ledger = self._files, self._ledger
        self._flush()
        if self._ended:
            self._segments.seal(BULK, self._ended)
        redefine = ledger.views != views.DIGEST
        if redefine or ledger.home != str(files.home):
            self._segments.changed.update(BULK)
        self._segments.define_views()
        if redefine:
            self._connection.execute(views.DEFINITIONS)
        generation = f"{time.time_ns():x}"
        self._connection.execute(
            "DELETE FROM internal.store; INSERT INTO internal.store VALUES "
            f"('{generation}', {literal(files.home)}, '{views.DIGEST}')"
        )
        listed = self._segments.listed() if self._segments.changed or self._untidy else None
        self._connection.execute("COMMIT; CHECKPOINT tracker")
        work = self._compacted() if self._erases else files.work
        self.close()
        files.commit(work)
        files.publish(generation)
        if self._erases:
            files.drop_snapshots(but=generation)
        if listed is not None:
            sweep(files.segments, listed)
        files.clear_scratch()

    def _compacted(self) -> Path:
        """DuckDB only marks rows as deleted, and does not clear the blocks that it frees."""
        path = self._files.scratch / "compacted.duckdb"
        self._connection.execute(
            f"ATTACH {literal(path)} AS compacted; COPY FROM DATABASE tracker TO compacted; "
            "DETACH compacted"
        )
        return path
