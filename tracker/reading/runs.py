"""A list of runs, and the DataFrames that span them."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from tracker.reading.errors import ApiError
from tracker.reading.history import History, Request
from tracker.reading.listing import Listing
from tracker.reading.run import Run
from tracker.reading.values import column
from tracker.runners.probe.flatten import flatten

_COLUMNS = (
    *("id", "name", "project", "group", "job_type", "state", "tags", "notes", "created_at"),
    *("duration", "steps", "final_loss", "errors", "warnings"),
)


class Runs(list[Run]):
    def __init__(self, runs: Iterable[Run], listing: Listing) -> None:
        super().__init__(runs)
        self._listing = listing

    def to_dataframe(self) -> pd.DataFrame:
        """A row per run, with a column for each setting and result: `config.lr`, `summary.loss`."""
        rows = [
            {name: getattr(run, name) for name in _COLUMNS}
            | dict(flatten(run.config, "config."))
            | dict(flatten(run.summary, "summary."))
            for run in self
        ]
        others = sorted({key for row in rows for key in row}.difference(_COLUMNS))
        frame = pd.DataFrame(
            {name: column([row.get(name) for row in rows]) for name in (*_COLUMNS, *others)}
        )
        frame["created_at"] = pd.to_datetime(frame["created_at"], utc=True, format="ISO8601")
        return frame

    def histories(
        self,
        samples: int | None = 500,
        keys: Sequence[str] | None = None,
        x_axis: str = "_step",
        format: str = "default",
        stream: str = "default",
    ) -> list[dict[str, Any]] | pd.DataFrame:
        """Each run's `history` after the other, with its `run_id`."""
        if format not in ("default", "pandas"):
            raise ApiError(f"format is 'default' or 'pandas', not {format!r}.")
        request = Request.checked(samples, keys, x_axis, stream)
        history = History.read(self._listing, [run.row for run in self], request)
        if format == "pandas":
            return history.frame().assign(run_id=history.run_ids).sort_index(axis="columns")
        rows = history.records()
        for row, run_id in zip(rows, history.run_ids, strict=True):
            row["run_id"] = run_id
        return rows
