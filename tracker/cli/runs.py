"""`tracker runs`: list the runs."""

from fnmatch import fnmatchcase

import click

from tracker.analysis import phrases
from tracker.analysis.assessment import Status
from tracker.logs.folder import DataFolder
from tracker.render import terminal
from tracker.store import RunRow, Store
from tracker.store.formats import plain

_HEADER = (
    "ID",
    "NAME",
    "PROJECT",
    "STATUS",
    "STARTED (UTC)",
    "RANKS",
    "STEPS",
    "LOSS",
    "FINDINGS",
    "TAGS",
)


@click.command("runs")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@click.option("--name", metavar="PATTERN", help="Only runs with this name; * and ? are wildcards.")
@click.option("--project", help="Only runs of this project.")
@click.option("--group", help="Only runs of this group.")
@click.option("--tag", "tags", multiple=True, help="Only runs with this tag. Repeat to need all.")
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice([status.value for status in Status]),
    help="Only runs in this state. Repeat to allow several.",
)
@click.option("--all", "with_archived", is_flag=True, help="Include archived runs.")
@click.option("-n", "--limit", type=click.IntRange(min=1), help="Only the newest so many.")
@click.option("--history", metavar="LOCATION", help="List the runs published there instead.")
def command(
    as_json: bool,
    name: str | None,
    project: str | None,
    group: str | None,
    tags: tuple[str, ...],
    statuses: tuple[str, ...],
    with_archived: bool,
    limit: int | None,
    history: str | None,
) -> None:
    """List runs, newest first."""
    every, without_any = _stored() if history is None else _published(history)
    runs = [
        run
        for run in every
        if (name in (None, run.name) or fnmatchcase(run.name, name or ""))
        and project in (None, run.project)
        and group in (None, run.group)
        and set(tags) <= set(run.tags)
        and (not statuses or run.status in statuses)
        and (with_archived or not run.archived)
    ][:limit]
    if as_json:
        click.echo(terminal.json_text([plain(vars(run)) for run in runs]))
    elif runs:
        click.echo(terminal.table(_HEADER, map(_line, runs)))
    elif every:
        hidden = not with_archived and any(run.archived for run in every)
        click.echo("No run matches." + (" --all includes archived runs." if hidden else ""))
    else:
        click.echo(without_any)


def _stored() -> tuple[list[RunRow], str]:
    """The runs, and what to say if there is none."""
    store = Store(DataFolder.from_environment())
    store.sync()
    report_problems(store)
    return store.runs(), f"No runs in {store.data.path}. Record one with `tracker run -- COMMAND`."


def _published(address: str) -> tuple[list[RunRow], str]:
    from tracker.cli.history import open_history  # fsspec is slow to import

    history = open_history(address)
    runs = history.views(history.newest()).runs()
    return runs, f"No runs in {history.location}. Add some with `tracker publish`."


def report_problems(store: Store) -> None:
    for run_id, problem in store.problems().items():
        click.echo(phrases.printable(f"tracker: run {run_id} cannot be read: {problem}"), err=True)


def _line(run: RunRow) -> tuple[object, ...]:
    counts = ((run.errors, "error"), (run.warnings, "warning"))
    return (
        run.id,
        run.name,
        run.project,
        run.status,
        run.started_at and f"{run.started_at:%Y-%m-%d %H:%M}",
        run.world_size,
        run.steps,
        run.final_loss,
        ", ".join(phrases.count(number, noun) for number, noun in counts if number),
        ", ".join(run.tags),
    )
