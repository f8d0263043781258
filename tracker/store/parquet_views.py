"""The views over Parquet files that lie outside any store, answered by DuckDB."""

import contextlib
import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import duckdb

from tracker.store import reading, run_rows, views
from tracker.store.connection import Connection, connect, literals
from tracker.store.reading import Answer
from tracker.store.run_rows import RunRow
from tracker.store.state import spill_folder
from tracker.store.view import View

_THREADS_FOR_A_BUCKET = "16"  # they mostly wait


class ParquetViews:
    def __init__(self, files: Mapping[str, Sequence[str]], filesystem: Any = None) -> None:
        """`files` are each view's paths, or its URLs in an fsspec `filesystem`."""
        self._files = files
        self._filesystem = filesystem

    def runs(self) -> list[RunRow]:
        """Newest first."""
        answer = self.ask(f"{run_rows.QUERY} {run_rows.NEWEST_FIRST}")
        return [RunRow.from_row(dict(zip(answer.columns, row, strict=True))) for row in answer.rows]

    def ask(self, sql: str, *, limit: int | None = None) -> Answer:
        with self._connection(sql) as connection:
            return reading.answer(connection, sql, limit)

    def stream(self, sql: str, consume: Callable[[Iterator[Answer]], None]) -> None:
        with self._connection(sql) as connection:
            consume(reading.batches(connection, sql))

    @contextlib.contextmanager
    def _connection(self, sql: str) -> Iterator[Connection]:
        try:
            with connect(temp_directory=spill_folder()) as connection:
                if self._filesystem is not None:
                    connection.register_filesystem(self._filesystem)
                    connection.execute(f"SET threads = {_THREADS_FOR_A_BUCKET}")
                for view in views.needed_by(sql):
                    connection.execute(_definition(view, self._files.get(view.name, ())))
                yield connection
        except duckdb.Error as error:
            raise reading.refusal(error) from None


def _definition(view: View, files: Sequence[str]) -> str:
    """By name, since files of other versions of tracker may have more columns, or fewer."""
    typed = ", ".join(f'NULL::{column.type} AS "{column.name}"' for column in view.columns)
    source = f"SELECT {typed} WHERE false"
    if files:
        source += (
            f" UNION ALL BY NAME FROM read_parquet({literals(map(glob.escape, files))}, "
            "union_by_name = true, hive_partitioning = false)"
        )
    names = ", ".join(f'"{column.name}"' for column in view.columns)
    return f'CREATE VIEW "{view.name}" AS SELECT {names} FROM ({source})'
