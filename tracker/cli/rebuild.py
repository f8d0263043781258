"""`tracker rebuild`: derive the store again."""

import click

from tracker.analysis import phrases
from tracker.cli.runs import report_problems
from tracker.logs.folder import DataFolder
from tracker.store import Store


@click.command("rebuild")
def command() -> None:
    """Derive the store and all findings again from the logs, with today's detectors."""
    store = Store(DataFolder.from_environment())
    store.rebuild()
    report_problems(store)
    click.echo(f"Rebuilt {phrases.count(len(store.runs()), 'run')} from the logs.")
