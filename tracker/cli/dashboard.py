"""`tracker dashboard` and `tracker report`: runs in a browser."""

import os
from pathlib import Path

import click

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.store import Store


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8501,
    show_default=True,
    help="The port; 0 picks a free one.",
)
@click.option(
    "--host",
    metavar="ADDRESS",
    default="127.0.0.1",
    show_default=True,
    help="The IP address to listen on. Any but loopback needs $TRACKER_DASHBOARD_PASSWORD.",
)
def dashboard(port: int, host: str) -> None:
    """Serve the dashboard until Ctrl-C. By default only your account can open it."""
    from tracker.dashboard.server import serve

    serve(host, port)


@click.command("report")
@click.argument("reference", metavar="RUN")
@click.option(
    "--output",
    "-o",
    "given",
    default=".",
    metavar="PATH",
    help="The file to write, or a folder for tracker-report-<id>.html. Default: this folder.",
)
@click.option("--console/--no-console", default=True, help="Include the last lines of output.")
@click.option("--force", is_flag=True, help="Replace a file that exists.")
def write_report(reference: str, given: str, console: bool, force: bool) -> None:
    """Write a run's findings and charts as one HTML file, to attach to a bug report."""
    from tracker.render.report import report

    store = Store(DataFolder.from_environment())
    run_id = store.resolve(reference).id
    output = Path(given)  # which drops the closing slash that names a folder
    if output.is_dir() or os.path.basename(given) in ("", "."):
        # This name is ours, so asking twice brings the report up to date.
        output, force = output / f"tracker-report-{run_id}.html", True
    page = report(store, run_id, console)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("w" if force else "x", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        if output.is_file() and not force:
            raise UsageError(
                f"{output} exists. Give another --output, or --force to replace it."
            ) from error
        raise UsageError(f"cannot write {output}: {error.strerror}.") from error
    click.echo(phrases.printable(f"Wrote {output}."))
