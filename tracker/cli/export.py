"""`tracker export`."""

from pathlib import Path

import click

from tracker.analysis import phrases
from tracker.cli.progress import progress_bar
from tracker.errors import UsageError
from tracker.exporters.archive import write_archive
from tracker.exporters.destination import ARCHIVE, SUFFIXES, Destination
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
    from tracker.exporters.views import choose_views, export_views  # pyarrow is slow to import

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
        logs = {run: run.logs() for run in runs}
        size = sum(log.size for own in logs.values() for log in own)
        with (
            destination.drafts([destination.path]) as drafts,
            progress_bar("Exporting", size) as advance,
        ):
            write_archive(logs, drafts / destination.path.name, advance)
    else:
        chosen = choose_views(store.views(), views, destination)
        with progress_bar("Exporting", len(chosen)) as advance:
            rows = export_views(store, runs, chosen, destination, advance)
        done += f": {phrases.count(rows, 'row')} of {phrases.listed([v.name for v in chosen])}"
    click.echo(phrases.printable(f"{done}."))
    if not references:
        for run_id, problem in store.problems().items():
            click.echo(phrases.printable(f"tracker: run {run_id} is left out: {problem}"), err=True)
