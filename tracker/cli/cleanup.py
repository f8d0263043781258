"""`tracker delete`, `prune` and `rebuild`: look after the data folder."""

import re
import sys
from datetime import UTC, datetime

import click

from tracker.analysis import phrases
from tracker.analysis.assessment import Status
from tracker.cli.runs import report_problems
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.render import terminal
from tracker.store import Store, deletion
from tracker.store.deletion import RunFiles

_SECONDS = {"s": 1, "h": 3600, "d": 86_400, "w": 604_800}
_yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask.")


@click.command()
@click.argument("references", metavar="RUN...", nargs=-1, required=True)
@_yes_option
def delete(references: tuple[str, ...], yes: bool) -> None:
    """Delete runs, with their logs. A run that is still going is refused."""
    store = Store(DataFolder.from_environment())
    folders = list(dict.fromkeys(map(store.resolve, references)))
    deletion.refuse_live(store, folders)
    _show_and_delete(store, deletion.list_files(store, folders), yes=yes)


@click.command()
@click.option(
    "--older-than",
    "age",
    required=True,
    metavar="AGE",
    help="How long ago a run must have ended, such as 12h, 30d or 8w.",
)
@click.option("--project", help="Only runs of this project.")
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice([status.value for status in Status if status is not Status.RUNNING]),
    help="Only runs in this state. Repeat to allow several.",
)
@click.option("--archived", is_flag=True, help="Only archived runs.")
@click.option("--include-tagged", is_flag=True, help="Also runs with a tag or a note.")
@click.option(
    "--include-files", is_flag=True, help="Also runs whose script saved files in run.dir."
)
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
@_yes_option
def prune(
    age: str,
    project: str | None,
    statuses: tuple[str, ...],
    archived: bool,
    include_tagged: bool,
    include_files: bool,
    dry_run: bool,
    yes: bool,
) -> None:
    """Delete runs that ended long ago, with their logs.

    Those with a tag, a note or files of the script's own are kept.
    """
    seconds, now = _seconds(age), datetime.now(UTC)
    store = Store(DataFolder.from_environment())
    store.sync()
    unreadable = store.problems()
    old = [
        run
        for run in store.runs()
        if run.ended_at
        and (now - run.ended_at).total_seconds() >= seconds
        and run.id not in unreadable
        and project in (None, run.project)
        and (not statuses or run.status in statuses)
        and (run.archived or not archived)
    ]
    chosen = [run for run in old if include_tagged or not (run.tags or run.notes)]
    if kept := len(old) - len(chosen):
        click.echo(f"Keeping {kept} with a tag or a note; --include-tagged deletes those too.")
    runs = deletion.list_files(store, [store.data.run(run.id) for run in chosen])
    if not include_files and (saved := [run for run in runs if run.saved]):
        click.echo(f"Keeping {len(saved)} with saved files; --include-files deletes those too.")
        _list_saved_files(saved, "stays")
        runs = [run for run in runs if not run.saved]
    if runs:
        _show_and_delete(store, runs, yes=yes, dry_run=dry_run)
    else:
        click.echo("Nothing to delete.")


@click.command()
def rebuild() -> None:
    """Derive the store and all findings again from the logs, with today's detectors."""
    store = Store(DataFolder.from_environment())
    store.rebuild()
    report_problems(store)
    click.echo(f"Rebuilt {phrases.count(len(store.entries()), 'run')} from the logs.")


def _seconds(age: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([shdw])", age.strip().lower())
    if not found:
        raise UsageError(f"{age!r} is not an age; give a number and s, h, d or w, such as 30d.")
    return float(found[1]) * _SECONDS[found[2]]


def _show_and_delete(store: Store, runs: list[RunFiles], yes: bool, dry_run: bool = False) -> None:
    names = {run.id: run.name for run in store.entries()}
    rows = [(run.folder.id, names.get(run.folder.id), _megabytes(run.bytes)) for run in runs]
    click.echo(terminal.table(("ID", "NAME", "SIZE"), rows))
    _list_saved_files(runs, "goes too")
    what = f"{phrases.count(len(runs), 'run')} ({_megabytes(sum(run.bytes for run in runs))})"
    if dry_run:
        click.echo(f"Would delete {what}.")
        return
    if not yes and not _confirmed(f"Delete {what} for good?"):
        raise UsageError("nothing was deleted; --yes deletes without asking.")
    deletion.delete(store, [run.folder for run in runs])
    click.echo(f"Deleted {what}.")


def _list_saved_files(runs: list[RunFiles], fate: str) -> None:
    for run in runs:
        if run.saved:
            line = f"What the script of {run.folder.id} saved {fate}"
            click.echo(phrases.printable(f"{line}: {phrases.listed(run.saved)}."))


def _confirmed(question: str) -> bool:
    try:
        return sys.stdin is not None and click.confirm(question)
    except click.Abort:
        click.echo()
        return False


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
