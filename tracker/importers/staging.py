"""Builds an import out of sight, so that a failure or a kill leaves no half run."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tracker.errors import TrackerError
from tracker.logs.folder import DataFolder, RunFolder

_STAGE = ".import"  # under runs/, where a name that starts with a dot is not a run


class Staging:
    def __init__(self, data: DataFolder, path: Path) -> None:
        self.data = data
        self._path = path

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._path) as folder:
            yield Path(folder)

    def publish(self, staged: RunFolder) -> None:
        """Make `staged` a run, or add its files to the run of that id."""
        # Media first, so that no log names a file that has not arrived.
        logs = [log.path for log in staged.logs()]
        files = [path for path in staged.path.rglob("*") if path.is_file() and path not in logs]
        for path in files + logs:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        run = self.data.run(staged.id)
        if not run.path.exists():
            staged.path.rename(run.path)
            return
        for path in files + logs:
            target = run.path / path.relative_to(staged.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)


@contextlib.contextmanager
def staging(data: DataFolder) -> Iterator[Staging]:
    """Imports take turns, or two of the same source would both find every value new."""
    stage = data.run(_STAGE).path
    with contextlib.ExitStack() as stack:
        try:
            stage.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((data.path / "import.lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(stage, ignore_errors=True)  # what a killed import left
            stage.mkdir(exist_ok=True)
        except OSError as error:
            raise TrackerError(
                f"cannot write in the data folder {data.path}: {error.strerror}. "
                "Set TRACKER_DIR to a folder that you can write in."
            ) from error
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        yield Staging(data, stage)
