"""What the runs of one call share, so that a loop over them makes no query for each."""

from collections.abc import Sequence
from functools import cached_property

from tracker.store import RunRow, Store, history_rows
from tracker.store.connection import Row


class Listing:
    def __init__(self, store: Store, run_ids: Sequence[str]) -> None:
        self.store = store
        self._run_ids = run_ids

    def refresh(self, runs: Sequence[RunRow]) -> None:
        if live := [run.id for run in runs if run.ended_at is None]:
            self.store.sync(about=live)
            vars(self).pop("origins", None)  # one may have restarted

    @cached_property
    def last_rows(self) -> dict[str, Row]:
        return history_rows.last_rows(self.store, self._run_ids)

    @cached_property
    def origins(self) -> dict[str, Row]:
        return history_rows.origins(self.store, self._run_ids)
