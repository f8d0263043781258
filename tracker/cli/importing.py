"""`tracker import`."""

import io
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import click

from tracker.analysis import phrases
from tracker.cli.progress import progress_bar
from tracker.errors import UsageError
from tracker.importers.source_run import Options
from tracker.importers.transaction import ImportedRun
from tracker.logs.folder import DataFolder
from tracker.render import terminal
from tracker.runners.probe.masking import mask


def _delimiter(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    value = "\t" if value in ("tab", "\\t") else value
    if value is not None and (len(value) != 1 or value in '"\r\n'):
        raise click.BadParameter("give one character, or `tab`.")
    return value


def _encoding(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    try:
        return value and io.TextIOWrapper(io.BytesIO(), value).encoding
    except LookupError as error:
        raise click.BadParameter(f"{value} is not a text encoding.") from error


def _path(text: str) -> Path:
    """MLflow's users know their store by its tracking URI."""
    if text.startswith("sqlite:///"):
        return Path(text.removeprefix("sqlite:///"))
    if text.startswith("file:"):
        return Path(unquote(urlsplit(text).path))
    if re.match(r"[a-z][a-z0-9+]+://", text):
        raise UsageError(
            f"{mask(text)} is not on this machine. Copy its files here, and import those."
        )
    return Path(text)


@click.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=_path)
@click.option("--name", help="The run's name, in place of the one in the source.")
@click.option("--project", help="Put the runs in this project.")
@click.option("--tag", "tags", multiple=True, help="Tag the runs. May be repeated.")
@click.option("--step-column", metavar="NAME", help="The column of a table that counts steps.")
@click.option("--delimiter", metavar="CHARACTER", callback=_delimiter, help="Between CSV cells.")
@click.option(
    "--decimal", type=click.Choice([".", ","]), help="The decimal mark in 1,234 or 1.234."
)
@click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="How to read 01/02/2024.")
@click.option("--encoding", callback=_encoding, help="Of a table that is not UTF-8 or UTF-16.")
@click.option("--json", "as_json", is_flag=True, help="Print the runs as JSON.")
def command(paths: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Import runs from TensorBoard, MLflow, CSV, JSON lines or an archive.

    PATH is a file, or a folder to search. Importing it again adds only what is new. The options
    for tables are needed only where a file can be read in two ways.
    """
    # Slow to import, and `tracker --help` loads this module.
    from tracker.importers.discovery import find
    from tracker.importers.importer import import_sources

    data = DataFolder.from_environment()
    sources = [source for path in paths for source in find(path, data.path)]
    with progress_bar("Importing", sum(source.size for source in sources)) as advance:
        outcome = import_sources(sources, data, Options(**options), advance)
    if as_json:
        click.echo(terminal.json_text([_json(run) for run in outcome.runs]))
    else:
        for run in outcome.runs:
            click.echo(_line(run))
    for message in (*dict.fromkeys(outcome.notes), *outcome.refusals):
        click.echo(f"tracker: {phrases.printable(message)}", err=True)
    if outcome.refusals:
        raise click.exceptions.Exit(UsageError.exit_code)
    if not outcome.runs:
        raise UsageError(f"found no run in {phrases.listed([str(path) for path in paths])}.")


def _json(run: ImportedRun) -> dict[str, Any]:
    return {"id": run.run_id, "name": run.name, "new": run.new, "changed": run.changed}


def _line(run: ImportedRun) -> str:
    which = f"{phrases.printable(run.name)} ({run.run_id})"
    if run.new:
        return f"Imported {which}: {phrases.count(run.added, run.unit)}."
    if run.added:
        return f"Updated {which}: {phrases.count(run.added, f'new {run.unit}')}."
    return f"Updated {which}." if run.changed else f"Nothing new in {which}."
