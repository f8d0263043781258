"""Reads a Parquet file as a table."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.tables.json_files import cells_of
from tracker.importers.tables.table import Table, check_row_count, tabulate

_BATCH_ROWS = 1024


def read(path: Path) -> Table:
    with _opened(path) as file:
        check_row_count(path, file.metadata.num_rows)
        if _is_too_large(file):
            raise UsageError(
                f"{path} unpacks to over {phrases.size(limits.TABLE_BYTES)}. Split it."
            )
        rows = (row for batch in file.iter_batches(_BATCH_ROWS) for row in batch.to_pylist())
        return tabulate(path, "parquet", enumerate(map(cells_of, rows), 1), line_noun="row")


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
