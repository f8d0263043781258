"""Where runs and their logs lie in the data folder."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tracker.errors import TrackerError
from tracker.runners.probe.log import SUFFIX, Log

EDITOR = "editor"  # the role of a log that renames, tags or annotates a run


@dataclass(frozen=True)
class LogFile:
    name: str  # unique in its run, and never changes
    path: Path
    size: int  # bytes of events
    modified: float

    @property
    def is_edit(self) -> bool:
        return self.name.startswith(f"{EDITOR}-")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    def logs(self) -> list[LogFile]:
        found = []
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    if entry.name.endswith(SUFFIX):
                        stat = entry.stat()
                        name = entry.name.removesuffix(SUFFIX)
                        found.append(LogFile(name, Path(entry), stat.st_size, stat.st_mtime))
        except FileNotFoundError:
            return []
        return sorted(found, key=lambda log: log.name)

    def edit(self, **changes: Any) -> None:
        """Change the run's description: one `update` event in a log of its own."""
        try:
            log = Log(self.path, EDITOR)
        except OSError as error:
            raise TrackerError(f"cannot write in {self.path}: {error.strerror}.") from error
        log.write("update", changes)
        log.close()


@dataclass(frozen=True)
class DataFolder:
    path: Path

    @classmethod
    def from_environment(cls) -> Self:
        return cls(Path(os.environ.get("TRACKER_DIR") or ".tracker").expanduser().absolute())

    def run(self, run_id: str) -> RunFolder:
        return RunFolder(self.path / "runs" / run_id)

    def runs(self) -> list[RunFolder]:
        try:
            names = sorted(os.listdir(self.path / "runs"))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [self.run(name) for name in names if not name.startswith(".")]

    def new_run(self, run_id: str | None = None) -> RunFolder:
        """A run's folder, made if need be."""
        run = self.run(run_id or secrets.token_hex(5))
        try:
            run.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TrackerError(
                f"cannot write in the data folder {self.path}: {error.strerror}. "
                "Set TRACKER_DIR to a folder that you can write in."
            ) from error
        return run
