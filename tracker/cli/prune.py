"""`tracker prune`: reclaim the space of old runs."""

import re
from datetime import UTC, datetime

import click

from tracker.analysis.assessment import Status
from tracker.cli.delete import name_own_files, show_and_delete
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.store import Store, removal

_SECONDS = {"s": 1, "h": 3600, "d": 86_400, "w": 604_800}


@click.command("prune")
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
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def command(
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
    folders = [store.data.run(run.id) for run in chosen]
    if holding := [one for one in folders if not include_files and removal.own_files(one)]:
        click.echo(f"Keeping {len(holding)} with saved files; --include-files deletes those too.")
        name_own_files(holding, "stays")
    if folders := [folder for folder in folders if folder not in holding]:
        show_and_delete(store, folders, yes=yes, dry_run=dry_run)
    else:
        click.echo("Nothing to delete.")


def _seconds(age: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([shdw])", age.strip().lower())
    if not found:
        raise UsageError(f"{age!r} is not an age; give a number and s, h, d or w, such as 30d.")
    return float(found[1]) * _SECONDS[found[2]]
