"""Reads MLflow's two stores, the `mlruns` folder and the SQLite file, and changes neither."""

import contextlib
import json
import math
import re
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.repeated_steps import Point, steps_by_key
from tracker.importers.source_run import (
    EXIT_CODES,
    Config,
    ImportContext,
    Record,
    Scalars,
    SourceRun,
)
from tracker.importers.text import lines, read_text, read_yaml, readable

SQLITE = b"SQLite format 3\0"
_META = "meta.yaml"
_STATUSES = {1: "RUNNING", 2: "SCHEDULED", 3: "FINISHED", 4: "FAILED", 5: "KILLED"}
_ID = re.compile(r"(m-|tr-)?[0-9a-f]{32}")  # of a run, a logged model or a trace


def is_run_folder(folder: Path) -> bool:
    # A logged model has the same files, in a folder of models.
    has_files = (folder / _META).is_file() and any(
        (folder / part).is_dir() for part in ("metrics", "params")
    )
    return has_files and folder.parent.name != "models"


def is_artifact_folder(folder: Path) -> bool:
    """All that `mlruns` holds of a run whose records are in a database."""
    return bool(_ID.fullmatch(folder.name)) and (folder / "artifacts").is_dir()


def databases_beside(artifact_folder: Path) -> tuple[Path, list[Path]]:
    """The folder of experiments, such as `mlruns`, and the stores that lie beside it."""
    experiment = artifact_folder.absolute().parent
    if experiment.name in ("models", "traces"):
        experiment = experiment.parent
    beside = sorted(experiment.parent.parent.glob("*"))
    return experiment.parent, [path for path in beside if is_database(path)]


def folder_runs(folder: Path, context: ImportContext) -> Iterator[SourceRun]:
    meta = read_yaml(folder / _META)
    if meta.get("lifecycle_stage") == "deleted":
        return
    beside = folder.resolve().parent / _META
    status = meta.get("status")
    yield _run(
        run_id=str(meta.get("run_id") or meta.get("run_uuid") or folder.name),
        name=meta.get("run_name") or meta.get("name"),
        experiment=read_yaml(beside).get("name") if beside.is_file() else None,
        status=_STATUSES.get(status) if isinstance(status, int) else status,
        start=meta.get("start_time"),
        end=meta.get("end_time"),
        params={key: read_text(path, "utf-8") for key, path in _files(folder / "params")},
        tags={key: read_text(path, "utf-8") for key, path in _files(folder / "tags")},
        scalars=_folder_scalars(folder / "metrics", context),
        source=folder,
        context=context,
    )


def _files(folder: Path) -> Iterator[tuple[str, Path]]:
    """A key with slashes is a file in a subfolder."""
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != ".DS_Store":
            yield readable(path.relative_to(folder)), path


def _folder_scalars(folder: Path, context: ImportContext) -> Iterator[Scalars]:
    for key, path in _files(folder):
        damaged = 0
        context.advance(path.stat().st_size)
        for line in lines(read_text(path, "utf-8")):
            if not line.endswith("\n") or line.isspace():
                continue  # still being written
            try:
                time, value, *rest = line.split()
                yield Scalars(int(rest[0]) if rest else 0, _seconds(int(time)), {key: float(value)})
            except ValueError:
                damaged += 1
        if damaged:
            context.note(f"{path}: left out {phrases.count(damaged, 'damaged line')}.")


def is_database(path: Path) -> bool:
    if path.suffix.lower() not in (".db", ".sqlite", ".sqlite3") or not path.is_file():
        return False
    try:
        with _opened(path):
            return True
    except UsageError:
        return False


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    address = f"{path.resolve().as_uri()}?mode=ro"
    with _refusals(path), contextlib.closing(sqlite3.connect(address, uri=True)) as database:
        database.text_factory = lambda text: text.decode(errors="replace")
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.RECORD_BYTES)
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        if not {"runs", "experiments", "metrics", "params", "tags"} <= {row[0] for row in tables}:
            raise UsageError(f"{path} is a SQLite file, but not an MLflow store.")
        yield database


def database_runs(
    path: Path, context: ImportContext, only: str | None = None
) -> Iterator[SourceRun]:
    """`only` is the id of an experiment or a run."""
    with _opened(path) as database:
        runs = database.execute(
            "SELECT run_uuid, runs.name, experiments.name, status, start_time, end_time "
            "FROM runs LEFT JOIN experiments USING (experiment_id) "
            "WHERE runs.lifecycle_stage IS NOT 'deleted' "
            "AND (:only IS NULL OR :only IN (run_uuid, CAST(experiment_id AS TEXT))) "
            "ORDER BY start_time, run_uuid",
            {"only": only},
        ).fetchall()
        for run_id, name, experiment, status, start, end in runs:
            params, tags = (
                {
                    str(key): str(value or "")
                    for key, value in database.execute(
                        f"SELECT key, value FROM {table} WHERE run_uuid = ? ORDER BY key", [run_id]
                    )
                }
                for table in ("params", "tags")
            )
            scalars = _database_scalars(database, run_id, path)
            yield _run(
                run_id, name, experiment, status, start, end, params, tags, scalars, path, context
            )
            context.advance(path.stat().st_size // len(runs))


def _database_scalars(database: sqlite3.Connection, run_id: str, path: Path) -> Iterator[Scalars]:
    with _refusals(path):
        # Fetched at once: while a query is open, a job that logs to this file has to wait.
        rows = database.execute(
            "SELECT key, value, is_nan, step, timestamp FROM metrics WHERE run_uuid = ? "
            "ORDER BY timestamp, step, key",
            [run_id],
        ).fetchall()
        for key, value, is_nan, step, time in rows:
            number = math.nan if is_nan else float(value)
            if abs(number) == sys.float_info.max:  # how MLflow stores infinity
                number *= math.inf
            yield Scalars(int(step), _seconds(time), {str(key): number})


@contextlib.contextmanager
def _refusals(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"{path} cannot be read as an MLflow store: {error}.") from error


def _run(
    run_id: str,
    name: Any,
    experiment: Any,
    status: Any,
    start: Any,
    end: Any,
    params: dict[str, str],
    tags: dict[str, str],
    scalars: Iterable[Scalars],
    source: Path,
    context: ImportContext,
) -> SourceRun:
    own = {key: value for key, value in tags.items() if key.startswith("mlflow.")}
    notes = own.pop("mlflow.note.content", None)
    name = str(own.pop("mlflow.runName", None) or name or run_id)
    config = Config({key: _typed(value) for key, value in params.items()})
    records: list[Record] = [config, *_renumbered(list(scalars), f"{source}, run {name}", context)]
    return SourceRun(
        tool="mlflow",
        identity=str(run_id),
        name=name,
        records=lambda: records,
        modified=source.stat().st_mtime,
        started_at=_seconds(start),
        ended_at=_seconds(end),
        exit_code=EXIT_CODES.get(str(status), 0),
        project=None if experiment is None else str(experiment),
        notes=notes,
        tags=[f"{k}={v}" if v else k for k, v in tags.items() if not k.startswith("mlflow.")],
        provenance={"mlflow": {"run_id": str(run_id), "status": str(status), "tags": own}},
    )


def _renumbered(scalars: list[Scalars], source: str, context: ImportContext) -> list[Scalars]:
    series: dict[str, list[Point]] = defaultdict(list)
    for record in scalars:
        [(key, value)] = record.values.items()
        series[key].append((record.step or 0, hash(repr(value))))
    steps = steps_by_key(series, source, context)
    placed = ((next(steps[next(iter(record.values))]), record) for record in scalars)
    return [
        Scalars(step, record.time, record.values) for step, record in placed if step is not None
    ]


def _seconds(milliseconds: Any) -> float | None:
    return milliseconds / 1000 if isinstance(milliseconds, int) and milliseconds < 2**63 else None


def _typed(param: str) -> Any:
    """MLflow keeps every param as text. A number comes back only if it prints as that text."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(param)
        if isinstance(value, int | float) and str(value) == param:
            return value
    return {"True": True, "False": False, "None": None}.get(param, param)
