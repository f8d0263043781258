"""What the commands that reach a history share."""

import os

import click

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.history.data_set import History
from tracker.history.location import Location

VARIABLE = "TRACKER_HISTORY"

history_option = click.option(
    "--history",
    "address",
    metavar="LOCATION",
    help=f"A shared folder, or a URL such as s3://bucket/history. By default ${VARIABLE}.",
)


def history_at(address: str | None) -> History:
    address = os.environ.get(VARIABLE, "") if address is None else address
    if not address.strip():
        raise UsageError(f"say where the history is, with --history or in ${VARIABLE}.")
    return History(Location(address), warn)


def open_history(address: str | None) -> History:
    """One that exists."""
    history = history_at(address)
    history.check()
    return history


def warn(message: str) -> None:
    click.echo(f"tracker: {phrases.printable(message)}", err=True)
