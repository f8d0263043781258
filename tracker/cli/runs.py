"""`tracker runs` and `tracker tag`: list runs, and label them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import click

from tracker.analysis import phrases
from tracker.analysis.assessment import Status
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.render.runs import runs_json, runs_text
from tracker.runners.probe.events import UpdateEvent
from tracker.store import Store
from tracker.store.run_list import unreadable


@click.command("runs")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@click.option("--name", metavar="PATTERN", help="Only runs with this name; * and ? are wildcards.")
@click.option("--project", help="Only runs of this project.")
@click.option("--group", help="Only runs of this group.")
@click.option(
    "--tag", "tags", multiple=True, help="Only runs with this tag. Repeat to require several."
)
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice([status.value for status in Status]),
    help="Only runs in this state. Repeat to allow several.",
)
@click.option("--all", "with_archived", is_flag=True, help="Include archived runs.")
@click.option("-n", "--limit", type=click.IntRange(min=1), help="List at most this many.")
@click.option("--history", metavar="LOCATION", help="List the runs that were published there.")
def list_runs(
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
    every: Sequence[Any]
    if history is None:
        store = Store(DataFolder.from_environment())
        store.sync()
        report_problems(store)
        every = store.runs() if as_json else store.entries()
        if_empty = f"No runs in {store.data.path}. Record one with `tracker run -- COMMAND`."
    else:
        from tracker.cli.history import open_history  # slow to import

        shared = open_history(history)
        every = shared.views(shared.newest()).runs()
        if_empty = f"No runs in {shared.location}. Add some with `tracker publish`."
    runs: list[Any] = [
        run
        for run in every
        if (name in (None, run.name) or fnmatchcase(run.name, name or ""))
        and project in (None, run.project)
        and group in (None, run.group)
        and (not tags or set(tags) <= set(run.tags))
        and (not statuses or run.status in statuses)
        and (with_archived or not run.archived)
    ][:limit]
    if as_json:
        click.echo(runs_json(runs))
    elif runs:
        click.echo(runs_text(runs))
    elif every:
        hidden = not with_archived and any(run.archived for run in every)
        click.echo("No run matches." + (" --all includes archived runs." if hidden else ""))
    else:
        click.echo(if_empty)


def report_problems(store: Store) -> None:
    for run_id, problem in store.problems().items():
        click.echo(phrases.printable(f"tracker: {unreadable(run_id, problem)}"), err=True)


@click.command("tag")
@click.argument("reference", metavar="RUN")
@click.argument("tags", nargs=-1)
@click.option("--remove", multiple=True, metavar="TAG", help="Remove this tag. May be repeated.")
@click.option("--name", help="Rename the run.")
@click.option("--note", help="Set the run's note; an empty one clears it.")
@click.option("--archive/--unarchive", default=None, help="Hide it from lists, or show it again.")
def tag(
    reference: str,
    tags: tuple[str, ...],
    remove: tuple[str, ...],
    name: str | None,
    note: str | None,
    archive: bool | None,
) -> None:
    """Add TAGS to a run, or remove tags, rename, annotate or archive it."""
    if any(text is not None and not text.strip() for text in (name, *tags)):
        raise UsageError("a name or a tag cannot be empty.")
    store = Store(DataFolder.from_environment())
    folder = store.resolve(reference)
    store.assessment(folder.id)  # refuses a run that this version cannot read
    update = UpdateEvent(add_tags=tags, remove_tags=remove, name=name, archived=archive)
    if note is not None:
        update.notes = note
    if update != UpdateEvent():
        folder.edit(update)
        store.sync(about=[folder.id])
    run = store.run(folder.id)
    state = f"tags {', '.join(run.tags)}" if run.tags else "no tags"
    archived = "; archived" if run.archived else ""
    click.echo(phrases.printable(f"Run {run.name} ({run.id}): {state}{archived}."))
