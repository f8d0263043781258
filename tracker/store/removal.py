"""Deletes runs: the one thing in tracker that removes a log."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Sequence

from tracker.errors import TrackerError, UsageError
from tracker.logs.deleted import mark_deleted
from tracker.logs.folder import RunFolder
from tracker.store.files import StoreFiles
from tracker.store.segments import BULK, folder_of
from tracker.store.store import Store

_DELETED = ".deleted-"


def size(store: Store, folder: RunFolder) -> int:
    """The bytes of a run's folder and of its Parquet files."""
    segments = StoreFiles.serving(store.data).segments
    total = 0
    for top in (folder.path, *(segments / folder_of(table, folder.id) for table in BULK)):
        for parent, _, names in os.walk(top):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    total += os.lstat(os.path.join(parent, name)).st_size
    return total


def own_files(folder: RunFolder) -> list[str]:
    """What the script itself has put in `run.dir`, such as checkpoints."""
    top = folder.path / "files"
    return sorted(str(path.relative_to(top)) for path in top.rglob("*") if not path.is_dir())


def refuse_live(store: Store, folders: Sequence[RunFolder]) -> None:
    live = {run.id for run in store.runs() if run.ended_at is None}
    for folder in folders:
        if folder.id in live:
            raise UsageError(f"run {folder.id} is still going; end its job before deleting it.")


def delete(store: Store, folders: Sequence[RunFolder]) -> None:
    store.sync()
    refuse_live(store, folders)
    runs = store.data.path / "runs"
    try:
        for folder in folders:
            # Hidden first, so that no sync sees half a run.
            folder.path.rename(runs / f"{_DELETED}{secrets.token_hex(8)}")
        # With what an interrupted deletion left behind.
        for hidden in runs.glob(f"{_DELETED}*"):
            if hidden.is_symlink():
                hidden.unlink()
            else:
                shutil.rmtree(hidden)
    except OSError as error:
        raise TrackerError(f"cannot delete {error.filename}: {error.strerror}.") from error
    for folder in folders:
        mark_deleted(folder)
    store.sync()
    files, private = StoreFiles.serving(store.data), StoreFiles.private(store.data)
    if private != files:  # made while the store's lock was held by a suspended process
        shutil.rmtree(private.home, ignore_errors=True)
    if store.is_short_of_room:
        # It still holds these runs, and can be derived again once there is room.
        shutil.rmtree(files.folder, ignore_errors=True)
        files.link.unlink(missing_ok=True)
