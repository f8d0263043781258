"""`tracker pull`."""

import click

from tracker.analysis import phrases
from tracker.cli.history import history_option, open_history, warn
from tracker.errors import TrackerError
from tracker.history.pulling import pull, resolve
from tracker.logs.folder import DataFolder


@click.command("pull")
@click.argument("references", metavar="RUN...", nargs=-1, required=True)
@history_option
def command(references: tuple[str, ...], address: str | None) -> None:
    """Copy published runs into this data folder, whole.

    `tracker runs --history LOCATION` lists them. Pulling again adds only what is new.
    """
    history, data = open_history(address), DataFolder.from_environment()
    names = resolve(history, references)
    listing, exit_code = history.listing(), 0
    for run_id, name in names.items():
        verb = "Updated" if data.run(run_id).path.exists() else "Pulled"
        try:
            changed = pull(history, history.versions(run_id, listing), data)
        except TrackerError as error:
            warn(str(error))
            exit_code = max(exit_code, error.exit_code)
        else:
            said = f"{verb if changed else 'Nothing new in'} {name} ({run_id})."
            click.echo(phrases.printable(said))
    raise click.exceptions.Exit(exit_code)
