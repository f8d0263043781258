"""`tracker export`."""

from pathlib import Path

import click

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers.destination import ARCHIVE, SUFFIXES, Destination
from tracker.importers.exporter import export_archive, export_views
from tracker.logs.folder import DataFolder
from tracker.store import Store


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
def command(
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
    destination = Destination.choose(output, format, force)
    if views and destination.format == ARCHIVE:
        raise UsageError("an archive holds whole runs, so --view does not apply.")
    store = Store(DataFolder.from_environment())
    store.sync()
    runs = list(dict.fromkeys(map(store.resolve, references))) or [
        store.data.run(run.id) for run in store.runs()
    ]
    if not runs:
        raise UsageError(f"there is nothing to export: {store.data.path} holds no runs.")
    done = f"Exported {phrases.count(len(runs), 'run')} to {destination.path}"
    if destination.format == ARCHIVE:
        export_archive(runs, destination)
    else:
        counts = export_views(store, runs, views, destination)
        done += f": {phrases.count(sum(counts.values()), 'row')} of {phrases.listed(list(counts))}"
    click.echo(phrases.printable(f"{done}."))
    if not references:
        for run_id, problem in store.problems().items():
            click.echo(phrases.printable(f"tracker: run {run_id} is left out: {problem}"), err=True)
