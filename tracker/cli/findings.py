"""`tracker findings`."""

import click

from tracker.logs.folder import DataFolder
from tracker.render import terminal
from tracker.store import Store


@click.command()
@click.argument("run")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def command(run: str, as_json: bool) -> None:
    """Say what went wrong in RUN, root cause first, and what was checked."""
    store = Store(DataFolder.from_environment())
    assessment = store.assessment(store.resolve(run).id)
    if as_json:
        click.echo(terminal.json_text([finding.to_json() for finding in assessment.findings]))
        return
    for finding in assessment.findings:
        click.echo(terminal.finding_text(finding, assessment.members) + "\n")
    click.echo(terminal.summary_text(assessment))
