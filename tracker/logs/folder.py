"""Where runs and their logs lie in the data folder."""

from __future__ import annotations

import contextlib
import io
import os
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tracker.errors import TrackerError, UsageError
from tracker.logs.chunks import ChunkReader
from tracker.runners.probe.events import ProcessEvent, UpdateEvent
from tracker.runners.probe.log import SUFFIX, Log
from tracker.runners.probe.variables import CUT, DETAIL_WANTED

EDITOR = "editor"  # the role of a log that renames, tags or annotates a run
_MARKS = Path("store", "changed")

# A compressed log's name holds its original size, so that listing a run opens no file.
_COMPRESSED = re.compile(rf"(.+)\.([0-9]+){re.escape(SUFFIX)}\.gz")
_RUN_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+=@-]{0,127}")


def is_run_id(text: str) -> bool:
    return _RUN_ID.fullmatch(text) is not None and text != "latest"


def check_run_id(text: str) -> None:
    if not is_run_id(text):
        raise UsageError(
            f"{text!r} cannot be a run's id: use up to 128 letters, digits, '_', '-' and '.', "
            "starting with a letter or digit."
        )


class LogFile(NamedTuple):
    """Cheap to make: a thousand of them are listed several times a second."""

    name: str  # unique in its run, and never changes
    location: str
    size: int  # bytes of events
    modified: float

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def is_edit(self) -> bool:
        return self.name.startswith(f"{EDITOR}-")

    @property
    def is_compressed(self) -> bool:
        return self.location.endswith(".gz")

    @property
    def compressed_path(self) -> Path:
        return self.path.with_name(f"{self.name}.{self.size}{SUFFIX}.gz")

    def open(self) -> BinaryIO:
        """The events' bytes, even if the log has been compressed since it was listed."""
        if self.is_compressed:
            return io.BufferedReader(ChunkReader(self.path.open("rb"), self.size))
        try:
            return open(self.location, "rb")
        except FileNotFoundError:
            for log in RunFolder(self.path.parent).logs():
                if log.name == self.name and log.is_compressed:
                    return log.open()
            raise


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def files(self) -> Path:
        """Where the script keeps files of its own: `run.dir`."""
        return self.path / "files"

    def logs(self) -> list[LogFile]:
        began = time.time()
        try:
            found = self._scan()
            # A listing can miss both files of a log that is being compressed; the next one cannot.
            if self.path.stat().st_mtime > began - 0.05:
                found |= self._scan()
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [found[name] for name in sorted(found)]

    def _scan(self) -> dict[str, LogFile]:
        found: dict[str, LogFile] = {}
        with os.scandir(self.path) as entries:
            for entry in entries:
                try:
                    if entry.name.endswith(SUFFIX):
                        name, stat = entry.name.removesuffix(SUFFIX), entry.stat()
                        found[name] = LogFile(name, entry.path, stat.st_size, stat.st_mtime)
                    elif match := _COMPRESSED.fullmatch(entry.name):
                        name, size, path = match[1], int(match[2]), entry.path
                        found.setdefault(name, LogFile(name, path, size, entry.stat().st_mtime))
                except FileNotFoundError:
                    continue
        return found

    def cut_logs(self) -> list[str]:
        """The names of the logs that lack their latest events, which could not be written."""
        try:
            names = os.listdir(self.path)
        except OSError:
            return []
        return [name.removesuffix(SUFFIX + CUT) for name in names if name.endswith(SUFFIX + CUT)]

    def takes_no_more(self) -> bool:
        """Whether its file system is full or read-only, so that a writer may be mute."""
        try:
            disk = os.statvfs(self.path)
        except OSError:
            return False
        free = disk.f_bavail if os.geteuid() else disk.f_bfree
        return bool(disk.f_flag & os.ST_RDONLY or (disk.f_blocks and not free))

    def ask_for_detail(self) -> None:
        """Ranks that a budget is thinning record their next steps whole."""
        with contextlib.suppress(OSError):
            (self.path / DETAIL_WANTED).touch()

    def edit(self, update: UpdateEvent) -> None:
        """Change the run's description, in a log of its own."""
        self.mark_changed()
        try:
            log = Log(self.path, ProcessEvent(role=EDITOR))
        except OSError as error:
            raise TrackerError(f"cannot write in {self.path}: {error.strerror}.") from error
        log.write(update)
        log.close()

    def mark_changed(self) -> None:
        """Before adding a log to a run that may have ended: not every sync looks at those."""
        with contextlib.suppress(OSError):  # without a store, there is no one to tell
            self.mark.parent.mkdir(exist_ok=True)
            self.mark.touch()

    @property
    def mark(self) -> Path:
        return self.path.parents[1] / _MARKS / self.id

    def mark_deleted(self) -> None:
        """So that a storage which still has the run does not bring it back."""
        with contextlib.suppress(OSError):  # a full disk must not stop a deletion
            self._tombstone.parent.mkdir(exist_ok=True)
            self._tombstone.touch()

    def was_deleted(self) -> bool:
        return self._tombstone.exists() and not self.logs()

    @property
    def _tombstone(self) -> Path:
        return self.path.parents[1] / "deleted" / self.id


@dataclass(frozen=True)
class DataFolder:
    path: Path

    @classmethod
    def from_environment(cls) -> DataFolder:
        return cls(Path(os.environ.get("TRACKER_DIR") or ".tracker").expanduser().absolute())

    def run(self, run_id: str) -> RunFolder:
        return RunFolder(self.path / "runs" / run_id)

    def runs(self) -> list[RunFolder]:
        return [self.run(name) for name in sorted(self.run_ids())]

    def run_ids(self) -> set[str]:
        try:
            return {name for name in os.listdir(self.path / "runs") if name[0] != "."}
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def marked_runs(self) -> list[str]:
        """See `RunFolder.mark_changed`."""
        try:
            return os.listdir(self.path / _MARKS)
        except OSError:
            return []

    def change_times(self, run_ids: Iterable[str]) -> dict[str, int | None]:
        """When each one's folder last gained or lost a file, in ns; None if that is hidden."""
        times: dict[str, int | None] = dict.fromkeys(run_ids)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            folder = os.open(self.path / "runs", os.O_RDONLY | os.O_DIRECTORY)
            for run_id in times:
                try:
                    times[run_id] = os.stat(run_id, dir_fd=folder).st_mtime_ns
                except OSError:
                    continue
            os.close(folder)
        return times

    def new_run(self, run_id: str | None = None) -> RunFolder:
        """A run's folder, made if need be."""
        run = self.run(run_id or secrets.token_hex(5))
        try:
            if run.path.exists():
                run.mark_changed()
            run.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self.unwritable(error) from error
        return run

    def unwritable(self, error: OSError) -> TrackerError:
        return TrackerError(
            f"cannot write in the data folder {self.path}: {error.strerror}. "
            "Set TRACKER_DIR to a folder that you can write in."
        )
