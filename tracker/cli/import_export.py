"""`tracker import` and `tracker export`. What is slow to load is imported where it is used."""

import contextlib
import io
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import click

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.exporters.archive import write_archive
from tracker.exporters.destination import ARCHIVE, SUFFIXES, Destination, staging_folder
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
def import_command(paths: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Import runs from W&B, TensorBoard, MLflow, CSV, JSON lines or an archive.

    PATH is a file, or a folder to search. Importing it again adds only what is new. The options
    for tables are needed only where a file can be read in two ways.
    """
    from tracker.importers.discovery import find, joined
    from tracker.importers.importer import import_sources

    data = DataFolder.from_environment()
    sources = joined([source for path in paths for source in find(path, data.path)])
    with _progress_bar("Importing", sum(source.size for source in sources)) as advance:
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


@click.command("export")
@click.argument("references", metavar="[RUN]...", nargs=-1)
@click.option(
    "--format",
    type=click.Choice(list(SUFFIXES)),
    help="By default what --output ends in, or else parquet.",
)
@click.option(
    "--output",
    "-o",
    type=Path,
    metavar="PATH",
    help="A folder, or a .parquet, .csv or .zip file. By default a new tracker-export here.",
)
@click.option(
    "--view", "views", multiple=True, metavar="NAME", help="Only this view. May be repeated."
)
@click.option("--force", is_flag=True, help="Replace files that exist.")
def export_command(
    references: tuple[str, ...],
    format: str | None,
    output: Path | None,
    views: tuple[str, ...],
    force: bool,
) -> None:
    """Write runs, by default all, as Parquet, CSV or an archive.

    A folder gets a file for each SQL view, and a single file holds the metrics. An archive holds
    whole runs, for `tracker import` to bring into another data folder.
    """
    from tracker.exporters.views import choose_views, export_views
    from tracker.store import Store

    destination = Destination.choose(output, format, force)
    if views and destination.format == ARCHIVE:
        raise UsageError("an archive holds whole runs, so --view does not apply.")
    store = Store(DataFolder.from_environment())
    if not references:
        store.sync()
    named = list(dict.fromkeys(map(store.resolve, references)))
    runs = named or [store.data.run(run.id) for run in store.entries()]
    if not runs:
        raise UsageError(f"there is nothing to export: {store.data.path} holds no runs.")
    done = f"Exported {phrases.count(len(runs), 'run')} to {destination.path}"
    if destination.format == ARCHIVE:
        logs = {run: run.logs() for run in runs}
        size = sum(log.size for own in logs.values() for log in own)
        with (
            staging_folder([destination.path], destination.overwrite) as drafts,
            _progress_bar("Exporting", size) as advance,
        ):
            write_archive(logs, drafts / destination.path.name, advance)
    else:
        chosen = choose_views(views, destination)
        with _progress_bar("Exporting", len(chosen)) as advance:
            rows = export_views(store, runs, chosen, destination, advance)
        done += f": {phrases.count(rows, 'row')} of {phrases.listed([v.name for v in chosen])}"
    click.echo(phrases.printable(f"{done}."))
    if not references:
        for run_id, problem in store.problems().items():
            click.echo(phrases.printable(f"tracker: run {run_id} is left out: {problem}"), err=True)


@contextlib.contextmanager
def _progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shown where there is a terminal. Gives the function to call with each amount done."""
    with click.progressbar(
        length=total,
        label=label,
        file=sys.stderr,
        hidden=not sys.stderr.isatty(),
        update_min_steps=total // 200 + 1,
    ) as bar:
        yield bar.update
        bar.finish()
        bar.pos = total
        bar.render_progress()
