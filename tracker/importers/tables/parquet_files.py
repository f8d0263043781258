"""Reads a Parquet file as a table."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import groups, limits
from tracker.importers.groups import Index
from tracker.importers.tables.column import FLOAT, INT, MAX_EXACT, Column
from tracker.importers.tables.json_files import cells_of
from tracker.importers.tables.table import Table, check_row_count, stacked, tabulate

_BATCH_ROWS, _CAST_ROWS = 1024, 1 << 18  # while its size is unknown, and then


def read(path: Path) -> Table:
    with _opened(path) as file:
        check_row_count(path, file.metadata.num_rows)
        if _is_too_large(file):
            raise UsageError(
                f"{path} unpacks to over {phrases.size(limits.TABLE_BYTES)}. Split it."
            )
        parts: dict[str, list[Column]] = defaultdict(list)
        count = 0
        for batch in file.iter_batches(_CAST_ROWS, use_threads=False):
            rows = np.arange(count, count := count + len(batch), dtype=np.int32)
            for name, cells in dict(zip(batch.schema.names, batch.columns, strict=True)).items():
                for key, column in _columns(path, name, cells, rows).items():
                    parts[key].append(column)
    # As in JSON, a column counts from its first cell.
    found = sorted(stacked(parts, count).items(), key=lambda named: named[1].rows[0])
    return Table(path, "parquet", dict(found), np.arange(1, count + 1), line_noun="row")


def _columns(path: Path, name: str, cells: Any, rows: Index) -> dict[str, Column]:
    """One, unless it is empty or holds records."""
    if cells.null_count:
        rows = rows[groups.as_numpy(cells.is_valid().cast(pyarrow.uint8())) > 0]
        cells = cells.drop_null()
    is_int = pyarrow.types.is_integer(cells.type)
    if len(rows) and (is_int or cells.type in (pyarrow.float32(), pyarrow.float64())):
        numbers = groups.as_numpy(cells).astype(float)
        if not is_int or np.abs(numbers).max() < MAX_EXACT:
            return {
                name: Column(rows, numbers, np.full(len(rows), INT if is_int else FLOAT, np.int8))
            }
    try:
        codes, cells = groups.codes_of(cells)
    except pyarrow.ArrowNotImplementedError:
        codes = np.arange(len(cells))
    different = enumerate(cells_of({name: cell}) for cell in cells.to_pylist())
    found = {}
    for key, column in tabulate(path, "parquet", different).columns.items():
        positions = np.full(len(cells), -1)
        positions[column.rows] = np.arange(len(column))
        has_cell = positions[codes] >= 0
        found[key] = replace(column.only(positions[codes[has_cell]]), rows=rows[has_cell])
    return found


def columns(path: Path) -> list[str]:
    with _opened(path) as file:
        return list(file.schema_arrow.names)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} cannot be read as Parquet: {error}") from error


def _is_too_large(file: pyarrow.parquet.ParquetFile) -> bool:
    """A value that is repeated takes no room in the file, so only unpacking it tells."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    if sum(group.total_byte_size for group in groups) > limits.TABLE_BYTES:
        return True
    unpacked = itertools.accumulate(batch.nbytes for batch in file.iter_batches(_BATCH_ROWS))
    return any(so_far > limits.TABLE_BYTES for so_far in unpacked)
