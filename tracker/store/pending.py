"""Which runs the store is behind on."""

import contextlib
import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

from tracker.logs.folder import DataFolder, LogFile, RunFolder
from tracker.store.files import StoreFiles, short_hash
from tracker.store.imports import ImportRecord, Imports
from tracker.store.state import StoreState

# An ended run whose files have not changed for this long changes only by getting a new log.
_SETTLES_AFTER_S = 60.0
# Recording that this many runs have settled is worth a commit of its own.
_MANY_SETTLED = 100


@dataclass(frozen=True)
class PendingChanges:
    """How the run folders differ from the store."""

    stale: list[RunFolder] = field(default_factory=list)  # new, grown, live or unreadable
    deleted: list[str] = field(default_factory=list)
    settled: dict[str, int] = field(default_factory=dict)

    @classmethod
    def scan(
        cls, data: DataFolder, files: StoreFiles, imports: Imports, about: Collection[str] | None
    ) -> Self:
        """A settled run costs one `stat`; with `about`, only if it is among those, or marked."""
        is_shared = files.home == data.path.resolve()  # no other store is told of changes
        marked = data.marked_runs() if is_shared else []
        present = data.run_ids()
        pending = cls(deleted=list(imports.ids - present))
        if about is not None and is_shared:
            present = (present - imports.ids) | (present & {*imports.unsettled, *marked, *about})
            imports.load(present)
            settled = {(one.run_id, one.settled) for one in map(imports.get, present) if one}
        else:
            settled = imports.settled
        times = data.change_times(present).items()
        due = sorted(
            run_id for run_id, mtime in times if not mtime or (run_id, mtime) not in settled
        )
        imports.load([*due, *pending.deleted])
        for folder in map(data.run, due):
            record = imports.get(folder.id)
            try:
                pending._check(folder, record)
            except (FileNotFoundError, NotADirectoryError):
                if record:
                    pending.deleted.append(folder.id)
            except OSError:
                pending.stale.append(folder)  # the sync reports it
        for run_id in set(marked) - {folder.id for folder in pending.stale}:
            _unmark(data.run(run_id))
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


def _unmark(folder: RunFolder) -> None:
    """Not at once, since a mark may come before the log that it announces."""
    with contextlib.suppress(OSError):
        if time.time() - folder.mark.stat().st_mtime > _SETTLES_AFTER_S:
            folder.mark.unlink()
