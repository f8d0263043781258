"""Finds a CSV file's delimiter and header, and reads the rows below it."""

import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tracker.errors import UsageError
from tracker.exchange import limits
from tracker.exchange.records import Reading
from tracker.exchange.tables import numbers
from tracker.exchange.tables.table import KEY, KNOWN, RUN_NAME, STEP, Cell, Row, Table, bare, quoted
from tracker.exchange.text_files import lines

_DELIMITERS = ",;\t|"
_END = "\0end"  # read as a last line, which a quote left open swallows
_SAMPLE = 200  # lines searched for the header
_EVIDENCE = 5  # rows below a line that show whether it is the header
# What keeps a spreadsheet from running a cell, or from reformatting it.
_GUARDED = re.compile(r"""'(\s*[=+\-@\d\t\r].*)|="(.*)\"""", re.DOTALL)


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    names: list[str]
    likelihood: tuple[int, ...]
    steps: set[str]  # the step columns that it names, if numbers follow it at once


def read(path: Path, reading: Reading) -> Table:
    csv.field_size_limit(limits.RECORD_BYTES)
    sample = list(itertools.islice(lines(path, reading.options.encoding), _SAMPLE))
    if not any(line.strip() for line in sample):
        raise UsageError(f"{path} is empty.")
    declared = re.match(r'"?sep=(.)', sample[0], re.IGNORECASE)
    delimiters = reading.options.delimiter or (declared[1] if declared else _DELIMITERS)
    headers = [header for delimiter in delimiters for header in _headers(sample, delimiter)]
    if not headers:
        raise UsageError(
            f"{path} is not a table of metrics: it has no header above rows of numbers, such as "
            '"step,loss". For a delimiter other than , ; | or a tab, give --delimiter.'
        )
    best = max(headers, key=lambda header: header.likelihood)
    # An earlier table of steps is no title, and must not be skipped like one.
    header = next(
        (h for h in headers if h.delimiter == best.delimiter and h.steps & best.steps), best
    )
    if any("\0" in name for name in header.names):
        raise UsageError(f"{path} is not text. If it is UTF-16, give --encoding utf-16.")
    columns = [name for name in header.names if name]
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise UsageError(
            f"{path}, line {header.line}: two columns are named {quoted(twice[0])}. Rename one."
        )
    rows = functools.partial(_rows, path, header)
    return Table(path, "csv", columns, rows, decimal_point=header.delimiter != ";")


def _split(text: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its last line."""
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [_unguarded(cell.strip()) for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _unguarded(cell: str) -> str:
    if cell.startswith(("'", '="')) and (found := _GUARDED.fullmatch(cell)):
        return found[1] or found[2]
    return cell


def _headers(sample: list[str], delimiter: str) -> Iterator[_Header]:
    """Every line that might be the header. Titles and notes above it might too, but less so."""
    try:
        rows = list(_split(sample, delimiter))
    except csv.Error:
        return
    numeric = [any(map(numbers.number, cells)) for _, cells in rows]
    for index, (line, cells) in enumerate(rows):
        names = [cells[0].lstrip("# "), *cells[1:]]  # numpy.savetxt comments the header out
        known = any(bare(name) in KNOWN for name in names)
        below = slice(index + 1, index + 1 + _EVIDENCE)
        if not known and (numeric[index] or not any(numeric[below])):
            continue
        filled, steps = sum(map(bool, names)), _step_names(names)
        above_numbers = any(numeric[below][:1])
        fitting = sum(filled <= len(row) <= len(names) + 1 for _, row in rows[below])
        likelihood = (
            filled > 1 and not numeric[index],
            bool(steps),
            known,
            2 * fitting >= len(rows[below]),
            filled,
            above_numbers,
            all(len(row) <= len(names) for _, row in rows[below]),
        )
        yield _Header(delimiter, line, names, likelihood, steps if above_numbers else set())


def _step_names(cells: list[str]) -> set[str]:
    """Empty unless the row could be a header."""
    if any(map(numbers.plain, cells)) or any(map(numbers.number, cells)):
        return set()
    return set(map(bare, cells)).intersection(STEP)


def _rows(path: Path, header: _Header, reading: Reading) -> Iterator[Row]:
    names, line, unnamed = header.names, header.line, False
    labels = {name for name in names if bare(name) in RUN_NAME + KEY}  # a run may be called "none"
    text = itertools.islice(lines(path, reading.options.encoding, reading.advance), line, None)
    try:
        for offset, cells in _split(itertools.chain(text, [_END]), header.delimiter):
            if cells == [_END]:
                break
            if cells[-1].endswith(_END):
                raise UsageError(f"{path}: a quote that opens after line {line} is never closed.")
            line = header.line + offset
            if cells == names:
                continue  # a script that appends wrote its header again
            if cells[0].startswith("#") and not any(map(numbers.number, cells[1:])):
                continue
            if sum(map(bool, cells)) > 1 and _step_names(cells):
                raise UsageError(
                    f"{path}, line {line}: a second header, unlike that of line {header.line}. "
                    "Save each table as a file of its own."
                )
            if any(cells[len(names) :]):
                raise UsageError(
                    f"{path}, line {line}: {len(cells)} cells under a header of {len(names)}. Put "
                    f"quotes around any cell that holds {quoted(header.delimiter)}."
                )
            row: dict[str, Cell] = {
                name: cell
                for name, cell in zip(names, cells, strict=False)
                if cell and (name in labels or cell.casefold() not in numbers.MISSING)
            }
            # A first column without a name is the index that pandas writes.
            if row.pop("", None) and not unnamed:
                unnamed = any(
                    cell and not name for name, cell in zip(names[1:], cells[1:], strict=False)
                )
            yield line, row
    except csv.Error as error:
        raise UsageError(f"{path}, after line {line}: {error}.") from error
    if unnamed:
        reading.note(f"{path}: left out a column that has no name.")
