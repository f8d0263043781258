"""Writes the store's views as Parquet or CSV."""

from collections.abc import Callable, Sequence
from pathlib import Path

import duckdb
import pyarrow.parquet

from tracker.analysis import phrases
from tracker.errors import TrackerError, UsageError
from tracker.exporters.destination import Destination, staging_folder
from tracker.logs.folder import RunFolder
from tracker.store import Store, View
from tracker.store.connection import literal
from tracker.store.formats import write_csv
from tracker.store.views import VIEWS

_ORDER = ("run_id", "attempt", "step", "rank", "time", "number", "key")
_UNSORTED = ("checksums",)  # a row per rank, step and parameter can outgrow memory


def export_views(
    store: Store,
    runs: Sequence[RunFolder],
    views: Sequence[View],
    destination: Destination,
    advance: Callable[[int], None],
) -> int:
    """Returns the number of rows written."""
    write = _write_csv if destination.format == "csv" else write_parquet
    files, rows = [destination.file(view.name) for view in views], 0
    with staging_folder(files, destination.overwrite) as drafts:
        for view, file in zip(views, files, strict=True):
            rows += write(store, view, runs, drafts / file.name)
            advance(1)
    return rows


def choose_views(names: Sequence[str], destination: Destination) -> list[View]:
    known = {view.name: view for view in VIEWS}
    if unknown := [name for name in names if name not in known]:
        choices = phrases.listed(list(known), len(known))
        raise UsageError(f"there is no view {unknown[0]!r}, only {choices}.")
    if destination.is_folder:
        return [known[name] for name in dict.fromkeys(names or known)]
    if len(set(names)) > 1:
        raise UsageError(f"{destination.path} can hold one view. Give a folder as --output.")
    # As in `--output steps.csv`.
    return [known[names[0]] if names else known.get(destination.path.stem, known["metrics"])]


def write_parquet(store: Store, view: View, runs: Sequence[RunFolder], path: Path) -> int:
    """Returns the number of rows."""
    ids = ", ".join(literal(run.id) for run in runs)
    query = f'SELECT * FROM "{view.name}" WHERE run_id IN ({ids})'
    if view.name not in _UNSORTED:
        columns = {column.name for column in view.columns}
        query += f" ORDER BY {', '.join(name for name in _ORDER if name in columns)}"
    store.spot_check()
    # By DuckDB, since pyarrow's statistics leave NaN out and so hide it from queries.
    copy = f"COPY ({query}) TO {literal(path)} (FORMAT parquet, COMPRESSION zstd)"
    try:
        return int(store.rows(copy)[0]["Count"])
    except duckdb.Error as error:
        raise TrackerError(f"cannot write {path.name}: {' '.join(str(error).split())}") from error


def _write_csv(store: Store, view: View, runs: Sequence[RunFolder], path: Path) -> int:
    """By way of Parquet, which can be read back a batch at a time."""
    between = path.with_name(f".{path.name}.parquet")
    count = write_parquet(store, view, runs, between)
    with (
        pyarrow.parquet.ParquetFile(between) as table,
        path.open("w", encoding="utf-8", newline="") as file,
    ):
        batches = (batch.to_pydict().values() for batch in table.iter_batches())
        rows = (row for columns in batches for row in zip(*columns, strict=True))
        write_csv(table.schema_arrow.names, rows, file)
    between.unlink()
    return count
