"""The rows of a logged table: searched, sorted, and a page at a time."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from tracker.store.connection import escaped
from tracker.store.formats import write_csv
from tracker.store.logged_media import at_step, of_ranks
from tracker.store.store import Store
from tracker.store.user_query import QueryResult


@dataclass(frozen=True)
class TableQuery:
    run_id: str
    key: str
    step: int | None  # None for every step
    ranks: Sequence[int] = ()
    containing: str = ""
    sort: str | None = None  # a column
    descending: bool = False


@dataclass(frozen=True)
class TableRow:
    step: int
    rank: int | None
    number: int
    cells: dict[str, Any]


@dataclass(frozen=True)
class TablePage:
    columns: list[str]
    rows: list[TableRow]
    offset: int
    total: int  # the rows that match
    spans_steps: bool


def table_page(store: Store, query: TableQuery, offset: int, limit: int) -> TablePage:
    """An offset past the end gives the last page."""
    columns, scope, spans_steps = _outline(store, query)
    (counted,) = store.rows(f"SELECT count(*) AS total FROM {_matching(query, scope)}")
    offset = min(offset, max(counted["total"] - 1, 0) // limit * limit)
    found = store.rows(f"{_ordered(query, scope)} LIMIT {limit:d} OFFSET {offset:d}")
    rows = [TableRow(**row | {"cells": json.loads(row["cells"])}) for row in found]
    return TablePage(columns, rows, offset, counted["total"], spans_steps)


def write_table(store: Store, query: TableQuery, file: TextIO) -> None:
    """All rows that match, as CSV."""
    columns, scope, _ = _outline(store, query)

    def write(parts: Iterator[QueryResult]) -> None:
        file.seek(0)
        file.truncate()
        rows = (
            [*map(json.loads(cells).get, columns), step, rank]
            for part in parts
            for step, rank, _, cells in part.rows
        )
        write_csv([*columns, "_step", "_rank"], rows, file)

    store.stream(_ordered(query, scope), write)


def _outline(store: Store, query: TableQuery) -> tuple[list[str], str, bool]:
    """The columns, SQL for which rows belong to the table, and whether they span several steps."""
    scope = f"run_id = {escaped(query.run_id)} AND key = {escaped(query.key)}"
    scope += f" AND {of_ranks(query.ranks)}"
    tables, spans_steps = "FROM media WHERE kind = 'table' AND", True
    if query.step is not None:
        (last,) = store.rows(
            f"""SELECT coalesce(max(attempt), 0) AS attempt,
                bool_or(json_exists(data, 'incremental')) AS adds
            {tables} {scope} AND {at_step(query.step)}"""
        )
        if spans_steps := bool(last["adds"]):
            scope += f" AND step <= {query.step:d}"
        else:
            scope += f" AND {at_step(query.step)} AND attempt = {last['attempt']:d}"
    lists = store.rows(
        f"SELECT data->>'columns' AS names {tables} {scope} GROUP BY names ORDER BY min(time)"
    )
    names = (name for row in lists for name in json.loads(row["names"] or "[]"))
    return list(dict.fromkeys(names)), scope, spans_steps


def _matching(query: TableQuery, scope: str) -> str:
    values = "lower(array_to_string(cells->>'$.*', chr(10)))"
    found = (
        f"contains({values}, lower({escaped(query.containing)}))" if query.containing else "true"
    )
    return f"table_rows WHERE {scope} AND {found}"


def _ordered(query: TableQuery, scope: str) -> str:
    """The latest step first. In a column, numbers come before text, and NaN and null last."""
    order = "step DESC, attempt DESC, rank, time, number"
    if query.sort is not None:
        pointer = "/" + query.sort.replace("~", "~0").replace("/", "~1")
        text, way = f"nullif(cells->>{escaped(pointer)}, 'NaN')", "DESC" * query.descending
        order = f"try_cast({text} AS DOUBLE) {way} NULLS LAST, {text} {way} NULLS LAST, {order}"
    return f"""SELECT coalesce(step, 0) AS step, rank, number, cells
        FROM {_matching(query, scope)} ORDER BY {order}"""
