"""Finds what there is to import at a path."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tracker.errors import UsageError
from tracker.exchange import mlflow, tensorboard
from tracker.exchange.records import Reading, SourceRun
from tracker.exchange.tables import runs as tables
from tracker.exchange.text_files import readable

ZIP = b"PK\x03\x04"
_DATABASES = (".db", ".sqlite", ".sqlite3")
_COMPRESSED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True)
class Source:
    path: Path
    size: int  # bytes, for the progress bar
    runs: Callable[[Reading], Iterable[SourceRun]] | None  # None for an archive


def find(path: Path, data_folder: Path) -> list[Source]:
    if path.is_file():
        return [_file(path)]
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    if not path.is_dir():
        raise UsageError(f"{path} is not a file or a folder. Save what it gives to a file first.")
    if sources := list(_walk(path, data_folder.resolve())):
        return sources
    raise UsageError(
        f"{path} holds nothing to import: no TensorBoard event file, no MLflow store, and no CSV, "
        "JSON-lines or Parquet file."
    )


def _file(path: Path) -> Source:
    start, size = _start(path), path.stat().st_size
    if start.startswith(ZIP):
        return Source(path, size, None)
    if start.startswith(_COMPRESSED):
        raise UsageError(f"{path} is compressed. Unpack it, and import what it holds.")
    if start.startswith(_OLD_WORKBOOK):
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV, and import that.")
    if start.startswith(mlflow.SQLITE):
        return Source(path, size, functools.partial(mlflow.database_runs, path))
    if tensorboard.is_event_file(path.name):
        return _events([path], path.parent)
    return _table(path, path.parent, chosen=True)


def _walk(root: Path, data_folder: Path) -> Iterator[Source]:
    visited = {data_folder}
    for place, folders, names in os.walk(root, onerror=_refuse, followlinks=True):
        folder = Path(place)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if (real := folder.resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        if mlflow.is_run_folder(folder):
            folders.clear()  # its artifacts are not runs
            size = _size((folder / "metrics").rglob("*"))
            yield Source(folder, size, functools.partial(mlflow.folder_runs, folder))
            continue
        files = [folder / name for name in sorted(names) if not name.startswith(".")]
        yield from _in_folder([path for path in files if path.is_file()], root)


def _in_folder(files: list[Path], root: Path) -> Iterator[Source]:
    if events := [path for path in files if tensorboard.is_event_file(path.name)]:
        yield _events(events, root)
    found = [path for path in files if path.suffix.lower() in tables.SUFFIXES]
    if {"runs", "metrics", "checksums"} <= {path.stem for path in found}:  # our own export
        found = [path for path in found if path.stem == "metrics"]
    for path in found:
        yield _table(path, root, chosen=path.stem == "metrics")
    for path in files:
        if path.suffix.lower() in _DATABASES and mlflow.is_database(path):
            yield _file(path)


def _events(files: list[Path], root: Path) -> Source:
    folder = files[0].parent
    return Source(
        folder, _size(files), functools.partial(tensorboard.runs, files, _name(folder, root))
    )


def _table(path: Path, root: Path, chosen: bool) -> Source:
    # Lightning gives every run's file this name, so its folder says more.
    in_own_folder = path.stem == "metrics" and (
        path.parent != root or (path.parent / "hparams.yaml").exists()
    )
    name = _name(path.parent if in_own_folder else path.with_suffix(""), root)
    return Source(path, _size([path]), functools.partial(tables.runs, path, name, chosen=chosen))


def _name(path: Path, root: Path) -> str:
    return readable(root.resolve().name if path == root else path.relative_to(root))


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(len(mlflow.SQLITE))
    except PermissionError as error:
        _refuse(error)


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _refuse(error: OSError) -> NoReturn:
    raise UsageError(f"cannot read {error.filename}: {error.strerror}.") from error
