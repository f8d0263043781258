"""Finds a CSV file's header and delimiter. `csv_rows` reads what is below."""

import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb

from tracker.errors import UsageError
from tracker.importers.source_run import ImportContext
from tracker.importers.tables import column_names as names
from tracker.importers.tables import numbers
from tracker.importers.tables.csv_rows import COMMENT, Rows, has_number
from tracker.importers.tables.table import Table
from tracker.importers.text import after_lines, lines

_SAMPLE = 200  # lines searched for the header


def read(path: Path, blocks: Iterator[str], context: ImportContext) -> Table:
    sample: list[str] = []
    text = ""
    while len(sample) < _SAMPLE and (block := next(blocks, "")):
        text += block
        sample = list(itertools.islice(lines(text), _SAMPLE))
    if not any(line.strip() for line in sample):
        raise UsageError(f"{path} is empty.")
    declared = re.match(r'"?sep=(.)', sample[0], re.IGNORECASE)
    delimiter = context.options.delimiter or (declared and declared[1])
    start = _header_line(sample, delimiter or ",;\t|")
    if "\0" in sample[start or 0]:
        raise UsageError(
            f"{path} is not text. If it is UTF-16 without a byte-order mark, give "
            "--encoding utf-16-le or utf-16-be."
        )
    if start is None:
        raise UsageError(
            f"{path} is not a table of metrics: it has no header above rows of numbers, such as "
            '"step,loss". For a delimiter other than , ; | or a tab, give --delimiter.'
        )
    first = sample[start].lstrip("# ")  # numpy.savetxt comments the header out
    delimiter = delimiter or _sniff_delimiter(first)
    body = itertools.chain(filter(None, [first, after_lines(text, start + 1)]), blocks)
    return Rows(path, body, start, delimiter, context).table()


def _header_line(sample: list[str], delimiters: str) -> int | None:
    """DuckDB's own choice takes a title for the header, or skips rows that a wider one follows."""
    split = (re.split(f"[{re.escape(delimiters)}]", line) for line in sample)
    rows = [[cell for part in row if (cell := part.strip('"# \r\n'))] for row in split]
    filled = [n for n, cells in enumerate(rows) if cells]
    numeric = {n for n in filled if has_number(rows[n])}
    likelihood = {}
    for index, n in enumerate(filled):
        below = [m for m in filled[index + 1 : index + 6] if not sample[m].startswith(COMMENT)]
        has_known_name = any(names.bare(cell) in names.KNOWN for cell in rows[n])
        if has_known_name or (n not in numeric and numeric.intersection(below)):
            has_step = any(map(names.is_counter, rows[n]))
            all_words = len(rows[n]) > 1 and n not in numeric
            has_units = not has_step and bool(below) and len(rows[below[0]]) == len(rows[n])
            above_numbers = bool(numeric.intersection(below[: 1 + has_units]))
            # Of two tables of steps the first is taken, so that the second is refused.
            width = 0 if has_step else len(rows[n])
            likelihood[n] = (all_words, has_step, has_known_name, above_numbers, width)
    return max(likelihood, key=likelihood.__getitem__, default=None)


def _sniff_delimiter(header: str) -> str:
    """From the header alone, since titles, decimal commas and damaged rows mislead the sniffer."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(header.rstrip("\r\n"), file=file, flush=True)
        try:
            query = "SELECT Delimiter FROM sniff_csv(?, header = true)"
            return str(numbers.database().execute(query, [file.name]).fetchall()[0][0])
        except duckdb.Error:
            return ","
