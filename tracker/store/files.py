"""The store's files: where they are, the rename that commits a change, and users' snapshots."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from tracker.logs.folder import DataFolder

NAME = "tracker.duckdb"
STORAGE_VERSION = "v1.2.0"  # so that users' older DuckDB clients can open the file
BLOCK_SIZE = 16384  # every sync copies the file, and each table takes up at least one block
_UNSUPPORTED = frozenset("?\\")  # DuckDB cannot write a database whose path holds one of these

FileVersion = tuple[int, int, int]


class StoreFiles:
    def __init__(self, home: Path) -> None:
        self.home = home  # the data folder, or what stands in for it
        # What users open: a link to a copy of the state, which they may lock as they like.
        self.link = home / NAME
        self.folder = home / "store"
        self.state = self.folder / "state.duckdb"  # what tracker reads: replaced, never changed
        self.segments = self.folder / "segments"
        self.lock = self.folder / "lock"
        self.scratch = self.folder / "scratch"  # only for the holder of the lock
        self.work = self.scratch / "work.duckdb"  # the next state, until it is committed

    @classmethod
    def serving(cls, data: DataFolder) -> Self:
        """The data folder's own store, or a private one for someone who cannot write there."""
        shared = cls(data.path.resolve())
        needed = (shared.home, shared.folder, shared.lock)
        is_writable = all(os.access(path, os.W_OK) or not os.path.exists(path) for path in needed)
        if is_writable and _UNSUPPORTED.isdisjoint(str(shared.home)):
            return shared
        return cls.private(data)

    @classmethod
    def private(cls, data: DataFolder) -> Self:
        """A store of the same logs in this user's cache."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve()
        return cls(cache / "tracker" / short_hash(bytes(data.path.resolve())))

    def copy_to(self, home: Path) -> Self:
        """A store that goes on from this one. It links to the Parquet files, which never change."""
        copy = type(self)(home)
        copy.folder.mkdir()
        if self.segments.is_dir():
            shutil.copytree(self.segments, copy.segments, copy_function=os.symlink)
        if self.version() is not None:
            shutil.copyfile(self.state, copy.state)
        return copy

    def version(self) -> FileVersion | None:
        """Changes whenever the state does; None without one."""
        try:
            stat = self.state.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return stat.st_ino, stat.st_mtime_ns, stat.st_size

    def begin(self, afresh: bool) -> None:
        self.clear_scratch()
        self.scratch.mkdir()
        if not afresh:
            shutil.copyfile(self.state, self.work)

    def commit(self, work: Path) -> None:
        fsync(work)
        os.replace(work, self.state)

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def is_published(self, generation: str) -> bool:
        if self.link.is_symlink() and self.link.readlink() != self._snapshot(generation):
            return False
        try:
            # The link is made last, so a snapshot that is newer has been written to since.
            written = (self.home / self._snapshot(generation)).stat().st_mtime_ns
            return written <= self.link.lstat().st_mtime_ns
        except OSError:
            return False

    def publish(self, generation: str, keep_recent: bool) -> None:
        """Point the link at a new copy of the state."""
        snapshot = self.home / self._snapshot(generation)
        snapshot.parent.mkdir(parents=True, exist_ok=True)
        fresh = snapshot.with_name("fresh")
        fresh.unlink(missing_ok=True)
        shutil.copyfile(self.state, fresh)
        os.replace(fresh, snapshot)
        try:
            fresh.symlink_to(self._snapshot(generation))
        except OSError:  # a file system without links
            shutil.copyfile(self.state, fresh)
        os.replace(fresh, self.link)
        # A few stay, for whoever has followed the link and not yet opened the file.
        others = [path for path in snapshot.parent.parent.iterdir() if path != snapshot.parent]
        for old in sorted(others)[:-2] if keep_recent else others:
            shutil.rmtree(old, ignore_errors=True)

    def _snapshot(self, generation: str) -> Path:
        return Path("store", "snapshots", generation, NAME)


def fsync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def digest_of_all(digests: Iterable[int]) -> str | None:
    """Of a checkpoint's tensors. Zeros say nothing, and a tied weight may be stored twice."""
    distinct = sorted(set(digests) - {0})
    return short_hash(str(distinct).encode()) if distinct else None
