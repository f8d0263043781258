"""The store as the rest of tracker sees it."""

import contextlib
import errno
import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import duckdb

from tracker.analysis.assessment import Assessment
from tracker.errors import TrackerError, UsageError
from tracker.logs.folder import DataFolder, RunFolder
from tracker.store import conclusions, lock, reading, run_rows, views
from tracker.store.connection import Connection, literal
from tracker.store.files import StoreFiles
from tracker.store.ledger import REVISIONS, Ledger, Survey
from tracker.store.reading import Answer
from tracker.store.run_rows import RunRow
from tracker.store.segments import Segments
from tracker.store.state import State, is_intact
from tracker.store.view import View

if TYPE_CHECKING:
    import pandas

    from tracker.monitor import Assessor

T = TypeVar("T")
Parameters = Sequence[Any] | Mapping[str, Any]

# Errors that say nothing about the health of the files.
_FAULTS_OF_THE_QUERY = (
    duckdb.ParserException,
    duckdb.BinderException,
    duckdb.CatalogException,
    duckdb.DataError,
    duckdb.OutOfMemoryException,
    duckdb.PermissionException,
    duckdb.InterruptException,
)
# Noting that this many runs have settled is worth a commit of its own.
_MANY_SETTLED = 100
_SPOT_CHECK_BYTES = 16 << 20
# For a store whose disk is full: memory, and then the usual temporary folder.
_SPARE_PLACES = ("/dev/shm", None)


class NoRoom(TrackerError):
    """The store's disk is full, or its user's quota."""


class Store:
    """Cheap to make. Keep one per process; threads may share it."""

    def __init__(self, data: DataFolder) -> None:
        self.data = data
        self._state = State()
        self._stopped: lock.HolderStopped | None = None
        self._is_spot_checked = False
        self._spare: tempfile.TemporaryDirectory[str] | None = None

    @property
    def is_short_of_room(self) -> bool:
        """Whether answers come from a temporary copy, since the store could not be updated."""
        return self._spare is not None

    def sync(self, wait: bool = True) -> None:
        """Import what is new. Without `wait`, do nothing while another sync is under way."""
        if self._has_data():
            self._sync_past_a_full_disk(wait)

    def rebuild(self) -> None:
        """Derive everything again from the logs. Readers see the old store until it is done."""
        if self._has_data():
            self._sync(StoreFiles.serving(self.data), afresh=True)

    def resolve(self, reference: str) -> RunFolder:
        """The run with this id, unique prefix or name, or the `latest`."""
        self.sync()
        if not self._has_data():
            raise UsageError(f"there is no run {reference!r}: {self.data.path} holds no runs.")
        rows = self.rows(f"SELECT run_id, name FROM runs {run_rows.NEWEST_FIRST}")
        names = {row["run_id"]: row["name"] for row in rows}
        return self.data.run(run_rows.identify(reference, names, self.problems()))

    def runs(self) -> list[RunRow]:
        """Newest first, as of the last sync."""
        if not self._has_data():
            return []
        return list(map(RunRow.from_row, self.rows(f"{run_rows.QUERY} {run_rows.NEWEST_FIRST}")))

    def run(self, run_id: str) -> RunRow:
        rows = self.rows(f"{run_rows.QUERY} WHERE run_id = {literal(run_id)}")
        if not rows:
            raise run_rows.unknown(run_id)
        return RunRow.from_row(rows[0])

    def last_metrics(self, run_id: str) -> dict[str, float]:
        """The last value logged under each key, by the lowest rank where several logged it."""
        rows = self.rows(
            "SELECT key, arg_max(value, (attempt, step, -rank, time)) AS value FROM metrics "
            f"WHERE run_id = {literal(run_id)} GROUP BY key ORDER BY key"
        )
        return {row["key"]: row["value"] for row in rows}

    def problems(self) -> dict[str, str]:
        """The runs that the last sync could not read, each with the reason."""
        entries = self._state.ledger(self._files()).entries if self._has_data() else {}
        return {run_id: entry.problem for run_id, entry in entries.items() if entry.problem}

    def assessment(self, run_id: str) -> Assessment:
        """What the detectors concluded, as of the last sync."""
        rows = self.rows(f"SELECT json FROM internal.assessments WHERE run_id = {literal(run_id)}")
        if problem := self.problems().get(run_id):
            raise TrackerError(f"run {run_id} cannot be read: {problem}")
        if not rows:
            raise run_rows.unknown(run_id)
        return conclusions.unpack(rows[0]["json"])

    def rows(self, sql: str, parameters: Parameters = ()) -> list[dict[str, Any]]:
        """One of tracker's own queries. It does not sync."""

        def fetch(cursor: Connection) -> list[dict[str, Any]]:
            result = cursor.execute(sql, parameters or None)
            names = [column[0] for column in result.description]
            return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

        return self._query(fetch)

    def frame(self, sql: str, parameters: Parameters = ()) -> "pandas.DataFrame":
        """Like `rows`, as a DataFrame."""
        self.spot_check()
        return self._query(lambda cursor: cursor.execute(sql, parameters or None).df())

    def ask(self, sql: str, *, sandboxed: bool = False, limit: int | None = None) -> Answer:
        """A user's query, cut at `limit` rows. `sandboxed` confines it to reading the store."""
        self.spot_check()
        try:
            if sandboxed:
                from tracker.store import sandbox

                return self._query(lambda _: sandbox.answer(self._files(), sql, limit))
            return self._query(lambda cursor: reading.answer(cursor, sql, limit))
        except duckdb.Error as error:
            raise reading.refusal(error) from None

    def stream(self, sql: str, consume: Callable[[Iterator[Answer]], None]) -> None:
        """Hand over a user's answer in parts. After a repair, `consume` is called anew."""
        self.spot_check()
        try:
            self._query(lambda cursor: consume(reading.batches(cursor, sql)))
        except duckdb.Error as error:
            raise reading.refusal(error) from None

    def views(self) -> tuple[View, ...]:
        return views.VIEWS

    def spot_check(self) -> None:
        """DuckDB reads a changed bit in a Parquet file as another value, with no error."""
        if self._is_spot_checked:
            return
        self._is_spot_checked = True

        def check(cursor: Connection) -> None:
            if not Segments(cursor, self._files().segments).are_intact(_SPOT_CHECK_BYTES):
                raise duckdb.IOException("a Parquet file has changed")

        # `_query` repairs the store. Should that fail, the query itself may still be answered.
        with contextlib.suppress(duckdb.Error):
            self._query(check)

    def _has_data(self) -> bool:
        return (self.data.path / "runs").is_dir() or (self.data.path / "store").is_dir()

    def _files(self) -> StoreFiles:
        spare = self._spare
        return StoreFiles(Path(spare.name)) if spare else self._lasting_files()

    def _lasting_files(self) -> StoreFiles:
        if not self._has_data():
            return StoreFiles(Path(self._nowhere.name))
        files = StoreFiles.serving(self.data)
        if self._stopped and self._stopped.pulse == lock.pulse(files.lock):
            return StoreFiles.private(self.data)
        return files

    @functools.cached_property
    def _nowhere(self) -> tempfile.TemporaryDirectory[str]:
        """Holds empty views to query, so that reading never creates a data folder."""
        return tempfile.TemporaryDirectory(prefix="tracker-")

    @functools.cached_property
    def _assessor(self) -> "Assessor":
        from tracker.monitor import Assessor

        return Assessor()

    def _query(self, fetch: Callable[[Connection], T]) -> T:
        files = self._files()
        if not _is_usable(self._state.ledger(files), files):
            self._sync_past_a_full_disk(wait=True)
            files = self._files()
        version = files.version()
        try:
            with self._state.cursor(files) as cursor:
                return fetch(cursor)
        except _FAULTS_OF_THE_QUERY:
            raise
        except duckdb.Error:
            # Either a commit took away a file that the query was reading, or one is damaged.
            if files.version() == version:
                if is_intact(files):
                    raise
                self._sync(files, afresh=True)
        with self._state.cursor(files) as cursor:
            return fetch(cursor)

    def _sync_past_a_full_disk(self, wait: bool) -> None:
        try:
            self._sync_past_a_stopped_holder(wait)
        except NoRoom:
            if not (wait and self._sync_spare()):
                raise
        else:
            self._spare = None

    def _sync_spare(self) -> bool:
        if self._spare is not None:
            self._sync(self._files())
            return True
        for place in _SPARE_PLACES:
            with contextlib.suppress(OSError, NoRoom):
                spare = tempfile.TemporaryDirectory(prefix="tracker-", dir=place)
                self._sync(self._lasting_files().copy_to(Path(spare.name)))
                self._spare = spare
                return True
        return False

    def _sync_past_a_stopped_holder(self, wait: bool) -> None:
        try:
            self._sync(self._lasting_files(), wait)
        except lock.HolderStopped as stopped:
            self._stopped = stopped
            self._sync(self._lasting_files(), wait)

    def _sync(self, files: StoreFiles, wait: bool = True, afresh: bool = False) -> None:
        ledger = self._state.ledger(files)
        if not afresh:
            survey = Survey.take(self.data.runs(), ledger)
            if not (survey.stale or survey.gone or _needs_commit(ledger, survey, files)):
                return
        try:
            with lock.locked(files.lock, wait) as held:
                if held:
                    self._import_or_rebuild(files, afresh)
        except (OSError, duckdb.Error) as error:
            reason = " ".join(str(getattr(error, "strerror", None) or error).split())
            is_full = any(os.strerror(code) in reason for code in (errno.ENOSPC, errno.EDQUOT))
            message = f"cannot update the store in {files.folder}: {reason}."
            raise (NoRoom if is_full else TrackerError)(message) from error

    def _import_or_rebuild(self, files: StoreFiles, afresh: bool) -> None:
        try:
            self._import(files, afresh)
        except duckdb.Error:
            if afresh or files.version() is None or is_intact(files):
                raise
            self._import(files, afresh=True)
        finally:  # half a copy would take the last of a job's disk
            with contextlib.suppress(OSError):
                files.work.unlink()

    def _import(self, files: StoreFiles, afresh: bool) -> None:
        from tracker.store.importer import Importer  # the detectors need numpy

        ledger = self._state.ledger(files)  # again: another sync may have ended meanwhile
        if afresh:
            ledger = Ledger()
        elif ledger.revision not in (None, REVISIONS[-1]):
            # An older store's ledger can be read only once it has been migrated.
            Importer(files, ledger, self._assessor, afresh).run(Survey(), force=True)
            ledger = self._state.ledger(files)
        survey = Survey.take(self.data.runs(), ledger)
        force = _needs_commit(ledger, survey, files)
        Importer(files, ledger, self._assessor, afresh).run(survey, force)


def _is_usable(ledger: Ledger, files: StoreFiles) -> bool:
    return (ledger.home, ledger.views) == (str(files.home), views.DIGEST)


def _needs_commit(ledger: Ledger, survey: Survey, files: StoreFiles) -> bool:
    return (
        not _is_usable(ledger, files)
        or not files.is_published(ledger.generation)
        or len(survey.settled) >= _MANY_SETTLED
    )


_store = functools.lru_cache(maxsize=1)(Store)


def sql(query: str, parameters: Parameters = ()) -> "pandas.DataFrame":
    """Import what is new in $TRACKER_DIR, then answer a query. `parameters` fill its `?` marks."""
    store = _store(DataFolder.from_environment())
    store.sync()
    for run_id, problem in store.problems().items():
        warnings.warn(f"run {run_id} cannot be read: {problem}", stacklevel=2)
    try:
        return store.frame(store._query(lambda cursor: reading.checked(cursor, query)), parameters)
    except duckdb.Error as error:
        raise reading.refusal(error) from None
