"""`tracker sql`: query the store."""

import io
import sys

import click

from tracker import phrases, terminal
from tracker.cli.runs import report_problems
from tracker.logs.folder import DataFolder
from tracker.store import Store, formats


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
    store = Store(DataFolder.from_environment())
    store.sync()
    report_problems(store)
    answer = store.ask(sys.stdin.read() if query == "-" else query)
    if form == "json":
        click.echo(terminal.json_text(formats.json_rows(answer)))
    elif form == "csv" and not sys.stdout.isatty():
        formats.write_csv(answer.columns, answer.rows, sys.stdout)
    elif form == "csv":
        text = io.StringIO(newline=None)
        formats.write_csv(answer.columns, answer.rows, text)
        click.echo(phrases.printable(text.getvalue()), nl=False)
    elif answer.columns == ["explain_key", "explain_value"]:
        click.echo(phrases.printable("\n".join(plan for _, plan in answer.rows)))
    else:
        click.echo(terminal.table(answer.columns, answer.rows))
