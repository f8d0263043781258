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
from tracker.store.connection import among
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


def list_files(store: Store, folders: Sequence[RunFolder]) -> list[RunFiles]:
    rows = store.rows(f"SELECT run_id, list(name) AS names FROM files {_of(folders)} GROUP BY ALL")
    copied = {row["run_id"]: row["names"] for row in rows}
    segments = StoreFiles.serving(store.data).segments
    return [_files_of(folder, segments, copied.get(folder.id, ())) for folder in folders]


def _of(folders: Sequence[RunFolder]) -> str:
    return f"WHERE {among('run_id', [folder.id for folder in folders])}"


def _files_of(folder: RunFolder, segments: Path, copied: Sequence[str]) -> RunFiles:
    run_dir = folder.files
    sizes = _sizes(folder.path, *(segments / folder_of(table, folder.id) for table in LARGE_TABLES))
    paths = _sizes(run_dir) if run_dir.is_symlink() else sizes
    saved = (str(path.relative_to(run_dir)) for path in paths if path.is_relative_to(run_dir))
    return RunFiles(folder, sum(sizes.values()), sorted({*saved, *copied}))


def _sizes(*folders: Path) -> dict[Path, int]:
    sizes = {}
    for parent, _, names in chain.from_iterable(map(os.walk, folders)):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                sizes[path] = path.lstat().st_size
    return sizes


def refuse_live(store: Store, folders: Sequence[RunFolder]) -> None:
    if live := store.rows(f"SELECT run_id FROM runs {_of(folders)} AND ended_at IS NULL"):
        raise UsageError(f"run {live[0]['run_id']} is still going; end its job before deleting it.")


def delete(store: Store, folders: Sequence[RunFolder]) -> None:
    store.sync(about=[folder.id for folder in folders])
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
    store.sync(about=[folder.id for folder in folders])
    files, private = StoreFiles.serving(store.data), StoreFiles.private(store.data)
    if private.home != files.home:  # made while the store's lock was held by a suspended process
        shutil.rmtree(private.home, ignore_errors=True)
    if store.is_disk_full:
        # It still holds these runs, and can be derived again once there is room.
        shutil.rmtree(files.folder, ignore_errors=True)
        files.link.unlink(missing_ok=True)
