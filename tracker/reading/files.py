"""A run's saved files and logged tables."""

import os
import sys
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from tracker.analysis import phrases
from tracker.reading.errors import ApiError
from tracker.reading.values import column, with_floats
from tracker.runners.probe.instruments.script import media_files
from tracker.store import Store
from tracker.store.logged_media import media_keys
from tracker.store.logged_tables import TableQuery, table_page
from tracker.store.saved_files import SavedFile, media_path, saved_files


class File:
    def __init__(self, saved: SavedFile) -> None:
        self._saved = saved
        self.name, self.size = saved.name, saved.size

    def download(
        self, root: str | os.PathLike[str] = ".", replace: bool = False, exist_ok: bool = False
    ) -> TextIO:
        """Copy it to its name under `root`, and open the copy, as W&B does."""
        target = Path(root, self.name)
        # The run may come from someone else's archive.
        if Path(self.name).is_absolute() or ".." in Path(self.name).parts:
            raise ApiError(f"the name {self.name!r} leads out of {os.fspath(root)}.")
        if self._saved.path is None:
            raise ApiError(f"{self.name} cannot be read: {self._saved.remark}.")
        if replace or not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            # By way of a draft, since the target may be the very file that is read.
            media_files.write(target, self._saved.content())
        elif not exist_ok:
            raise ApiError(f"{target} exists. Pass replace=True or exist_ok=True.")
        return target.open()

    def __repr__(self) -> str:
        return f"<File {self.name} ({phrases.size(self.size)})>"


def list_files(store: Store, run_id: str, names: Collection[str] | None) -> list[File]:
    return [File(one) for one in saved_files(store, run_id) if not names or one.name in names]


def find_file(store: Store, run_id: str, name: str) -> File:
    """One that the script saved, or one whose `path` a row of history gives."""
    if found := list_files(store, run_id, [name]):
        return found[0]
    if (path := media_path(store.data.run(run_id).path, name)) is None:
        raise ApiError(f"run {run_id} has no file {name!r}; `files()` lists them.")
    time = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    return File(SavedFile(name, path.stat().st_size, time, path, is_copy=True))


def read_table(store: Store, run_id: str, key: str, step: int | None) -> pd.DataFrame:
    known = sorted(media_keys(store, run_id).get("table", ()))
    if key not in known:
        raise ApiError(
            f"run {run_id} has no table {key!r}; it has {phrases.listed(known) or 'none'}."
        )
    page = table_page(store, TableQuery(run_id, key, step), 0, sys.maxsize // 4)
    rows = sorted(page.rows, key=lambda row: row.step)
    cells = {name: with_floats([row.cells.get(name) for row in rows]) for name in page.columns}
    places: dict[str, Any] = {
        "_step": [row.step for row in rows],
        "_rank": [row.rank for row in rows],
    }
    return pd.DataFrame({name: column(values) for name, values in (places | cells).items()})
