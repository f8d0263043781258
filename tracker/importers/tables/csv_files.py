"""Reads a CSV file. DuckDB finds its delimiter, and Python's reader its cells."""

import csv
import itertools
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import duckdb

from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.records import Reading
from tracker.importers.tables import names, numbers
from tracker.importers.tables.table import Cell, Row, Table, quoted, tabulated
from tracker.importers.text_files import lines

_END = "\0end"  # read as a last line, which a quote left open swallows
_SAMPLE = 200  # lines searched for the header
_REMARK = ("#", "```")
# What keeps a spreadsheet from running a cell, or from reformatting it.
_GUARDED = re.compile(r"""'(\s*[=+\-@\d\t\r].*)|="(.*)\"""", re.DOTALL)


def read(path: Path, reading: Reading) -> Table:
    csv.field_size_limit(limits.RECORD_BYTES)
    text = lines(path, reading.options.encoding, reading.advance)
    sample = list(itertools.islice(text, _SAMPLE))
    if not any(line.strip() for line in sample):
        raise UsageError(f"{path} is empty.")
    declared = re.match(r'"?sep=(.)', sample[0], re.IGNORECASE)
    delimiter = reading.options.delimiter or (declared and declared[1])
    start = _header_line(sample, delimiter or ",;\t|")
    if start is None:
        raise UsageError(
            f"{path} is not a table of metrics: it has no header above rows of numbers, such as "
            '"step,loss". For a delimiter other than , ; | or a tab, give --delimiter.'
        )
    if "\0" in sample[start]:
        raise UsageError(f"{path} is not text. If it is UTF-16, give --encoding utf-16.")
    sample[start] = sample[start].lstrip("# ")  # numpy.savetxt comments the header out
    delimiter = delimiter or _delimiter(sample[start])
    text = _whole_lines(path, itertools.chain(sample[start:], text), delimiter, reading)
    rows = _split(path, text, start, delimiter)
    line, header = next(rows, (start, []))
    columns = [name for name in header if name]
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise UsageError(
            f"{path}, line {line}: two columns are named {quoted(twice[0])}. Rename one."
        )
    named = _named(path, header, rows, reading)
    return tabulated(path, "csv", named, columns, decimal_point=delimiter != ";")


def _header_line(sample: list[str], delimiters: str) -> int | None:
    """DuckDB's own choice takes a title for the header, or skips rows that a wider one follows."""
    split = (re.split(f"[{re.escape(delimiters)}]", line) for line in sample)
    rows = {
        n: [cell for part in row if (cell := part.strip('"# \r\n'))] for n, row in enumerate(split)
    }
    filled = [n for n, cells in rows.items() if cells]
    numeric = {n for n in filled if any(map(numbers.readings, rows[n]))}
    likelihood = {}
    for index, n in enumerate(filled):
        below = [m for m in filled[index + 1 : index + 6] if not sample[m].startswith(_REMARK)]
        known = any(names.bare(cell) in names.KNOWN for cell in rows[n])
        if known or (n not in numeric and numeric.intersection(below)):
            counts = any(map(names.surely_counts, rows[n]))
            # Of two tables of steps the first is taken, so that the second is refused.
            width = 0 if counts else len(rows[n])
            wordy = len(rows[n]) > 1 and n not in numeric
            has_units = not counts and bool(below) and len(rows[below[0]]) == len(rows[n])
            above_numbers = bool(numeric.intersection(below[: 1 + has_units]))
            likelihood[n] = (wordy, counts, known, above_numbers, width)
    return max(likelihood, key=likelihood.__getitem__, default=None)


def _delimiter(header: str) -> str:
    """From the header alone, since decimal commas and damaged rows mislead the sniffer."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file, duckdb.connect() as database:
        print(header.rstrip("\r\n"), file=file, flush=True)
        try:
            query = "SELECT Delimiter FROM sniff_csv(?, header = true)"
            return str(database.execute(query, [file.name]).fetchall()[0][0])
        except duckdb.Error:
            return ","


def _whole_lines(
    path: Path, text: Iterator[str], delimiter: str, reading: Reading
) -> Iterator[str]:
    """A last line with no end and fewer cells than any other is still being written."""
    fewest = math.inf
    for line in text:
        marks = line.count(delimiter)
        if line.endswith(("\n", "\r")):
            fewest = min(fewest, marks or fewest)
        elif marks < fewest < math.inf and '"' not in line and numbers.plain(line[:1]) is not None:
            reading.note(f"{path}: left out the last line, which is cut short.")
            return
        yield line


def _split(
    path: Path, text: Iterator[str], line: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its last line. `line` lines came before."""
    reader = csv.reader(itertools.chain(text, [_END]), delimiter=delimiter, skipinitialspace=True)
    start = line
    try:
        for row in reader:
            if row == [_END]:
                return
            if row and row[-1].endswith(_END):
                raise UsageError(f"{path}: a quote that opens after line {line} is never closed.")
            line = start + reader.line_num
            if any(cells := [_unguarded(cell.strip()) for cell in row]):
                yield line, cells
    except csv.Error as error:
        raise UsageError(f"{path}, after line {line}: {error}.") from error


def _unguarded(cell: str) -> str:
    if cell.startswith(("'", '="')) and (found := _GUARDED.fullmatch(cell)):
        return found[1] or found[2]
    return cell


def _named(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]], reading: Reading
) -> Iterator[Row]:
    # A first column without a name is the index that pandas writes.
    unnamed = [n for n, name in enumerate(header) if n and not name]
    for line, cells in rows:
        if cells == header:
            continue  # a script that appends wrote its header again
        if cells[0].startswith(_REMARK) and not any(map(numbers.readings, cells[1:])):
            continue
        if _is_header(cells):
            raise UsageError(
                f"{path}, line {line}: a second header, unlike the first. "
                "Save each table as a file of its own."
            )
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. Put "
                "quotes around any cell that holds the delimiter."
            )
        if any(cells[n] for n in unnamed if n < len(cells)):
            reading.note(f"{path}: left out a column that has no name.")
            unnamed = []
        row: dict[str, Cell] = {n: c for n, c in zip(header, cells, strict=False) if n and c}
        yield line, row


def _is_header(cells: list[str]) -> bool:
    if any(map(numbers.plain, cells)) or any(map(numbers.readings, cells)):
        return False
    return sum(map(bool, cells)) > 1 and any(map(names.surely_counts, cells))
