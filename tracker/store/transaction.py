"""One update of the store, made on a copy of the database and committed by a rename."""

import time
from collections import deque
from collections.abc import Collection, Iterable
from pathlib import Path

from tracker.errors import TrackerError
from tracker.logs.cache import DecodeCache
from tracker.logs.folder import LogFile
from tracker.store import schema, views
from tracker.store.assessment_rows import AssessmentRows
from tracker.store.connection import Row, attach, connect, fetch_rows, literal
from tracker.store.event_rows import Cursor, EventRows, SharedRows
from tracker.store.files import BLOCK_SIZE, STORAGE_VERSION, StoreFiles
from tracker.store.imports import ImportRecord
from tracker.store.loader import Loader
from tracker.store.schema import LARGE_TABLES, Table
from tracker.store.segments import Segments, delete_unlisted
from tracker.store.state import StoreState

_BATCH_BYTES = 32 << 20
# Checksum lists looked up for sharing. Ranks are rarely further apart at the moment of a sync.
_RECENT_LISTS = 4096


class Transaction:
    """Nothing shows before `commit`, so the rows always match the logs' read positions."""

    def __init__(self, files: StoreFiles, state: StoreState) -> None:
        self._files = files
        self._state = state
        self._ended: set[str] = set()
        # A scratch folder is left by a sync that was killed, maybe after writing Parquet files.
        self._may_have_orphans = files.scratch.exists()
        files.begin(afresh=state.revision is None)
        if not state.is_migrated:
            from tracker.store.migration import upgrade  # Alembic takes a second to import

            upgrade(files.work)
        self._connection = connect(threads="2", temp_directory=str(files.scratch / "spill"))
        attach(self._connection, files.work, "READ_WRITE")
        [(block_size,)] = self._connection.execute(
            "SELECT block_size FROM pragma_database_size() WHERE database_name = 'tracker'"
        ).fetchall()
        self._must_compact: bool = block_size != BLOCK_SIZE
        self._connection.execute("BEGIN")
        self._loader = Loader(self._connection, files.scratch)
        self._segments = Segments(self._connection, files.segments)

    def close(self) -> None:
        self._connection.close()

    def clear_run(self, run_id: str, erase: bool = False) -> None:
        """With `erase`, for a run that was deleted, leave none of its text in any file."""
        self._replace(run_id, schema.RUN_TABLES, [])
        self._must_compact |= erase

    def save_record(self, record: ImportRecord) -> None:
        self._replace(record.run_id, [schema.IMPORTS], [(schema.IMPORTS, record._asdict())])

    def save_assessment(self, rows: AssessmentRows, stored: ImportRecord) -> None:
        if rows.hash != stored.assessment:
            self._replace(stored.run_id, schema.ASSESSMENT_TABLES, rows.rows())
        if rows.layout_hash != stored.layout:
            self._replace(stored.run_id, [schema.LAYOUT, schema.WHOLES], rows.layout_rows())
        if rows.assessment.ended_at is not None:
            self._ended.add(stored.run_id)

    def _replace(
        self, run_id: str, tables: Collection[Table], rows: Iterable[tuple[Table, Row]]
    ) -> None:
        if self._state.imports.get(run_id):
            for table in tables:
                self._loader.clear(table, run_id)
            if large := LARGE_TABLES.intersection(tables):
                self._segments.drop(run_id, large)
        for table, row in rows:
            self._loader.add(table, row)

    def cursors(self, run_id: str) -> dict[str, Cursor]:
        if not self._state.imports.get(run_id):
            return {}
        rows = fetch_rows(self._connection, f"FROM internal.logs WHERE run_id = {literal(run_id)}")
        return {row["log"]: Cursor.from_row(row) for row in rows}

    def read_logs(
        self, run_id: str, logs: list[LogFile], cursors: dict[str, Cursor], cache: DecodeCache
    ) -> None:
        """Add the rows that lie beyond the cursors. What was read before a failure is kept."""
        shared = self._shared_rows(run_id) if cursors else SharedRows()
        cursors = {log.name: Cursor(run_id, log.name) for log in logs} | cursors
        # In turns, so that a batch holds the same steps of every rank.
        limit = max(1 << 16, min(1 << 20, _BATCH_BYTES // max(1, len(logs))))
        unread = deque((log, cache.reader(cursors[log.name].position)) for log in logs)
        try:
            while unread:
                log, reader = unread.popleft()
                try:
                    events = reader.read(log, limit)
                except OSError as error:  # told apart from a failure to write the store
                    raise TrackerError(f"cannot read {log.path}: {error.strerror}.") from error
                cursor = cursors[log.name]
                rows = EventRows(cursor, shared, self._loader)
                for event in events:
                    rows.see(event)
                if cursor.position < reader.offset < log.size:
                    unread.append((log, reader))
                cursor.position = reader.offset
                if self._loader.pending_bytes > _BATCH_BYTES:
                    self._segments.seal(self._loader.flush())
        finally:
            records = [(schema.LOGS, cursor.to_row()) for cursor in cursors.values()]
            row = {"run_id": run_id, "names": sorted(shared.names), "lists": shared.next_list}
            self._replace(run_id, [schema.LOGS, schema.SHARED], [*records, (schema.SHARED, row)])

    def _shared_rows(self, run_id: str) -> SharedRows:
        of_run = f"WHERE run_id = {literal(run_id)}"
        [(names, next_list)] = self._connection.execute(
            f"SELECT names, lists FROM internal.shared {of_run}"
        ).fetchall()
        recent = self._connection.execute(
            f"SELECT content, list FROM internal.checksum_lists {of_run} "
            f"AND list >= {next_list - _RECENT_LISTS}"
        ).fetchall()
        return SharedRows(set(names), dict(recent), next_list)

    def commit(self) -> None:
        files, segments = self._files, self._segments
        grown = self._loader.flush()
        segments.seal(LARGE_TABLES if self._ended else grown, self._ended)
        if not self._state.has_current_views(files):
            segments.changed.update(LARGE_TABLES)
        segments.finish()
        if self._state.views != views.DIGEST:
            self._connection.execute(views.DEFINITIONS)
        generation = f"{time.time_ns():x}"
        self._connection.execute(
            "DELETE FROM internal.store; INSERT INTO internal.store VALUES "
            f"('{generation}', {literal(files.home)}, '{views.DIGEST}')"
        )
        listed = segments.listed() if segments.changed or self._may_have_orphans else None
        self._connection.execute("COMMIT; CHECKPOINT tracker")
        work = self._compacted() if self._must_compact else files.work
        self.close()
        files.commit(work)
        files.publish(generation, keep_recent=not self._must_compact)
        if listed is not None:
            delete_unlisted(files.segments, listed)
        files.clear_scratch()

    def _compacted(self) -> Path:
        """DuckDB only marks rows as deleted, and does not clear the blocks that it frees."""
        path = self._files.scratch / "compacted.duckdb"
        self._connection.execute(
            f"""ATTACH {literal(path)} AS compacted
                (BLOCK_SIZE {BLOCK_SIZE}, STORAGE_VERSION '{STORAGE_VERSION}');
            COPY FROM DATABASE tracker TO compacted; DETACH compacted"""
        )
        return path
