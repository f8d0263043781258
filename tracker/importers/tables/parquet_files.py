"""Reads a Parquet file as a table."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.records import Reading
from tracker.importers.tables.json_files import flattened
from tracker.importers.tables.table import Row, Table, tabulated
from tracker.importers.text_files import size

_BATCH_ROWS = 1024


def read(path: Path, reading: Reading) -> Table:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if file.metadata.num_rows > limits.TABLE_ROWS:
                raise UsageError(f"{path} has over {limits.TABLE_ROWS:,} rows. Split it.")
            if _is_too_large(file):
                raise UsageError(f"{path} unpacks to over {size(limits.TABLE_BYTES)}. Split it.")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as Parquet: {error}") from error
    return tabulated(path, "parquet", _rows(path, reading), place="row")


def columns(path: Path) -> list[str]:
    try:
        return list(pyarrow.parquet.read_schema(path).names)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as Parquet: {error}") from error


def _is_too_large(file: pyarrow.parquet.ParquetFile) -> bool:
    """A value that is repeated takes no room in the file, so only unpacking it tells."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    if sum(group.total_byte_size for group in groups) > limits.TABLE_BYTES:
        return True
    unpacked = itertools.accumulate(batch.nbytes for batch in file.iter_batches(_BATCH_ROWS))
    return any(so_far > limits.TABLE_BYTES for so_far in unpacked)


def _rows(path: Path, reading: Reading) -> Iterator[Row]:
    numbers = itertools.count(1)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(_BATCH_ROWS):
                for row in batch.to_pylist():
                    yield next(numbers), dict(flattened(row))
                reading.advance(path.stat().st_size * len(batch) // file.metadata.num_rows)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} cannot be read as Parquet: {error}") from error
