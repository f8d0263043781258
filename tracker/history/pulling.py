"""Brings published runs into a data folder, through the checks that any archive passes."""

from collections.abc import Sequence

from tracker.errors import UsageError
from tracker.history.data_set import History
from tracker.history.version import Version, sizes
from tracker.importers.archives import import_archive
from tracker.importers.source_run import ImportContext, Options
from tracker.importers.transaction import transaction
from tracker.logs.folder import DataFolder
from tracker.store import run_list


def resolve(history: History, references: Sequence[str]) -> dict[str, str]:
    """The published runs that are meant: each one's id and name."""
    newest = history.newest()
    if set(references) <= {version.run_id for version in newest}:
        newest = [version for version in newest if version.run_id in references]
    names = {run.id: run.name for run in history.views(newest).runs()}
    listing = f"tracker runs --history {history.location}"
    ids = (run_list.identify(reference, names, (), listing) for reference in references)
    return {run_id: names[run_id] for run_id in ids}


def pull(history: History, versions: Sequence[Version], data: DataFolder) -> bool:
    """Add what one run's versions hold and the data folder lacks. Whether there was any."""
    changed = False
    for version in versions:
        run = data.run(version.run_id)
        logs = sizes(run.logs())
        if logs and not version.is_same_run(logs):
            raise UsageError(
                f"run {run.id} here and run {run.id} in {history.location} are different runs "
                "with one id. Both are left as they are."
            )
        for part in version.parts_beyond(logs):
            _import(history, version.archives[part], run.id, data)
            changed = True
    return changed


def _import(history: History, name: str, run_id: str, data: DataFolder) -> None:
    context = ImportContext(Options(), history.warn, advance=lambda _: None)
    with transaction(data) as stage, stage.scratch() as scratch:
        archive = scratch / "fetched.zip"
        history.download(name, archive)
        list(import_archive(archive, stage, context, history.storage.url(name), only=run_id))
