"""The store as the rest of tracker sees it: sync it, then query it."""

import contextlib
import errno
import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import duckdb

from tracker.analysis.assessment import Assessment
from tracker.errors import TrackerError, UsageError
from tracker.logs.folder import DataFolder, RunFolder
from tracker.store import assessment_rows, lock, run_list, user_query, views
from tracker.store.connection import Connection, Parameters, Row, fetch_rows, literal
from tracker.store.files import StoreFiles
from tracker.store.pending import PendingChanges
from tracker.store.run_list import RunEntry, RunRow
from tracker.store.segments import Segments
from tracker.store.state import StateReader, StoreState, is_intact
from tracker.store.user_query import MAX_ROWS, QueryResult

if TYPE_CHECKING:
    import pandas

    from tracker.logs.cache import DecodeCache
    from tracker.monitor import Assessor

T = TypeVar("T")

# Errors that say nothing about the health of the files.
_QUERY_ERRORS = (
    duckdb.ParserException,
    duckdb.BinderException,
    duckdb.CatalogException,
    duckdb.DataError,
    duckdb.OutOfMemoryException,
    duckdb.PermissionException,
    duckdb.InterruptException,
)
_SPOT_CHECK_BYTES = 16 << 20
# Where the store is copied when its disk is full: memory, or else the usual temporary folder.
_TEMPORARY_FOLDERS = ("/dev/shm", None)


class DiskFull(TrackerError):
    """The store's disk is full, or its user's quota."""


class Store:
    """Cheap to make. Keep one per process; threads may share it."""

    def __init__(
        self,
        data: DataFolder,
        cache: "DecodeCache | None" = None,
        assessor: "Assessor | None" = None,
    ) -> None:
        """A process that monitors a run passes `cache` and `assessor`, to do no work twice."""
        self.data = data
        self._cache, self._assessor = cache, assessor
        self._reader = StateReader()
        self._suspended: lock.HolderSuspended | None = None
        self._is_spot_checked = False
        self._temporary_copy: tempfile.TemporaryDirectory[str] | None = None

    @property
    def is_disk_full(self) -> bool:
        """Whether answers come from a temporary copy, since the store could not be updated."""
        return self._temporary_copy is not None

    def sync(self, wait: bool = True, about: Collection[str] | None = None) -> None:
        """Import what is new. Without `wait`, do nothing while another sync is under way.

        A sync `about` some runs looks at no other that ended long ago, unless tracker has changed
        it. So it misses only a log that was copied into such a run by hand.
        """
        if self._has_data():
            self._sync_with_fallbacks(wait, about)

    def find(self, search: Callable[[], Mapping[str, T]]) -> Mapping[str, T]:
        """What `search` gives by run id, after a sync about those runs."""
        before, found = self.version(), search()
        self.sync(about=found)
        if self.version() != before:
            found = search()
        if found:
            return found
        self.sync()
        return search()

    def rebuild(self) -> None:
        """Derive everything again from the logs. Readers see the old store until it is done."""
        if self._has_data():
            self._sync(StoreFiles.serving(self.data), afresh=True)

    def resolve(self, reference: str) -> RunFolder:
        """The run with this id, unique prefix or name, or the `latest`."""
        if not self._has_data():
            raise UsageError(f"there is no run {reference!r}: {self.data.path} holds no runs.")
        names = self.find(lambda: self._query(lambda db: run_list.candidates(db, reference)))
        return self.data.run(run_list.identify(reference, names, self.problems()))

    def runs(self) -> list[RunRow]:
        """Newest first, as of the last sync."""
        return self._query(run_list.fetch) if self._has_data() else []

    def entries(self) -> list[RunEntry]:
        """Like `runs`, in a fraction of the time."""
        return self._query(run_list.fetch_entries) if self._has_data() else []

    def version(self, run_id: str | None = None) -> Hashable:
        """Changes whenever this run's stored rows do; without a run, whenever any do."""
        if run_id is None:
            return self._state().generation
        try:
            return self._state().imports.get(run_id)
        except duckdb.Error:  # the next query repairs the store
            return None

    def run(self, run_id: str) -> RunRow:
        rows = self._query(lambda cursor: run_list.fetch(cursor, f"run_id = {literal(run_id)}"))
        if not rows:
            raise run_list.unknown(run_id)
        return rows[0]

    def last_metrics(self, run_id: str) -> dict[str, float]:
        """The last value logged under each key, by the lowest rank where several logged it."""
        rows = self.rows(
            "SELECT key, arg_max(value, (attempt, step, -rank, time)) AS value FROM metrics "
            f"WHERE run_id = {literal(run_id)} GROUP BY key ORDER BY key"
        )
        return {row["key"]: row["value"] for row in rows}

    def problems(self) -> dict[str, str]:
        """The runs that the last sync could not read, each with the reason."""
        imports = self._state().imports.unsettled if self._has_data() else {}
        return {run_id: record.problem for run_id, record in imports.items() if record.problem}

    def assessment(self, run_id: str) -> Assessment:
        """What the detectors concluded, as of the last sync."""
        rows = self.rows(f"SELECT json FROM internal.assessments WHERE run_id = {literal(run_id)}")
        if problem := self.problems().get(run_id):
            raise TrackerError(run_list.unreadable(run_id, problem))
        if not rows:
            raise run_list.unknown(run_id)
        return assessment_rows.unpack(rows[0]["json"])

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Row]:
        """One of tracker's own queries. It does not sync."""
        return self._query(lambda cursor: fetch_rows(cursor, sql, parameters))

    def frame(self, sql: str, parameters: Parameters = ()) -> "pandas.DataFrame":
        """Like `rows`, as a DataFrame."""
        self.spot_check()
        return self._query(lambda cursor: cursor.execute(sql, parameters or None).df())

    def ask(self, sql: str, *, sandboxed: bool = False, limit: int = MAX_ROWS) -> QueryResult:
        """A user's query, cut at `limit` rows. `sandboxed` confines it to reading the store."""
        self.spot_check()
        with user_query.explain_errors():
            if sandboxed:
                from tracker.store import query_sandbox

                return self._query(lambda _: query_sandbox.fetch(self._files(), sql, limit))
            return self._query(lambda cursor: user_query.fetch(cursor, sql, limit))

    def stream(self, sql: str, consume: Callable[[Iterator[QueryResult]], None]) -> None:
        """Hand over the result of a user's query in parts. After a repair, it starts again."""
        self.spot_check()
        with user_query.explain_errors():
            self._query(lambda cursor: consume(user_query.batches(cursor, sql)))

    def views(self) -> tuple[views.View, ...]:
        return views.VIEWS

    def spot_check(self) -> None:
        """DuckDB reads a changed bit in a Parquet file as another value, with no error."""
        if self._is_spot_checked:
            return
        self._is_spot_checked = True
        # `_query` repairs the store. Should that fail, the query itself may still be answered.
        with contextlib.suppress(duckdb.Error):
            self._query(lambda db: Segments(db, self._files().segments).check(_SPOT_CHECK_BYTES))

    def _has_data(self) -> bool:
        return (self.data.path / "runs").is_dir() or (self.data.path / "store").is_dir()

    def _state(self) -> StoreState:
        return self._reader.state(self._files())

    def _files(self) -> StoreFiles:
        copy = self._temporary_copy
        return StoreFiles(Path(copy.name)) if copy else self._persistent_files()

    def _persistent_files(self) -> StoreFiles:
        if not self._has_data():
            return StoreFiles(Path(self._empty_home.name))
        files = StoreFiles.serving(self.data)
        if self._suspended and self._suspended.heartbeat == lock.heartbeat(files.lock):
            return StoreFiles.private(self.data)
        return files

    @functools.cached_property
    def _empty_home(self) -> tempfile.TemporaryDirectory[str]:
        """Holds empty views to query, so that reading never creates a data folder."""
        return tempfile.TemporaryDirectory(prefix="tracker-")

    def _query(self, fetch: Callable[[Connection], T]) -> T:
        """Rebuilds a damaged store, and tries once more."""
        files = self._files()
        if not self._reader.state(files).has_current_views(files):
            self._sync_with_fallbacks(wait=True)
            files = self._files()
        version = files.version()
        try:
            with self._reader.cursor(files) as cursor:
                return fetch(cursor)
        except _QUERY_ERRORS:
            raise
        except duckdb.Error:
            # Either a commit took away a file that the query was reading, or one is damaged.
            if files.version() == version:
                if is_intact(files):
                    raise
                self._sync(files, afresh=True)
        with self._reader.cursor(files) as cursor:
            return fetch(cursor)

    def _sync_with_fallbacks(self, wait: bool, about: Collection[str] | None = None) -> None:
        """A private store stands in for a suspended process's; a temporary one on a full disk."""
        try:
            try:
                self._sync(self._persistent_files(), wait, about)
            except lock.HolderSuspended as suspended:
                self._suspended = suspended
                self._sync(self._persistent_files(), wait, about)
        except DiskFull:
            if not (wait and self._sync_temporary_copy()):
                raise
        else:
            self._temporary_copy = None

    def _sync_temporary_copy(self) -> bool:
        """Whether there was room for it."""
        if self._temporary_copy is not None:
            self._sync(self._files())
            return True
        for folder in _TEMPORARY_FOLDERS:
            with contextlib.suppress(OSError, DiskFull):
                copy = tempfile.TemporaryDirectory(prefix="tracker-", dir=folder)
                self._sync(self._persistent_files().copy_to(Path(copy.name)))
                self._temporary_copy = copy
                return True
        return False

    def _sync(
        self,
        files: StoreFiles,
        wait: bool = True,
        about: Collection[str] | None = None,
        afresh: bool = False,
    ) -> None:
        state, pending = self._reader.state(files), None
        if not afresh:
            with contextlib.suppress(duckdb.Error):  # raised again below, where it is repaired
                pending = PendingChanges.scan(self.data, files, state.imports, about)
        if pending and not (pending.stale or pending.deleted or pending.need_commit(state, files)):
            return
        try:
            with lock.locked(files.lock, wait) as held:
                if held:
                    # What was found holds no longer if another sync has ended meanwhile.
                    is_current = self._reader.state(files) is state and state.is_migrated
                    self._import_or_rebuild(files, afresh, pending if is_current else None)
        except (OSError, duckdb.Error) as error:
            reason = " ".join(str(getattr(error, "strerror", None) or error).split())
            is_full = any(os.strerror(code) in reason for code in (errno.ENOSPC, errno.EDQUOT))
            message = f"cannot update the store in {files.folder}: {reason}."
            raise (DiskFull if is_full else TrackerError)(message) from error

    def _import_or_rebuild(
        self, files: StoreFiles, afresh: bool, pending: PendingChanges | None
    ) -> None:
        try:
            self._import(files, afresh, pending)
        except duckdb.Error:
            if afresh or files.version() is None or is_intact(files):
                raise
            self._import(files, afresh=True)
        finally:  # half a copy would take the last of a job's disk
            with contextlib.suppress(OSError):
                files.work.unlink()

    def _import(
        self, files: StoreFiles, afresh: bool, pending: PendingChanges | None = None
    ) -> None:
        # Here, so that a command with nothing to import loads neither the detectors nor numpy.
        from tracker.logs.cache import DecodeCache
        from tracker.monitor import Assessor
        from tracker.store.sync import Sync

        assessor = self._assessor = self._assessor or Assessor()
        cache = self._cache or DecodeCache()
        state = self._reader.state(files)
        if afresh:
            state = StoreState()
        elif state.revision and not state.is_migrated:
            # What an older store holds can be read only once it has been migrated.
            Sync(files, state, assessor, cache, afresh).run(PendingChanges())
            state = self._reader.state(files)
        pending = pending or PendingChanges.scan(self.data, files, state.imports, about=None)
        Sync(files, state, assessor, cache, afresh).run(pending)


_store = functools.lru_cache(maxsize=1)(Store)


def sql(query: str, parameters: Parameters = ()) -> "pandas.DataFrame":
    """Import what is new in $TRACKER_DIR, then answer a query. `parameters` fill its `?` marks."""
    store = _store(DataFolder.from_environment())
    store.sync()
    for run_id, problem in store.problems().items():
        warnings.warn(run_list.unreadable(run_id, problem), stacklevel=2)
    with user_query.explain_errors():
        query = store._query(lambda cursor: user_query.checked(cursor, query))
        return store.frame(query, parameters)
