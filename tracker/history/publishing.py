"""Adds a store's finished runs to a history, while any number of other stores do the same."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tracker.errors import UsageError
from tracker.exporters.archive import MEMBER, write_archive
from tracker.exporters.views import write_parquet
from tracker.history.data_set import History, Listing
from tracker.history.pulling import pull
from tracker.history.version import EDITS, JOB, Version, job_logs, part_of, sizes
from tracker.logs.folder import LogFile, RunFolder
from tracker.runners.probe.log import SUFFIX
from tracker.store import RunRow, Store, run_list

_EDITED_VIEWS = ("runs", "events")  # all that a rename, a tag or a note changes
_MAX_ROUNDS = 10


class Publisher:
    """Publishes in rounds, until a fresh listing shows nothing to do.

    Two stores that publish edits of one run at once write a version each, and neither holds both.
    Whichever is the later sees the other's in its next round, and writes one that does.
    """

    def __init__(self, store: Store, history: History) -> None:
        self._store = store
        self._history = history
        self.errors: dict[str, str] = {}  # by run; one that is refused does not stop the rest

    def publish(self, runs: Sequence[RunFolder], force: bool) -> Iterator[tuple[RunRow, bool]]:
        """Yields each run as it lands, and whether it is new. `force` writes all its files anew."""
        self._history.start()
        forced = set(runs) if force else set()
        for rounds in range(_MAX_ROUNDS + 1):
            listing = self._history.listing()
            # Listed before the sync, so that the views hold all that the record will claim.
            due = {run: logs for run in runs if (logs := self._due(run, listing, run in forced))}
            if not due or rounds == _MAX_ROUNDS:
                break
            self._store.sync(about=[run.id for run in due])
            for run, logs in due.items():
                row = self._finished(run)
                if row and self._write(run, logs, listing, run in forced):
                    forced.discard(run)
                    yield row, run.id not in listing
            runs = [run for run in due if run.id not in self.errors]
        for run in due:
            self.errors[run.id] = f"run {run.id} keeps changing; publish it again later."

    def _due(self, run: RunFolder, listing: Listing, force: bool) -> list[LogFile]:
        """Its logs, with what others have added, unless the history already shows just those."""
        if not MEMBER.fullmatch(f"runs/{run.id}/log{SUFFIX}"):
            self.errors[run.id] = f"a history cannot hold a run whose id is {run.id!r}."
            return []
        versions = self._history.versions(run.id, listing)
        try:
            pull(self._history, versions, self._store.data)
        except UsageError as error:
            self.errors[run.id] = str(error)
            return []
        logs = run.logs()
        return logs if force or not versions or versions[0].logs != sizes(logs) else []

    def _finished(self, run: RunFolder) -> RunRow | None:
        if problem := self._store.problems().get(run.id):
            self.errors[run.id] = run_list.unreadable(run.id, problem)
        elif (row := self._store.run(run.id)).ended_at is None:
            self.errors[run.id] = f"run {run.id} is still going; publish it once it has ended."
        else:
            return row
        return None

    def _write(self, run: RunFolder, logs: list[LogFile], listing: Listing, force: bool) -> bool:
        """False if the run changed meanwhile."""
        version = Version.draft(run.id, sizes(logs), max(listing.get(run.id, ()), default=None))
        views, parts = self._store.views(), [JOB, EDITS]
        for old in [] if force else self._history.versions(run.id, listing)[:1]:
            if job_logs(old.logs) == job_logs(version.logs):
                version = replace(version, archives=dict(old.archives), views=dict(old.views))
                views, parts = tuple(v for v in views if v.name in _EDITED_VIEWS), [EDITS]
        with tempfile.TemporaryDirectory(prefix="tracker-") as folder:
            for view in views:
                file = Path(folder, f"{view.name}.parquet")
                if write_parquet(self._store, view, [run], file):
                    version.views[view.name] = version.file(file.name)
                else:
                    file.unlink()
            for part in parts:
                if held := [log for log in logs if part_of(log.name) == part]:
                    file = Path(folder, f"{part}.zip")
                    write_archive({run: held}, file, advance=lambda _: None)
                    version.archives[part] = version.file(file.name)
            if sizes(run.logs()) != version.logs:
                return False
            self._history.upload(version, Path(folder).iterdir())
        self._history.commit(version)
        return True
