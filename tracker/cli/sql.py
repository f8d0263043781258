"""`tracker sql`: query the store."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, TextIO, TypeAlias

import click

from tracker.analysis import phrases
from tracker.cli.runs import report_problems
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.render import terminal
from tracker.store import QueryResult, Store, formats
from tracker.store.user_query import MAX_ROWS

if TYPE_CHECKING:
    from tracker.history.spark import SparkViews
    from tracker.store.parquet_views import ParquetViews

Engine: TypeAlias = "Store | ParquetViews | SparkViews"

_PLANS = (["explain_key", "explain_value"], ["plan"])  # DuckDB's and Spark's answers to EXPLAIN


@click.command("sql")
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    show_default=True,
    help="How to print the rows.",
)
@click.option("--history", metavar="LOCATION", help="Query the runs published there instead.")
@click.option(
    "--spark",
    "master",
    metavar="URL",
    help="Query the published runs, in Spark SQL, on the cluster with this master. They are those "
    "of --history, or else of $TRACKER_HISTORY.",
)
@click.argument("query")
def command(form: str, history: str | None, master: str | None, query: str) -> None:
    """Run a read-only DuckDB QUERY over all runs; - reads it from standard input.

    `SHOW TABLES` lists the views, and `DESCRIBE steps` the columns of one.
    """
    query = _standard_input() if query == "-" else query
    with _engine(history, master) as engine:
        if form == "table":
            _print_table(engine.ask(query, limit=MAX_ROWS))
        else:
            _print_all(form, engine, query)


def _engine(address: str | None, master: str | None) -> contextlib.AbstractContextManager[Engine]:
    if address is None and master is None:
        store = Store(DataFolder.from_environment())
        store.sync()
        report_problems(store)
        return contextlib.nullcontext(store)
    from tracker.cli.history import open_history, warn  # both are slow to import
    from tracker.history.spark import spark_views

    history = open_history(address)
    if master is None:
        return contextlib.nullcontext(history.views(history.newest()))
    return spark_views(master, history.files(history.newest()), warn)


def _print_all(form: str, engine: Engine, query: str) -> None:
    """By way of a file, so that a query that fails late prints no half of a result."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as file:
        engine.stream(query, lambda parts: _write(form, parts, file))
        file.seek(0)
        is_terminal = sys.stdout.isatty()
        while text := file.read(1 << 16):
            sys.stdout.write(phrases.printable(text) if is_terminal else text)


def _standard_input() -> str:
    content = sys.stdin.buffer.read()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise UsageError("the query is neither UTF-8 nor UTF-16 text.") from None


def _write(form: str, parts: Iterator[QueryResult], file: TextIO) -> None:
    file.seek(0)
    file.truncate()
    if form == "json":
        formats.write_json(parts, file)
    else:
        first = next(parts)
        rows = chain(first.rows, chain.from_iterable(part.rows for part in parts))
        formats.write_csv(first.columns, rows, file, ending="\n")


def _print_table(result: QueryResult) -> None:
    if result.columns in _PLANS:
        click.echo(phrases.printable("\n".join(str(row[-1]) for row in result.rows)))
        return
    click.echo(terminal.table(result.columns, result.rows))
    if result.truncated:
        shown = phrases.count(len(result.rows), "row")
        click.echo(f"tracker: these are the first {shown}; --format csv gives all.", err=True)
