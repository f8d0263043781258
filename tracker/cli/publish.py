"""`tracker publish`."""

import click

from tracker.analysis import phrases
from tracker.cli.history import history_at, history_option, warn
from tracker.cli.runs import report_problems
from tracker.errors import UsageError
from tracker.history.publishing import Publisher
from tracker.logs.folder import DataFolder, RunFolder
from tracker.store import Store


@click.command("publish")
@click.argument("references", metavar="[RUN]...", nargs=-1)
@history_option
@click.option("--project", help="Only runs of this project.")
@click.option("--force", is_flag=True, help="Write runs anew that have not changed.")
def command(
    references: tuple[str, ...], address: str | None, project: str | None, force: bool
) -> None:
    """Add runs, by default all that have ended, to a team's history.

    Publishing again sends only what has changed. Names, tags and notes that others have published
    for these runs arrive here too.
    """
    history = history_at(address)
    if references and project is not None:
        raise UsageError("give runs or --project, not both.")
    store = Store(DataFolder.from_environment())
    runs = list(dict.fromkeys(map(store.resolve, references))) or _ended(store, project)
    publisher, written = Publisher(store, history), set()
    for published in publisher.publish(runs, force):
        verb, run = "Published" if published.new else "Updated", published.run
        if run.id not in written:
            click.echo(phrases.printable(f"{verb} {run.name} ({run.id})."))
        written.add(run.id)
    if same := len({run.id for run in runs} - written - publisher.refusals.keys()):
        click.echo(f"Nothing new in {phrases.count(same, 'run')}.")
    elif not runs:
        click.echo("No run has ended yet.")
    for refusal in publisher.refusals.values():
        warn(refusal)
    if publisher.refusals:
        raise click.exceptions.Exit(UsageError.exit_code)


def _ended(store: Store, project: str | None) -> list[RunFolder]:
    store.sync()
    report_problems(store)
    unreadable = store.problems()
    runs = [
        run for run in store.runs() if project in (None, run.project) and run.id not in unreadable
    ]
    if not runs:
        which = "" if project is None else f" of project {project!r}"
        raise UsageError(f"there is nothing to publish: {store.data.path} holds no runs{which}.")
    if going := [run.name for run in runs if run.ended_at is None]:
        warn(f"still going, and left out: {phrases.listed(going)}.")
    return [store.data.run(run.id) for run in reversed(runs) if run.ended_at]
