"""A table, as W&B's `Table`. Its cells are read when it is logged."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

from tracker.api.media import Image, Media, is_picture
from tracker.runners.probe import limits
from tracker.runners.probe.events import MediaEvent
from tracker.runners.probe.instruments.script.tables import is_dataframe, rows_of, table_events

_LOG_MODES = ("IMMUTABLE", "MUTABLE", "INCREMENTAL")


class Table(Media):
    MAX_ROWS = MAX_ARTIFACT_ROWS = limits.TABLE_ROWS

    def __init__(
        self,
        columns: Any = None,
        data: Any = None,
        rows: Any = None,
        dataframe: Any = None,
        dtype: Any = None,
        optional: Any = True,
        allow_mixed_types: bool = False,
        log_mode: str | None = "IMMUTABLE",
    ) -> None:
        """A column may hold values of any types, so the three arguments about those do nothing."""
        if log_mode is not None and log_mode not in _LOG_MODES:
            raise ValueError(f"log_mode must be one of {', '.join(_LOG_MODES)}, not {log_mode!r}")
        source: Any = next((given for given in (dataframe, data, rows) if given is not None), ())
        if is_dataframe(source):
            columns, source = source.columns, rows_of(source)
        self.log_mode = log_mode
        self.columns: list[Any] = ["Input", "Output", "Expected"] if columns is None else [*columns]
        self.data: list[list[Any]] = []
        self._logged: dict[tuple[Path, str], int] = {}  # rows, by run and key
        for row in source:
            self.add_data(*row)

    def add_data(self, *data: Any) -> None:
        if len(data) != len(self.columns):
            raise ValueError(f"a row of {len(data)} values does not fit the columns {self.columns}")
        self.data.append(list(data))

    add_row = add_data

    def add_column(self, name: str, data: Any, optional: bool = False) -> None:
        if name in self.columns:
            raise ValueError(f"the table already has a column {name!r}")
        if not self.columns:
            self.data = [[] for _ in data]
        if len(data) != len(self.data):
            raise ValueError(f"a column of {len(data)} values does not fit {len(self.data)} rows")
        self.columns.append(name)
        for row, value in zip(self.data, data):
            row.append(value)

    def add_computed_columns(self, fn: Callable[[int, dict[Any, Any]], dict[str, Any]]) -> None:
        computed = [fn(index, dict(zip(self.columns, row))) for index, row in self.iterrows()]
        for name in dict.fromkeys(name for cells in computed for name in cells):
            self.add_column(name, [cells.get(name) for cells in computed])

    def get_column(self, name: Any, convert_to: str | None = None) -> Any:
        if name not in self.columns:
            raise ValueError(f"the table has no column {name!r}, only {self.columns}")
        index = self.columns.index(name)
        values = [row[index] for row in self.data]
        if convert_to != "numpy":
            return values
        import numpy as np

        return np.array(values)

    def get_index(self) -> list[int]:
        return list(range(len(self.data)))

    def iterrows(self) -> Iterator[tuple[int, list[Any]]]:
        return enumerate(self.data)

    def get_dataframe(self) -> Any:
        import pandas as pd

        return pd.DataFrame.from_records(self.data, columns=self.columns)

    def cast(self, col_name: Any, dtype: Any, optional: bool = False) -> None:
        """Columns have no types."""

    def events(self, key: str, step: int, run_folder: Path) -> Iterator[MediaEvent]:
        adds = self.log_mode == "INCREMENTAL"
        first = self._logged.get((run_folder, key), 0) if adds else 0
        rows, cell = self.data[first:], functools.partial(_media_cell, run_folder)
        yield from table_events(key, step, self.columns, rows, cell, first, adds)
        self._logged[run_folder, key] = first + len(rows)


def _media_cell(run_folder: Path, value: Any) -> Any:
    media = Image(value) if is_picture(value) else value
    if not isinstance(media, Media):
        return None
    if media.problem is not None:
        raise ValueError(media.problem)
    return media.cell(run_folder)
