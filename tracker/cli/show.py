"""The commands that say what happened in a run: show, findings, status and layout."""

import click

from tracker.analysis.assessment import Assessment
from tracker.logs.folder import DataFolder
from tracker.render import runs
from tracker.store import Store, lineage

_json_option = click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")


def _assessment(reference: str) -> tuple[Store, Assessment]:
    store = Store(DataFolder.from_environment())
    return store, store.assessment(store.resolve(reference).id)


@click.command()
@click.argument("reference", metavar="RUN")
@_json_option
def show(reference: str, as_json: bool) -> None:
    """Show a run's description, config, last metrics, coverage and findings."""
    store, run = _assessment(reference)
    render = runs.show_json if as_json else runs.show_text
    metrics, links = store.last_metrics(run.run_id), lineage.of_run(store, run.run_id)
    click.echo(render(store.run(run.run_id), run, metrics, links))


@click.command()
@click.argument("reference", metavar="RUN")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def findings(reference: str, as_json: bool) -> None:
    """Say what went wrong in RUN, root cause first, and what was checked."""
    _, run = _assessment(reference)
    click.echo(runs.findings_json(run) if as_json else runs.findings_text(run))


@click.command()
@click.argument("reference", metavar="RUN")
@_json_option
def status(reference: str, as_json: bool) -> None:
    """Show what every rank of RUN is doing now. With py-spy installed, add native frames."""
    from tracker.launch.status import current_status
    from tracker.render.status import status_json, status_text

    found = current_status(Store(DataFolder.from_environment()).resolve(reference))
    click.echo(status_json(found) if as_json else status_text(found))


@click.command()
@click.argument("reference", metavar="RUN")
@_json_option
def layout(reference: str, as_json: bool) -> None:
    """Show which of RUN's parameters are replicated and which are sharded, and why."""
    _, run = _assessment(reference)
    click.echo(runs.layout_json(run) if as_json else runs.layout_text(run))
