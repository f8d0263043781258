"""Reads a CSV file. DuckDB finds its delimiter, and Python's reader its cells.

DuckDB's reader gives no line numbers, splits `1,  "a,b"` inside the quotes, and drops the rest of a
file after a quote that is never closed.
"""

import csv
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import duckdb

from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.source_run import ImportContext
from tracker.importers.tables import column_names as names
from tracker.importers.tables import numbers
from tracker.importers.tables.table import Row, Table, check_row_count, quoted, tabulate
from tracker.importers.text import lines

_END = "\0end"  # read as a last line, which a quote left open swallows
_SAMPLE = 200  # lines searched for the header
_COMMENT = ("#", "```")
# Enough to tell a row of data from a header. `numbers` reads the values.
_NUMBER = re.compile(
    r"(?:[\w.<: ]*[(\[]+)?[-+\u2212\u2013]?\.?\d[\d\s.,'\u2019]*(?:e[-+]?\d+)?(?:[%-]|[\])].*)?"
    r"|[-+]?(?:nan|inf|infinity|∞)|true|false|(?:tf\.|<tf\.|tensor\(|array\().*",
    re.IGNORECASE,
)
# What keeps a spreadsheet from running a cell, or from reformatting it.
_GUARDED = re.compile(r"""'(\s*[=+\-@\d\t\r].*)|="(.*)\"""", re.DOTALL)


def read(path: Path, text: str, context: ImportContext) -> Table:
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
    check_row_count(path, text.count("\n") - start - 1)
    first = sample[start].lstrip("# ")  # numpy.savetxt comments the header out
    delimiter = delimiter or _sniff_delimiter(first)
    body: Iterable[str] = itertools.chain([first], itertools.islice(lines(text), start + 1, None))
    if not text.endswith(("\n", "\r")):
        body = _without_cut_line(path, body, delimiter, context)
    rows = _split(path, body, start, delimiter)
    if "'" in text or '="' in text:
        rows = ((line, list(map(_unguarded, cells))) for line, cells in rows)
    line, header = next(rows, (start, []))
    columns = [name for name in header if name]
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise UsageError(
            f"{path}, line {line}: two columns are named {quoted(twice[0])}. Rename one."
        )
    named = _data_rows(path, header, rows, context)
    return tabulate(path, "csv", named, columns, decimal_point=delimiter != ";")


def _has_number(cells: list[str]) -> bool:
    return any(len(cell) <= 400 and _NUMBER.fullmatch(cell) for cell in cells)


def _header_line(sample: list[str], delimiters: str) -> int | None:
    """DuckDB's own choice takes a title for the header, or skips rows that a wider one follows."""
    split = (re.split(f"[{re.escape(delimiters)}]", line) for line in sample)
    rows = [[cell for part in row if (cell := part.strip('"# \r\n'))] for row in split]
    filled = [n for n, cells in enumerate(rows) if cells]
    numeric = {n for n in filled if _has_number(rows[n])}
    likelihood = {}
    for index, n in enumerate(filled):
        below = [m for m in filled[index + 1 : index + 6] if not sample[m].startswith(_COMMENT)]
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


def _without_cut_line(
    path: Path, text: Iterable[str], delimiter: str, context: ImportContext
) -> Iterator[str]:
    """A last line with no end and fewer cells than any other is still being written."""
    fewest = 0
    for line in text:
        marks = line.count(delimiter)
        if line.endswith(("\n", "\r")):
            fewest = min(fewest or marks, marks or fewest)
        elif marks < fewest and '"' not in line and line[0].isdecimal():
            context.note(f"{path}: left out the last line, which is cut short.")
            return
        yield line


def _split(
    path: Path, text: Iterable[str], skipped: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its last line."""
    csv.field_size_limit(limits.RECORD_BYTES)
    reader = csv.reader(itertools.chain(text, [_END]), delimiter=delimiter, skipinitialspace=True)
    line = skipped
    try:
        for row in reader:
            if row and row[-1].endswith(_END):
                if row == [_END]:
                    return
                raise UsageError(f"{path}: a quote that opens after line {line} is never closed.")
            line = skipped + reader.line_num
            if any(cells := list(map(str.strip, row))):
                yield line, cells
    except csv.Error as error:
        raise UsageError(f"{path}, after line {line}: {error}.") from error


def _unguarded(cell: str) -> str:
    if cell.startswith(("'", '="')) and (found := _GUARDED.fullmatch(cell)):
        return found[1] or found[2]
    return cell


def _data_rows(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]], context: ImportContext
) -> Iterator[Row]:
    # A first column without a name is the index that pandas writes.
    unnamed = [n for n, name in enumerate(header) if n and not name]
    for line, cells in rows:
        if cells == header:
            continue  # a script that appends wrote its header again
        if cells[0].startswith(_COMMENT) and not _has_number(cells[1:]):
            continue
        is_words = not cells[0].isdecimal() and not _has_number(cells)
        if is_words and sum(map(bool, cells)) > 1 and any(map(names.is_counter, cells)):
            raise UsageError(
                f"{path}, line {line}: a second header, unlike the first. "
                "Save each table as a file of its own."
            )
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. Put "
                "quotes around any cell that holds the delimiter."
            )
        if unnamed and any(cells[n] for n in unnamed if n < len(cells)):
            context.note(f"{path}: left out a column that has no name.")
            unnamed = []
        row = dict(itertools.compress(zip(header, cells, strict=False), cells))
        row.pop("", None)
        yield line, row
