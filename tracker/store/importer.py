"""Brings the store up to date with the run folders. The caller holds the lock."""

import contextlib
from dataclasses import replace
from functools import cached_property

from tracker.errors import TrackerError
from tracker.logs.folder import RunFolder
from tracker.monitor import Assessor
from tracker.store.change import Change
from tracker.store.conclusions import Conclusions
from tracker.store.files import StoreFiles
from tracker.store.ledger import Entry, Ledger, Survey, signature


class Importer:
    """One sync. It copies the database only once it has found something to change."""

    def __init__(self, files: StoreFiles, ledger: Ledger, assessor: Assessor, afresh: bool) -> None:
        self._files = files
        self._ledger = ledger
        self._assessor = assessor
        self._afresh = afresh
        self._changed = False
        self._cleanup = contextlib.ExitStack()

    @cached_property
    def _change(self) -> Change:
        change = Change(self._files, self._ledger)
        self._changed = True
        self._cleanup.callback(change.close)
        return change

    def run(self, survey: Survey, force: bool) -> None:
        """With `force`, commit even if no run has changed."""
        with self._cleanup:
            for run_id in survey.gone:
                self._change.erase(run_id)
            for folder in survey.stale:
                self._import(folder)
            if force or self._changed:
                for run_id, stamp in survey.settled.items():
                    self._change.record(replace(self._ledger.entries[run_id], settled=stamp))
                self._change.commit()

    def _import(self, folder: RunFolder) -> None:
        before = self._ledger.entries.get(folder.id, Entry(folder.id))
        try:
            # Taken before the assessment, so that what arrives meanwhile counts as new next time.
            seen = signature(folder.logs())
            found = Conclusions(self._assessor.assess(folder, afresh=self._afresh))
            # Listed after it, so that the rows hold all that it speaks of.
            logs = folder.logs()
        except Exception as error:  # whatever is wrong with one run, the others must show
            self._report(before, error)
            return
        entry = Entry(
            folder.id,
            signature=seen,
            status=found.assessment.status,
            live=found.assessment.ended_at is None,
            assessment=found.digest,
            layout=found.layout_digest,
        )
        if entry == before and signature(logs) == seen:
            return
        change = self._change
        cursors, sizes = change.cursors(folder.id), {log.name: log.size for log in logs}
        if any(cursor.position > sizes.get(name, 0) for name, cursor in cursors.items()):
            # A log was removed or cut short, so the stored rows are no longer its rows.
            change.forget(folder.id)
            cursors, before = {}, Entry(folder.id)
        change.conclude(found, before)
        try:
            change.read(folder.id, logs, cursors)
        except TrackerError as error:
            self._report(entry, error)
        else:
            change.record(entry)

    def _report(self, entry: Entry, error: Exception) -> None:
        reason = str(error)
        if not isinstance(error, TrackerError | OSError):
            reason = f"{type(error).__name__}: {error}"
        failed = replace(entry, live=True, settled=None, problem=reason)
        if failed != entry:
            self._change.record(failed)
