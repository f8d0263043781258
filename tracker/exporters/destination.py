"""Where an export goes. Nothing appears there until it is whole, or is replaced unasked."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tracker.errors import UsageError

ARCHIVE = "archive"
SUFFIXES = {"parquet": ".parquet", "csv": ".csv", ARCHIVE: ".zip"}
# Surely meant as files, so no folder is made under such a name.
_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".tsv", ".json", ".jsonl")


@dataclass(frozen=True)
class Destination:
    path: Path
    format: str
    overwrite: bool = False

    @classmethod
    def choose(cls, path: Path | None, format: str | None, overwrite: bool) -> Self:
        """The path implies the format, and the format a path that is still free."""
        suffix = path.suffix.lower() if path else ""
        implied = next((name for name in SUFFIXES if SUFFIXES[name] == suffix), None)
        if format and implied and format != implied:
            raise UsageError(f"{path} is not a name for --format {format}.")
        if path and suffix in _NOT_WRITTEN and not path.is_dir():
            raise UsageError(
                f"tracker writes no {suffix} files. Give --format csv, parquet or archive, and an "
                "--output that is a folder or ends in .csv, .parquet or .zip."
            )
        format = format or implied or "parquet"
        if path is None or (format == ARCHIVE and path.is_dir()):
            ending = SUFFIXES[ARCHIVE] if format == ARCHIVE else ""
            numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
            names = ((path or Path()) / f"tracker-export{number}{ending}" for number in numbers)
            path = next(name for name in names if overwrite or not name.exists())
        return cls(path, format, overwrite)

    @property
    def is_folder(self) -> bool:
        return self.format != ARCHIVE and self.path.suffix.lower() != SUFFIXES[self.format]

    def file(self, view: str) -> Path:
        return self.path / f"{view}{SUFFIXES[self.format]}" if self.is_folder else self.path


@contextlib.contextmanager
def staging_folder(files: list[Path], overwrite: bool) -> Iterator[Path]:
    """A folder in which to write `files` under their own names, to be moved into place."""
    for file in files:
        if file.exists() and not file.is_file():
            raise UsageError(f"{file} exists and is not a file. Give another --output.")
        if file.exists() and not overwrite:
            raise UsageError(f"{file} exists. Give another --output, or --force to replace it.")
    folder = files[0].parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".tracker-export-", dir=folder.absolute())
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {error.strerror}.") from error
    with scratch:
        yield Path(scratch.name)
        for file in files:
            Path(scratch.name, file.name).replace(file)
