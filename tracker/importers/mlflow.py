"""Reads MLflow's two stores, the `mlruns` folder and the SQLite file, and changes neither."""

import contextlib
import json
import math
import re
import sqlite3
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import groups, limits
from tracker.importers.repeated_steps import steps_by_key
from tracker.importers.source_run import EXIT_CODES, ImportContext, Record, SourceRun, check_step
from tracker.importers.text import lines, read_text, read_yaml, readable
from tracker.logs.metric_values import NO_STEP, MetricValues
from tracker.runners.probe.events import UpdateEvent

SQLITE = b"SQLite format 3\0"
_META = "meta.yaml"
_STATUSES = {1: "RUNNING", 2: "SCHEDULED", 3: "FINISHED", 4: "FAILED", 5: "KILLED"}
_ID = re.compile(r"(m-|tr-)?[0-9a-f]{32}")  # of a run, a logged model or a trace
_RUNS = """
SELECT run_uuid, runs.name, experiments.name AS experiment, status, start_time, end_time
FROM runs LEFT JOIN experiments USING (experiment_id)
WHERE runs.lifecycle_stage IS NOT 'deleted'
    AND (:only IS NULL OR :only IN (run_uuid, CAST(experiment_id AS TEXT)))
ORDER BY start_time, run_uuid"""
_PAIRS = "SELECT key, value FROM {} WHERE run_uuid = :run_uuid ORDER BY key"
_METRICS = """
SELECT key, step, timestamp, value, is_nan FROM metrics WHERE run_uuid = :run_uuid
ORDER BY timestamp, step, key"""
_Metric = tuple[str, int, int, float]  # key, step, time in milliseconds, value


def is_run_folder(folder: Path) -> bool:
    # A logged model has the same files, in a folder of models.
    has_values = (folder / "metrics").is_dir() or (folder / "params").is_dir()
    return has_values and (folder / _META).is_file() and folder.parent.name != "models"


def is_artifact_folder(folder: Path) -> bool:
    """All that `mlruns` holds of a run whose records are in a database."""
    return bool(_ID.fullmatch(folder.name)) and (folder / "artifacts").is_dir()


def experiments_folder(artifact_folder: Path) -> Path:
    """Such as `mlruns`."""
    above = artifact_folder.parent
    return above.parent.parent if above.name in ("models", "traces") else above.parent


def folder_runs(folder: Path, context: ImportContext) -> Iterator[SourceRun]:
    info = read_yaml(folder / _META)
    if info.get("lifecycle_stage") == "deleted":
        return
    info["run_uuid"] = info.get("run_id") or info.get("run_uuid") or folder.name
    beside = folder.resolve().parent / _META
    info["experiment"] = read_yaml(beside).get("name") if beside.is_file() else None
    params = {key: read_text(path, "utf-8") for key, path in _files(folder / "params")}
    tags = {key: read_text(path, "utf-8") for key, path in _files(folder / "tags")}
    yield _run(info, params, tags, list(_folder_metrics(folder, context)), folder, context)


def _files(folder: Path) -> Iterator[tuple[str, Path]]:
    """A key with slashes is a file in a subfolder."""
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != ".DS_Store":
            yield readable(path.relative_to(folder)), path


def _folder_metrics(folder: Path, context: ImportContext) -> Iterator[_Metric]:
    for key, path in _files(folder / "metrics"):
        damaged = 0
        context.advance(path.stat().st_size)
        for line in lines(read_text(path, "utf-8")):
            if not line.endswith("\n") or line.isspace():
                continue  # still being written
            try:
                time, value, *rest = line.split()
                yield key, int(rest[0]) if rest else 0, int(time), float(value)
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
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            database.row_factory = sqlite3.Row
            database.text_factory = lambda text: text.decode(errors="replace")
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.RECORD_BYTES)
            tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            if not {"runs", "experiments", "metrics", "params", "tags"} <= {t[0] for t in tables}:
                raise UsageError(f"{path} is a SQLite file, but not an MLflow store.")
            yield database
    except (sqlite3.Error, ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"{path} cannot be read as an MLflow store: {error}.") from error


def database_runs(
    path: Path, context: ImportContext, only: str | None = None
) -> Iterator[SourceRun]:
    """`only` is the id of an experiment or a run."""
    with _opened(path) as database:
        runs = database.execute(_RUNS, {"only": only}).fetchall()
        for info in map(dict, runs):
            # Fetched at once: while a query is open, a job that logs to this file has to wait.
            rows = database.execute(_METRICS, info).fetchall()
            pairs = (database.execute(_PAIRS.format(table), info) for table in ("params", "tags"))
            params, tags = ({str(k): str(v or "") for k, v in found} for found in pairs)
            metrics = [(str(key), int(step), time, _stored(*v)) for key, step, time, *v in rows]
            yield _run(info, params, tags, metrics, path, context)
            context.advance(path.stat().st_size // len(runs))


def _stored(value: Any, is_nan: bool) -> float:
    """MLflow's database holds NaN as a flag, and infinity as the largest float."""
    number = math.nan if is_nan else float(value)
    return number * math.inf if abs(number) == sys.float_info.max else number


def _run(
    info: dict[str, Any],
    params: dict[str, str],
    tags: dict[str, str],
    metrics: list[_Metric],
    source: Path,
    context: ImportContext,
) -> SourceRun:
    run_id, experiment, status = str(info["run_uuid"]), info["experiment"], info.get("status")
    status = str(_STATUSES.get(status) if isinstance(status, int) else status)
    own = {key: value for key, value in tags.items() if key.startswith("mlflow.")}
    name = str(own.pop("mlflow.runName", "") or info.get("run_name") or info.get("name") or run_id)
    description = UpdateEvent(
        project=None if experiment is None else str(experiment),
        notes=own.pop("mlflow.note.content", None),
        add_tags=[f"{k}={v}" if v else k for k, v in tags.items() if not k.startswith("mlflow.")],
        provenance={"mlflow": {"run_id": run_id, "status": status, "tags": own}},
    )

    def records() -> Iterator[Record]:
        yield {key: _typed(value) for key, value in params.items()}
        if metrics:
            yield _values(metrics, f"{source}, run {name}", context)

    return SourceRun(
        tool="mlflow",
        identity=run_id,
        name=name,
        records=records,
        modified=source.stat().st_mtime,
        started_at=_seconds(info.get("start_time")),
        ended_at=_seconds(info.get("end_time")),
        exit_code=EXIT_CODES.get(status, 0),
        description=description,
    )


def _values(metrics: list[_Metric], source: str, context: ImportContext) -> MetricValues:
    keys, given, times, numbers = zip(*metrics, strict=True)
    check_step(max(map(abs, given)))
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    columns, values = np.array([places[key] for key in keys]), np.array(numbers, float)
    series = dict(zip(places, groups.members(columns), strict=True))
    steps = steps_by_key(series, np.array(given), values.view(np.int64), source, context)
    seconds, rows = np.fromiter(map(_seconds, times), float), np.arange(len(values))
    return MetricValues(list(places), steps, seconds, values, rows, columns).only(steps != NO_STEP)


def _seconds(milliseconds: Any) -> float:
    return milliseconds / 1000 if isinstance(milliseconds, int) and milliseconds < 2**63 else 0


def _typed(param: str) -> Any:
    """MLflow keeps every param as text. A number comes back only if it prints as that text."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(param)
        if isinstance(value, int | float) and str(value) == param:
            return value
    return {"True": True, "False": False, "None": None}.get(param, param)
