"""Runs a user's query, which may read and do nothing else."""

import re
from dataclasses import dataclass
from typing import Any

import duckdb

from tracker.errors import UsageError
from tracker.store.connection import Connection, utf8


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    rows: list[tuple[Any, ...]]
    truncated: bool = False
    types: tuple[str, ...] = ()  # DuckDB's name for each column's; JSON values are their text


def checked(connection: Connection, query: str) -> str:
    """The query, if it is one statement that only reads."""
    query = utf8(query).decode()
    explained = re.sub(r"(?is)^\s*explain\s+(analy[sz]e\s+)?", "", query)
    statements = connection.extract_statements(explained)
    if not statements:
        raise UsageError("the query is empty.")
    kinds = [statement.type for statement in statements]
    if any(kind != duckdb.StatementType.SELECT for kind in kinds):
        raise UsageError("the store is read-only: give a query, such as SELECT.")
    if len(kinds) > 1:
        raise UsageError("give one query at a time.")
    return query


def answer(connection: Connection, query: str, limit: int | None) -> Answer:
    result = connection.execute(checked(connection, query))
    names = [column[0] for column in result.description]
    types = tuple(str(column[1]) for column in result.description)
    rows = result.fetchall() if limit is None else result.fetchmany(limit + 1)
    return Answer(names, rows[:limit], limit is not None and len(rows) > limit, types)


def refusal(error: duckdb.Error) -> UsageError:
    """DuckDB's message without the lines that repeat the query."""
    message = " ".join(str(error).split("\n\nLINE ")[0].split())
    return UsageError(f"the query failed: {message}")
