"""`tracker publish` and `tracker pull`: share runs through a team's history."""

import os

import click

from tracker.analysis import phrases
from tracker.errors import TrackerError, UsageError
from tracker.history.data_set import History
from tracker.logs.folder import DataFolder, RunFolder
from tracker.store import Store, run_list

VARIABLE = "TRACKER_HISTORY"

_history_option = click.option(
    "--history",
    "address",
    metavar="LOCATION",
    help=f"A shared folder, or a URL such as s3://bucket/history. By default ${VARIABLE}.",
)


@click.command()
@click.argument("references", metavar="[RUN]...", nargs=-1)
@_history_option
@click.option("--project", help="Only runs of this project.")
@click.option("--force", is_flag=True, help="Write runs anew that have not changed.")
def publish(
    references: tuple[str, ...], address: str | None, project: str | None, force: bool
) -> None:
    """Add runs, by default all that have ended, to a team's history.

    Publishing again sends only what has changed. Names, tags and notes that others have published
    for these runs arrive here too.
    """
    from tracker.history.publishing import Publisher  # pyarrow is slow to import

    history = _history_at(address)
    if references and project is not None:
        raise UsageError("give runs or --project, not both.")
    store = Store(DataFolder.from_environment())
    runs = list(dict.fromkeys(map(store.resolve, references))) or _ended(store, project)
    publisher, written = Publisher(store, history), set()
    for run, is_new in publisher.publish(runs, force):
        verb = "Published" if is_new else "Updated"
        if run.id not in written:
            click.echo(phrases.printable(f"{verb} {run.name} ({run.id})."))
        written.add(run.id)
    if unchanged := len({run.id for run in runs} - written - publisher.errors.keys()):
        click.echo(f"Nothing new in {phrases.count(unchanged, 'run')}.")
    elif not runs:
        click.echo("No run has ended yet.")
    for error in publisher.errors.values():
        warn(error)
    if publisher.errors:
        raise click.exceptions.Exit(UsageError.exit_code)


def _ended(store: Store, project: str | None) -> list[RunFolder]:
    store.sync()
    unreadable = store.problems()
    for run_id, problem in unreadable.items():
        warn(run_list.unreadable(run_id, problem))
    runs = [
        run for run in store.runs() if project in (None, run.project) and run.id not in unreadable
    ]
    if not runs:
        which = "" if project is None else f" of project {project!r}"
        raise UsageError(f"there is nothing to publish: {store.data.path} holds no runs{which}.")
    if going := [run.name for run in runs if run.ended_at is None]:
        warn(f"still going, and left out: {phrases.listed(going)}.")
    return [store.data.run(run.id) for run in reversed(runs) if run.ended_at]


@click.command()
@click.argument("references", metavar="RUN...", nargs=-1, required=True)
@_history_option
def pull(references: tuple[str, ...], address: str | None) -> None:
    """Copy published runs into this data folder, whole.

    `tracker runs --history LOCATION` lists them. Pulling again adds only what is new.
    """
    from tracker.history import pulling  # the importers are slow to import

    history, data = open_history(address), DataFolder.from_environment()
    names = pulling.resolve(history, references)
    listing, exit_code = history.listing(), 0
    for run_id, name in names.items():
        verb = "Updated" if data.run(run_id).path.exists() else "Pulled"
        try:
            changed = pulling.pull(history, history.versions(run_id, listing), data)
        except TrackerError as error:
            warn(str(error))
            exit_code = max(exit_code, error.exit_code)
        else:
            line = f"{verb if changed else 'Nothing new in'} {name} ({run_id})."
            click.echo(phrases.printable(line))
    raise click.exceptions.Exit(exit_code)


def _history_at(address: str | None) -> History:
    address = os.environ.get(VARIABLE, "") if address is None else address
    if not address.strip():
        raise UsageError(f"say where the history is, with --history or in ${VARIABLE}.")
    return History(address, warn)


def open_history(address: str | None) -> History:
    """One that exists."""
    history = _history_at(address)
    history.check()
    return history


def warn(message: str) -> None:
    click.echo(f"tracker: {phrases.printable(message)}", err=True)
