"""`tracker sql`: query the store."""

import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import chain
from typing import TextIO

import click

from tracker import phrases, terminal
from tracker.cli.runs import report_problems
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.store import Answer, Store, formats

_MOST_IN_A_TABLE = 100_000


@click.command("sql")
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    show_default=True,
    help="How to print the rows.",
)
@click.argument("query")
def command(form: str, query: str) -> None:
    """Run a read-only DuckDB QUERY over all runs; - reads it from standard input.

    `SHOW TABLES` lists the views, and `DESCRIBE steps` the columns of one.
    """
    query = _standard_input() if query == "-" else query
    store = Store(DataFolder.from_environment())
    store.sync()
    report_problems(store)
    if form == "table":
        _print_table(store.ask(query, limit=_MOST_IN_A_TABLE))
        return
    # By way of a file, so that a query that fails late prints no half of an answer.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as file:
        store.stream(query, lambda parts: _write(form, parts, file))
        file.seek(0)
        is_shown = sys.stdout.isatty()
        while text := file.read(1 << 16):
            sys.stdout.write(phrases.printable(text) if is_shown else text)


def _standard_input() -> str:
    content = sys.stdin.buffer.read()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise UsageError("the query is neither UTF-8 nor UTF-16 text.") from None


def _write(form: str, parts: Iterator[Answer], file: TextIO) -> None:
    file.seek(0)
    file.truncate()
    if form == "json":
        formats.write_json(parts, file)
    else:
        first = next(parts)
        rows = chain(first.rows, chain.from_iterable(part.rows for part in parts))
        formats.write_csv(first.columns, rows, file, ending="\n")


def _print_table(answer: Answer) -> None:
    if answer.columns == ["explain_key", "explain_value"]:
        click.echo(phrases.printable("\n".join(plan for _, plan in answer.rows)))
        return
    click.echo(terminal.table(answer.columns, answer.rows))
    if answer.truncated:
        shown = phrases.count(len(answer.rows), "row")
        click.echo(f"tracker: these are the first {shown}; --format csv gives all.", err=True)
