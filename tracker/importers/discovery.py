"""Finds what there is to import at a path."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tracker.errors import UsageError
from tracker.importers import lightning, mlflow, tensorboard, transformers
from tracker.importers.source_run import ImportContext, SourceRun
from tracker.importers.tables import runs as tables
from tracker.importers.tables.formats import SUFFIXES
from tracker.importers.text import first_bytes, readable
from tracker.importers.wandb import runs as wandb

_ZIP = b"PK\x03\x04"
_JSON_LOGS = (".log.json", "history.json", "scalars.json", "metrics.json")
_COMPRESSED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True)
class Source:
    path: Path
    size: int  # bytes, for the progress bar
    runs: Callable[[ImportContext], Iterable[SourceRun]] | None  # None for an archive
    wandb_files: Sequence[Path] = ()


def find(path: Path, data_folder: Path) -> list[Source]:
    if path.is_file():
        return [_file(path)]
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    if not path.is_dir():
        raise UsageError(f"{path} is not a file or a folder. Save what it gives to a file first.")
    if sources := list(_walk(path, data_folder.resolve())):
        return joined(sources)
    raise UsageError(
        f"{path} holds nothing to import: no TensorBoard event file, no .wandb file, no MLflow "
        "store, and no CSV, JSON-lines or Parquet file."
    )


def joined(sources: Sequence[Source]) -> list[Source]:
    """With one source for all the files of a W&B run, which has one for each time it resumed."""
    by_name: dict[str, list[Path]] = defaultdict(list)
    for path in (path for source in sources for path in source.wandb_files):
        by_name[path.name].append(path)
    others = [source for source in sources if not source.wandb_files]
    return [*others, *map(_wandb, by_name.values())]


def _wandb(files: Iterable[Path]) -> Source:
    files = list({path.resolve(): path for path in files}.values())
    return Source(files[0], _size(files), functools.partial(wandb.runs, files), files)


def _file(path: Path) -> Source:
    try:
        start = first_bytes(path, len(mlflow.SQLITE))
    except PermissionError as error:
        _refuse(error)
    if wandb.is_run_file(path, start):
        return _wandb(wandb.with_siblings(path))
    if start.startswith(_ZIP):
        return Source(path, _size([path]), None)
    if start.startswith(_COMPRESSED):
        raise UsageError(f"{path} is compressed. Unpack it, and import what it holds.")
    if start.startswith(_OLD_WORKBOOK):
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV, and import that.")
    if start.startswith(mlflow.SQLITE):
        return _database(path)
    if tensorboard.is_event_file(path.name):
        return _events([tensorboard.Part([path])], _name(path.parent, path.parent))
    if path.name == transformers.STATE:
        return _trainer(path, path.parent)
    return _table(path, path.parent, chosen=True)


def _walk(root: Path, data_folder: Path) -> Iterator[Source]:
    visited = {data_folder}
    events: dict[Path, list[Path]] = {}
    stores: list[Path] = []  # MLflow's folders that hold only artifacts
    databases: list[Path] = []
    for place, folders, names in os.walk(root, onerror=_refuse, followlinks=True):
        folder = Path(place)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if (real := folder.resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        files = [p for name in sorted(names) if name[0] != "." and (p := folder / name).is_file()]
        runs = list(filter(wandb.is_run_file, files))
        yield from (_wandb(wandb.with_siblings(path)) for path in runs)
        if runs and wandb.is_run_folder(real):
            folders.clear()  # what it saved, TensorBoard's files too, is the same run
            continue
        if mlflow.is_run_folder(folder):
            folders.clear()  # its artifacts are not runs
            size = _size((folder / "metrics").rglob("*"))
            yield Source(folder, size, functools.partial(mlflow.folder_runs, folder))
            continue
        if mlflow.is_artifact_folder(real):
            folders.clear()
            if not (folder / "meta.yaml").exists():
                stores.append(mlflow.experiments_folder(real))
            continue
        if state := transformers.newest_state(folder, folders):
            folders[:] = [name for name in folders if not transformers.CHECKPOINT.fullmatch(name)]
            # The Trainer logs the same run for TensorBoard there.
            if has_copy := "runs" in folders and any(folder.glob("runs/*/*tfevents*")):
                folders.remove("runs")
            yield _trainer(state, root, folder / "runs" if has_copy else None)
        if found := [path for path in files if tensorboard.is_event_file(path.name)]:
            events[folder] = found
        yield from _tables(files, root)
        databases += filter(mlflow.is_database, files)
    for folder, parts in tensorboard.group_folders(events).items():
        yield _events(parts, _name(folder, root))
    yield from map(_database, databases)
    # Current MLflow keeps its runs in a database beside `mlruns`.
    for store in () if databases else dict.fromkeys(stores):
        only = root.resolve().name if store in root.resolve().parents else None
        beside = filter(mlflow.is_database, sorted(store.parent.glob("*")))
        sources = [_database(path, only) for path in beside]
        yield from sources or [Source(store, 0, functools.partial(_without_database, store))]


def _database(path: Path, only: str | None = None) -> Source:
    return Source(path, _size([path]), functools.partial(mlflow.database_runs, path, only=only))


def _without_database(store: Path, context: ImportContext) -> NoReturn:
    raise UsageError(
        f"{store} holds only MLflow's artifacts, and no database lies beside it. "
        "Import the store that has the runs, such as mlflow.db."
    )


def _tables(files: list[Path], root: Path) -> Iterator[Source]:
    found = [p for p in files if p.suffix.lower() in SUFFIXES or p.name.endswith(_JSON_LOGS)]
    if {"runs", "metrics", "checksums"} <= {path.stem for path in found}:  # our own export
        found = [path for path in found if path.stem == "metrics"]
    for path in found:
        yield _table(path, root, chosen=path.stem == "metrics" and path.suffix != ".json")


def _events(parts: list[tensorboard.Part], name: str) -> Source:
    files = [path for part in parts for path in part.files]
    return Source(files[0].parent, _size(files), functools.partial(tensorboard.runs, parts, name))


def _trainer(state: Path, root: Path, copy: Path | None = None) -> Source:
    output = transformers.output_folder(state)
    name = _name(output, root) if output.is_relative_to(root) else readable(output.resolve().name)

    def runs(context: ImportContext) -> Iterable[SourceRun]:
        if copy:
            context.note(f"passed over {copy}, the same run for TensorBoard. Name it to import it.")
        return tables.runs(state, name, context, home=output / state.name)

    return Source(state, _size([state]), runs)


def _table(path: Path, root: Path, chosen: bool) -> Source:
    # Lightning and Stable-Baselines give every run's file one name, so its folder says more.
    in_own_folder = path.stem == "progress" or (
        path.stem == "metrics" and (path.parent != root or path.with_name(lightning.FILE).exists())
    )
    name = _name(path.parent if in_own_folder else path.with_suffix(""), root)
    return Source(path, _size([path]), functools.partial(tables.runs, path, name, chosen=chosen))


def _name(path: Path, root: Path) -> str:
    return readable(root.resolve().name if path == root else path.relative_to(root))


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _refuse(error: OSError) -> NoReturn:
    raise UsageError(f"cannot read {error.filename}: {error.strerror}.") from error
