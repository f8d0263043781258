"""`tracker delete`: remove runs for good."""

import sys

import click

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder, RunFolder
from tracker.render import terminal
from tracker.store import Store, removal


@click.command("delete")
@click.argument("references", metavar="RUN...", nargs=-1, required=True)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def command(references: tuple[str, ...], yes: bool) -> None:
    """Delete runs, with their logs. A run that is still going is refused."""
    store = Store(DataFolder.from_environment())
    folders = list(dict.fromkeys(store.resolve(reference) for reference in references))
    removal.refuse_live(store, folders)
    show_and_delete(store, folders, yes=yes)


def show_and_delete(
    store: Store, folders: list[RunFolder], *, yes: bool, dry_run: bool = False
) -> None:
    names = {run.id: run.name for run in store.runs()}
    sizes = {folder.id: removal.size(store, folder) for folder in folders}
    rows = [(run_id, names.get(run_id), _megabytes(size)) for run_id, size in sizes.items()]
    click.echo(terminal.table(("ID", "NAME", "SIZE"), rows))
    name_own_files(folders, "goes too")
    what = f"{phrases.count(len(folders), 'run')} ({_megabytes(sum(sizes.values()))})"
    if dry_run:
        click.echo(f"Would delete {what}.")
        return
    if not yes and not _confirmed(f"Delete {what} for good?"):
        raise UsageError("nothing was deleted; --yes deletes without asking.")
    removal.delete(store, folders)
    click.echo(f"Deleted {what}.")


def name_own_files(folders: list[RunFolder], fate: str) -> None:
    for folder in folders:
        if names := removal.own_files(folder):
            line = (
                f"What the script saved in run.dir of {folder.id} {fate}: {phrases.listed(names)}."
            )
            click.echo(phrases.printable(line))


def _confirmed(question: str) -> bool:
    try:
        return sys.stdin is not None and click.confirm(question)
    except click.Abort:
        click.echo()
        return False


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
