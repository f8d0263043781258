"""The views over Parquet files that lie outside any store, answered by DuckDB."""

import contextlib
import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tracker.store import run_list, user_query, views
from tracker.store.connection import Connection, connect, literals
from tracker.store.run_list import RunRow
from tracker.store.user_query import QueryResult
from tracker.store.views import View

_BUCKET_THREADS = "16"  # they mostly wait


class ParquetViews:
    def __init__(self, files: Mapping[str, Sequence[str]], filesystem: Any = None) -> None:
        """`files` are each view's paths, or its URLs in an fsspec `filesystem`."""
        self._files = files
        self._filesystem = filesystem

    def runs(self) -> list[RunRow]:
        with self._connection("FROM runs") as connection:
            return run_list.fetch(connection)

    def ask(self, sql: str, *, limit: int) -> QueryResult:
        with self._connection(sql) as connection:
            return user_query.fetch(connection, sql, limit)

    def stream(self, sql: str, consume: Callable[[Iterator[QueryResult]], None]) -> None:
        with self._connection(sql) as connection:
            consume(user_query.batches(connection, sql))

    @contextlib.contextmanager
    def _connection(self, sql: str) -> Iterator[Connection]:
        with user_query.explain_errors(), connect() as connection:
            if self._filesystem is not None:
                connection.register_filesystem(self._filesystem)
                connection.execute(f"SET threads = {_BUCKET_THREADS}")
            for view in views.needed_by(sql):
                connection.execute(_definition(view, self._files.get(view.name, ())))
            yield connection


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
