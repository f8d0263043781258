"""A run's files: the copies that it keeps, and what lies in its `run.dir`."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from tracker.api.file_copies import masked_blocks
from tracker.runners.probe.instruments.script.media_files import NAME
from tracker.store.connection import utf8
from tracker.store.store import Store


@dataclass(frozen=True)
class SavedFile:
    name: str
    size: int
    time: datetime
    path: Path | None  # None if its copy is missing, or has not arrived whole
    is_copy: bool  # only a copy travels with the run
    masked: bool = False

    @property
    def remark(self) -> str:
        if self.path is None:
            return "its copy is missing or incomplete"
        return "secrets masked" if self.masked else "" if self.is_copy else "only in run.dir"

    def content(self) -> Iterator[bytes]:
        """Secrets are masked, since no copy has been made of some files."""
        assert self.path is not None
        with self.path.open("rb") as file:
            if self.is_copy:
                yield from iter(lambda: file.read(1 << 20), b"")
            else:
                yield from (block for block, _ in masked_blocks(file, self.name))


def media_path(run_folder: Path, file: object) -> Path | None:
    """A log can come from someone else's archive, so its paths are not followed out of the run."""
    path = run_folder / file if isinstance(file, str) and NAME.fullmatch(file) else None
    return path if path and path.is_file() and not path.is_symlink() else None


def saved_files(store: Store, run_id: str) -> list[SavedFile]:
    """By name."""
    folder, files = store.data.run(run_id), {}
    for row in store.rows("FROM files WHERE run_id = ?", [run_id]):
        path = media_path(folder.path, row["file"])
        whole = path if path and path.stat().st_size == row["bytes"] else None
        time, size = row["time"].replace(tzinfo=UTC), row["bytes"] or 0
        files[row["name"]] = SavedFile(row["name"], size, time, whole, True, row["masked"])
    for own in _in_run_dir(folder.files):
        copy = files.get(own.name)
        if copy is None or copy.path is None or copy.time.timestamp() + 1e-3 < own.time.timestamp():
            files[own.name] = own
    return [files[name] for name in sorted(files)]


def _in_run_dir(folder: Path) -> Iterator[SavedFile]:
    """Links are left out: whoever may open the dashboard may not read what they lead to."""
    for parent, _, names in () if folder.is_symlink() else os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    name = utf8(str(path.relative_to(folder))).decode()
                    time = datetime.fromtimestamp(status.st_mtime, UTC)
                    yield SavedFile(name, status.st_size, time, path, is_copy=False)
