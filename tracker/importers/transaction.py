"""Builds imported runs in a hidden folder, so that a failure or a kill leaves no half run."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tracker.logs.folder import DataFolder, RunFolder

_HIDDEN = ".import"  # under runs/, where a name that starts with a dot is not a run


@dataclass(frozen=True)
class ImportedRun:
    """What an import did to one run."""

    run_id: str
    name: str
    new: bool
    changed: bool
    added: int  # values, or for an archive logs
    unit: str = "value"


@dataclass(frozen=True)
class Transaction:
    data: DataFolder

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.data.run(_HIDDEN).path) as folder:
            yield Path(folder)

    def commit(self, draft: RunFolder) -> None:
        """Make `draft` a run, or add its files to the run of that id."""
        # Media first, so that no log names a file that has not arrived.
        files = [*draft.path.glob("media/*"), *(log.path for log in draft.logs())]
        for path in files:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        run = self.data.run(draft.id)
        if not run.path.exists():
            draft.path.rename(run.path)
            return
        run.mark_changed()
        for path in files:
            target = run.path / path.relative_to(draft.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)


@contextlib.contextmanager
def transaction(data: DataFolder) -> Iterator[Transaction]:
    """Imports take turns, or two of the same source would both find every value new."""
    hidden = data.run(_HIDDEN).path
    with contextlib.ExitStack() as stack:
        try:
            hidden.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((data.path / "import.lock").open("a")), fcntl.LOCK_EX)
            shutil.rmtree(hidden, ignore_errors=True)  # what a killed import left
            hidden.mkdir(exist_ok=True)
        except OSError as error:
            raise data.unwritable(error) from error
        stack.callback(shutil.rmtree, hidden, ignore_errors=True)
        yield Transaction(data)
