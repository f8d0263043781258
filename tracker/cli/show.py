"""The commands that say what happened in a run: show, findings, status, layout and compare."""

import click

from tracker.analysis.assessment import Assessment
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.render import runs, terminal
from tracker.store import Store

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
    click.echo(render(store.run(run.run_id), run, store.last_metrics(run.run_id)))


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


@click.command()
@click.argument("reference")
@click.argument("candidate")
@click.option(
    "--map",
    "entries",
    multiple=True,
    metavar="[RANK:]NAME=NAME",
    help="Pair a parameter or module of the candidate with one of the reference. May be repeated.",
)
@click.option(
    "--calibration",
    metavar="RUN",
    help="A second correct run; its distance from the reference widens the tolerance.",
)
@click.option(
    "--tolerance",
    type=float,
    help="How far gradients may differ, as a fraction of their norm. Default: by dtype.",
)
@_json_option
def compare(
    reference: str,
    candidate: str,
    entries: tuple[str, ...],
    calibration: str | None,
    tolerance: float | None,
    as_json: bool,
) -> None:
    """Check that CANDIDATE computes what REFERENCE does, whatever their sharding.

    Exits 0 for match, 1 for diverged and 3 for inconclusive.
    """
    from tracker.compare import compare_named
    from tracker.render.comparison import report_text

    mapping = {}
    for entry in entries:
        source, equals, target = entry.partition("=")
        if not equals:
            raise UsageError(f"--map takes CANDIDATE_NAME=REFERENCE_NAME, not {entry!r}.")
        mapping[source.strip()] = target.strip()
    comparison = compare_named(reference, candidate, mapping, calibration, tolerance)
    click.echo(terminal.json_text(comparison.to_json()) if as_json else report_text(comparison))
    raise SystemExit(comparison.verdict.exit_code)
