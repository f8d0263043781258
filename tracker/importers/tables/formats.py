"""Tells CSV, JSON and Parquet apart, and reads a file as the one that it is."""

import itertools
import re
from pathlib import Path

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.source_run import ImportContext
from tracker.importers.tables import column_names as names
from tracker.importers.tables import csv_files, json_files
from tracker.importers.tables.table import Table
from tracker.importers.text import blocks, first_bytes, lines

_CSV, _JSON = (".csv", ".tsv"), (".jsonl", ".ndjson")
SUFFIXES = (*_CSV, *_JSON, ".parquet")
_PARQUET = b"PAR1"
_SAMPLE_BYTES = 1 << 20


def read_table(path: Path, context: ImportContext) -> Table:
    if path.stat().st_size > limits.TABLE_BYTES:
        raise UsageError(f"{path} is over {phrases.size(limits.TABLE_BYTES)}. Split it.")
    if first_bytes(path, len(_PARQUET)) == _PARQUET:
        from tracker.importers.tables import parquet_files  # Arrow's reader is slow to import

        return parquet_files.read(path)
    text, start = blocks(path, context.options.encoding), ""
    while (not start or start.isspace()) and (block := next(text, "")):
        start += block
    first = next(filter(None, map(str.strip, lines(start))), "")
    if first.startswith('{"crc":"'):
        raise UsageError(
            f"{path} is one of tracker's own logs. Move runs between data folders with "
            "`tracker export --format archive`."
        )
    suffix = path.suffix.lower()
    is_json = suffix in (*_JSON, ".json") or (first.startswith(("{", "[")) and suffix not in _CSV)
    return (json_files if is_json else csv_files).read(
        path, itertools.chain([start], text), context
    )


def may_have_steps(path: Path, context: ImportContext) -> bool:
    """A look at the start, so that a search does not load every data set that it comes by."""
    if (
        context.options.step_column
        or len(start := first_bytes(path, _SAMPLE_BYTES)) < _SAMPLE_BYTES
    ):
        return True
    if start.startswith(_PARQUET):
        from tracker.importers.tables import parquet_files

        return any(map(names.counter, parquet_files.columns(path)))
    # The names are ASCII, which every encoding spells alike but for zero bytes.
    head = b"\n".join(start.replace(b"\0", b"").splitlines()[:200]).decode("ascii", "ignore")
    return any(map(names.counter, set(re.split(r"""[,;|\t\n"']""", head))))
