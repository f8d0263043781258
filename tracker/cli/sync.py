"""`tracker sync`: brings runs from the storage that their nodes ship to."""

import time

import click

from tracker.analysis import phrases
from tracker.errors import TrackerError, UsageError
from tracker.launch.cluster.membership import read_heartbeats
from tracker.launch.cluster.shipping import Spool, fetch
from tracker.launch.options import STORAGE_VARIABLE
from tracker.logs.folder import DataFolder, is_run_id
from tracker.storage import Folder, Storage, open_storage

_FOLLOW_S = 5.0


@click.command("sync")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option(
    "--storage",
    "address",
    metavar="PLACE",
    envvar=STORAGE_VARIABLE,
    show_envvar=True,
    help="The folder or s3://BUCKET/PATH that `tracker run` was given. By default the data folder.",
)
@click.option("--follow", is_flag=True, help="Go on fetching until Ctrl-C.")
def command(ids: tuple[str, ...], address: str | None, follow: bool) -> None:
    """Ship the logs that were left on this machine, and fetch runs into the data folder.

    ID is a run's id or a prefix of it. Without one, every run in the storage is fetched.
    """
    data = DataFolder.from_environment()
    storage = open_storage(address) if address else Folder(str(data.path))
    problems = _ship_what_was_left()
    while True:
        changed, failed = _fetch_runs(storage, data, ids)
        problems += failed
        if not follow:
            break
        for problem in problems:
            click.echo(f"tracker: {phrases.printable(problem)}", err=True)
        problems = []
        time.sleep(_FOLLOW_S)
    if problems:
        raise TrackerError(" ".join(dict.fromkeys(problems)))
    click.echo(f"Fetched news of {phrases.listed(changed, 10)}." if changed else "Nothing is new.")


def _ship_what_was_left() -> list[str]:
    problems = []
    for spool in Spool.left_behind():
        storage = open_storage(spool.address)
        try:
            spool.ship_again(storage)
        except OSError as error:
            problems.append(storage.describe_error(error))
        else:
            click.echo(phrases.printable(f"Shipped the rest of {spool.folder.id}."))
    return problems


def _fetch_runs(
    storage: Storage, data: DataFolder, prefixes: tuple[str, ...]
) -> tuple[list[str], list[str]]:
    """The runs that had news, and what went wrong."""
    try:
        known = sorted(filter(is_run_id, storage.list("runs")))
    except OSError as error:
        return [], [storage.describe_error(error)]
    changed, problems = [], []
    kept = (run_id for run_id in known if not data.run(run_id).was_deleted())
    for run_id in [_match(prefix, known, storage) for prefix in prefixes] or list(kept):
        try:
            if fetch(storage, data.run(run_id), read_heartbeats(storage, run_id).values()):
                changed.append(run_id)
        except OSError as error:
            problems.append(f"run {run_id}: {storage.describe_error(error)}")
    return changed, problems


def _match(prefix: str, known: list[str], storage: Storage) -> str:
    matches = [prefix] if prefix in known else [one for one in known if one.startswith(prefix)]
    if len(matches) != 1:
        found = f"several runs ({phrases.listed(matches)})" if matches else "no run"
        raise UsageError(f"{storage.address} holds {found} whose id starts with {prefix!r}.")
    return matches[0]
