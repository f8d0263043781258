"""`tracker tag`: change what is said about a run."""

import click

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.store import Store


@click.command("tag")
@click.argument("reference", metavar="RUN")
@click.argument("tags", nargs=-1)
@click.option("--remove", multiple=True, metavar="TAG", help="Take this tag off. May be repeated.")
@click.option("--name", help="Rename the run.")
@click.option("--note", help="Set the run's note; an empty one clears it.")
@click.option("--archive/--unarchive", default=None, help="Hide it from lists, or show it again.")
def command(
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
    asked = {
        "add_tags": tags or None,
        "remove_tags": remove or None,
        "name": name,
        "notes": note,
        "archived": archive,
    }
    store = Store(DataFolder.from_environment())
    folder = store.resolve(reference)
    store.assessment(folder.id)  # refuses a run that this version cannot read
    if changes := {key: value for key, value in asked.items() if value is not None}:
        folder.edit(**changes)
        store.sync()
    run = store.run(folder.id)
    state = f"tags {', '.join(run.tags)}" if run.tags else "no tags"
    archived = "; archived" if run.archived else ""
    click.echo(phrases.printable(f"Run {run.name} ({run.id}): {state}{archived}."))
