"""Deletes runs: the one thing in tracker that removes a log."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from tracker.errors import TrackerError, UsageError
from tracker.logs.folder import RunFolder
from tracker.store.files import StoreFiles
from tracker.store.schema import LARGE_TABLES
from tracker.store.segments import folder_of
from tracker.store.store import Store

_DELETED = ".deleted-"


class RunFiles(NamedTuple):
    """What deleting a run would remove."""

    folder: RunFolder
    bytes: int  # with its Parquet files in the store
    saved: list[str]  # what the script itself has saved or put in `run.dir`, such as checkpoints


def list_files(store: Store, folder: RunFolder) -> RunFiles:
    segments, run_dir = StoreFiles.serving(store.data).segments, folder.files
    sizes = _sizes(folder.path, *(segments / folder_of(table, folder.id) for table in LARGE_TABLES))
    paths = _sizes(run_dir) if run_dir.is_symlink() else sizes
    saved = (str(path.relative_to(run_dir)) for path in paths if path.is_relative_to(run_dir))
    copied = store.rows("SELECT name FROM files WHERE run_id = ?", [folder.id])
    names = {*saved, *(row["name"] for row in copied)}
    return RunFiles(folder, sum(sizes.values()), sorted(names))


def _sizes(*folders: Path) -> dict[Path, int]:
    sizes = {}
    for parent, _, names in chain.from_iterable(map(os.walk, folders)):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                sizes[path] = path.lstat().st_size
    return sizes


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
        folder.mark_deleted()
    store.sync()
    files, private = StoreFiles.serving(store.data), StoreFiles.private(store.data)
    if private.home != files.home:  # made while the store's lock was held by a suspended process
        shutil.rmtree(private.home, ignore_errors=True)
    if store.is_disk_full:
        # It still holds these runs, and can be derived again once there is room.
        shutil.rmtree(files.folder, ignore_errors=True)
        files.link.unlink(missing_ok=True)
