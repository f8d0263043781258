"""Runs a user's query, which may read and do nothing else."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import duckdb

from tracker.errors import UsageError
from tracker.store.connection import Connection, utf8
from tracker.store.query_text import with_run_ids, words

READ_ONLY = "the store is read-only: give a query, such as SELECT."
BATCH_ROWS = 10_000
MAX_ROWS = 100_000  # of a result that is not streamed
# PIVOT is several statements to DuckDB, so a query is told by its first word and not by its type.
_READS = re.compile(
    r"(explain (analy[sz]e |\( [^()]* \) )?)?(\( )*"
    r"(select|from|with|values|table|(un)?pivot\w*|show|desc|describe|summarize)\b"
)
# The database refuses every other change by itself; COPY writes a file, even from inside WITH.
_COPIES = re.compile(r"[()] copy ")
_EXCERPT = re.compile(r"(LINE (\d+): )(.*)\n( *)\^")


class QueryError(UsageError):
    def __init__(self, message: str, excerpt: str = "") -> None:
        super().__init__(message)
        self.excerpt = excerpt  # the line at fault, with a caret below it


@dataclass(frozen=True)
class QueryResult:
    columns: list[str]
    rows: list[tuple[Any, ...]]
    truncated: bool = False
    types: tuple[str, ...] = ()  # DuckDB's name for each column's; JSON values are their text


def checked(connection: Connection, query: str) -> str:
    """The query to run, if it is one statement that only reads."""
    query = utf8(query).decode()
    statements = connection.extract_statements(query)
    if not statements:
        raise UsageError("the query is empty.")
    for statement in statements:
        tokens = words(statement.query)
        if not _READS.match(tokens) or _COPIES.search(tokens):
            raise UsageError(READ_ONLY)
    if len(statements) > 1:
        raise UsageError("give one query at a time.")
    return with_run_ids(connection, query)


def batches(connection: Connection, query: str, size: int = BATCH_ROWS) -> Iterator[QueryResult]:
    """The result in parts, at least one, so that a large one need not fit in memory."""
    result = connection.execute(checked(connection, query))
    names = [column[0] for column in result.description]
    types = tuple(str(column[1]) for column in result.description)
    yield QueryResult(names, result.fetchmany(size), types=types)
    while rows := result.fetchmany(size):
        yield QueryResult(names, rows, types=types)


def fetch(connection: Connection, query: str, limit: int) -> QueryResult:
    result = next(batches(connection, query, limit + 1))
    return replace(result, rows=result.rows[:limit], truncated=len(result.rows) > limit)


@contextlib.contextmanager
def explain_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        raise _query_error(error) from None


def _query_error(error: duckdb.Error) -> QueryError:
    """DuckDB's message in one line, which ends with the place that it points to."""
    message, _, excerpt = str(error).partition("\n\nLINE ")
    summary, excerpt = " ".join(message.split()), excerpt and f"LINE {excerpt}"
    if found := _EXCERPT.match(excerpt):
        label, line, text, indent = found.groups()
        offset = len(indent) - len(label)
        # DuckDB cuts a long line, and then the words say more than a count of characters.
        is_cut = text.startswith("...")
        summary += f" (line {line}, {f'at {text[offset:]}' if is_cut else f'column {offset + 1}'})"
    return QueryError(f"the query failed: {summary}", excerpt)
