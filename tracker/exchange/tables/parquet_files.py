"""Reads a Parquet file as a table."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from tracker.errors import UsageError
from tracker.exchange import limits
from tracker.exchange.records import Reading
from tracker.exchange.tables.json_files import flattened
from tracker.exchange.tables.table import Row, Table


def read(path: Path, reading: Reading) -> Table:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            columns, length = file.schema_arrow.names, file.metadata.num_rows
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as Parquet: {error}") from error
    if length > limits.TABLE_ROWS:
        raise UsageError(f"{path} has over {limits.TABLE_ROWS:,} rows. Split it.")
    return Table(path, "parquet", columns, functools.partial(_rows, path), place="row")


def _rows(path: Path, reading: Reading) -> Iterator[Row]:
    numbers = itertools.count(1)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches():
                for row in batch.to_pylist():
                    yield next(numbers), dict(flattened(row))
                reading.advance(path.stat().st_size * len(batch) // file.metadata.num_rows)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} cannot be read as Parquet: {error}") from error
