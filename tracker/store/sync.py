"""Brings the store up to date with the run folders. The caller holds the lock."""

from dataclasses import dataclass

from tracker.errors import TrackerError
from tracker.logs.cache import DecodeCache
from tracker.logs.folder import RunFolder
from tracker.monitor import Assessor
from tracker.store.assessment_rows import AssessmentRows
from tracker.store.files import StoreFiles
from tracker.store.imports import ImportRecord
from tracker.store.pending import PendingChanges, signature
from tracker.store.state import StoreState
from tracker.store.transaction import Transaction


@dataclass
class Sync:
    files: StoreFiles
    state: StoreState
    assessor: Assessor
    cache: DecodeCache
    afresh: bool  # run the detectors again, whatever they have concluded before
    _begun: Transaction | None = None

    @property
    def _transaction(self) -> Transaction:
        """Begun only once there is something to change, since that copies the database."""
        self._begun = self._begun or Transaction(self.files, self.state)
        return self._begun

    def run(self, pending: PendingChanges) -> None:
        must_commit = pending.need_commit(self.state, self.files)
        try:
            for run_id in pending.deleted:
                self._transaction.clear_run(run_id, erase=True)
            for folder in pending.stale:
                self._import(folder)
            if must_commit or self._begun:
                for run_id, mtime in pending.settled.items():
                    self._transaction.save_record(self._stored(run_id)._replace(settled=mtime))
                self._transaction.commit()
        finally:
            if self._begun:
                self._begun.close()

    def _stored(self, run_id: str) -> ImportRecord:
        return self.state.imports.get(run_id) or ImportRecord(run_id)

    def _import(self, folder: RunFolder) -> None:
        stored = self._stored(folder.id)
        try:
            # Taken before the assessment, so that what arrives meanwhile counts as new next time.
            seen = signature(folder.logs())
            rows = AssessmentRows(self.assessor.assess(folder, afresh=self.afresh))
            # Listed after it, so that the events hold all that it speaks of.
            logs = folder.logs()
        except Exception as error:  # whatever is wrong with one run, the others must show
            self._save_problem(stored, error)
            return
        record = ImportRecord(
            folder.id,
            signature=seen,
            status=rows.assessment.status,
            live=rows.assessment.ended_at is None,
            assessment=rows.hash,
            layout=rows.layout_hash,
        )
        if record == stored and signature(logs) == seen:
            return
        transaction = self._transaction
        cursors, sizes = transaction.cursors(folder.id), {log.name: log.size for log in logs}
        if any(cursor.position > sizes.get(name, 0) for name, cursor in cursors.items()):
            # A log was removed or cut short, so the stored rows are no longer its rows.
            transaction.clear_run(folder.id)
            cursors, stored = {}, ImportRecord(folder.id)
        transaction.save_assessment(rows, stored)
        try:
            transaction.read_logs(folder.id, logs, cursors, self.cache)
        except TrackerError as error:
            self._save_problem(record, error)
        else:
            transaction.save_record(record)

    def _save_problem(self, record: ImportRecord, error: Exception) -> None:
        reason = str(error)
        if not isinstance(error, TrackerError | OSError):
            reason = f"{type(error).__name__}: {error}"
        failed = record._replace(live=True, settled=None, problem=reason)
        if failed != record:
            self._transaction.save_record(failed)
