"""Splits the rows of a CSV file into cells, a block of lines at a time.

Arrow splits a block in which each line is a whole row with a number. Any other goes to Python's
reader, since Arrow gives no line numbers, refuses short rows and keeps the quotes of `1,  "a,b"`.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.csv
from pyarrow import compute

from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.groups import Index
from tracker.importers.source_run import ImportContext
from tracker.importers.tables import column_names as names
from tracker.importers.tables.column import Column
from tracker.importers.tables.plain_numbers import cast_cells
from tracker.importers.tables.table import Table, check_row_count, quoted, stacked
from tracker.importers.text import lines

COMMENT = ("#", "```")
_END = "\0end"  # read as a last line, which a quote left open swallows
_BYTES_A_COLUMN = 1 << 16  # in a block, so that a wide file's arrays are not too short to pay
# Enough to tell a row of data from a header. `numbers` reads the values.
_NUMBER = re.compile(
    r"(?:[\w.<: ]*[(\[]+)?[-+\u2212\u2013]?\.?\d[\d\s.,'\u2019]*(?:e[-+]?\d+)?(?:[%-]|[\])].*)?"
    r"|[-+]?(?:nan|inf|infinity|∞)|true|false|(?:tf\.|<tf\.|tensor\(|array\().*",
    re.IGNORECASE,
)
# What keeps a spreadsheet from running a cell, or from reformatting it.
_GUARDED = re.compile(r"""'(\s*[=+\-@\d\t\r].*)|="(.*)\"""", re.DOTALL)


def has_number(cells: list[str]) -> bool:
    return any(len(cell) <= 400 and _NUMBER.fullmatch(cell) for cell in cells)


class Rows:
    def __init__(
        self,
        path: Path,
        blocks: Iterator[str],
        skipped: int,
        delimiter: str,
        context: ImportContext,
    ) -> None:
        """The first block is the header's line, which has `skipped` lines above it."""
        self._path, self._blocks, self._delimiter, self._context = path, blocks, delimiter, context
        self._line = skipped  # the number of the last that was read
        self._pending: deque[str] = deque()  # lines that Python's reader is yet to get
        self._fewest = 0  # delimiters in a line
        self._header: list[str] = []
        self._unnamed: list[int] = []
        self._parts: dict[str, list[Column]] = {}
        self._lines: list[Index] = [np.zeros(0, np.int64)]
        self._count = 0

    def table(self) -> Table:
        while block := self._next_block():
            if not (self._header and self._add_regular(block)):
                self._pending.extend(lines(block))
                self._add_rows(list(self._data_rows()))
        columns, lines_of = stacked(self._parts, self._count), np.concatenate(self._lines)
        return Table(self._path, "csv", columns, lines_of, decimal_point=self._delimiter != ";")

    def _next_block(self) -> str:
        wanted = min(_BYTES_A_COLUMN * len(self._header), limits.RECORD_BYTES)
        found = [next(self._blocks, "")]
        while found[-1] and sum(map(len, found)) < wanted:
            found.append(next(self._blocks, ""))
        block = "".join(found)
        if (end := max(block.rfind("\n"), block.rfind("\r")) + 1) not in (0, len(block)):
            self._blocks = iter([block[end:]])  # a last line with no end is judged on its own
            return block[:end]
        return block

    def _add_regular(self, block: str) -> bool:
        """False, with nothing added, unless Arrow is sure to split it as Python's reader would."""
        if (cells := self._split_by_arrow(block)) is None:
            return False
        count = len(cells[0])
        columns = self._columns(cells)
        has_a_number = np.zeros(count, bool)
        for name, column in columns.items():
            if not has_number([name]):  # or a repeated header would pass for numbers
                has_a_number[column.rows[column.codes < 0] - self._count] = True
                if has_a_number.all():
                    break
        if not has_a_number.all() or any(
            compute.binary_length(cells[n]).sum().as_py() for n in self._unnamed
        ):
            return False
        self._add(columns, np.arange(self._line + 1, self._line + 1 + count))
        self._line += count
        self._count_delimiters(len(cells) - 1)
        return True

    def _split_by_arrow(self, block: str) -> list[Any] | None:
        delimiter, width = self._delimiter, len(self._header)
        has_quotes = '"' in block
        if not (block.endswith(("\n", "\r")) and delimiter.isascii()) or delimiter in " \0":
            return None
        if "\ufeff" in block or (has_quotes and ' "' in block):
            return None
        if has_quotes:  # a row that a quote left open would swallow
            block += delimiter.join("0" * width) + "\n"
        data, columns = block.encode(errors="replace"), list(map(str, range(width)))
        try:
            table = pyarrow.csv.read_csv(
                pyarrow.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=columns
                ),
                pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(columns, pyarrow.string())
                ),
            )
        except pyarrow.ArrowInvalid:
            return None
        if has_quotes and len(table) != len(data.splitlines()):
            return None
        cells = [
            own.chunk(0) if own.num_chunks == 1 else own.combine_chunks() for own in table.columns
        ]
        cells = [own[: len(table) - has_quotes] for own in cells]
        return list(map(compute.ascii_trim_whitespace, cells)) if " " in block else cells

    def _add_rows(self, rows: list[tuple[int, list[str]]]) -> None:
        if rows:
            columns = zip(*(cells for _, cells in rows), strict=True)
            cells = [_as_arrow(column) for column in columns]
            self._add(self._columns(cells), np.array([line for line, _ in rows]))

    def _columns(self, cells: list[Any]) -> dict[str, Column]:
        rows = np.arange(self._count, self._count + len(cells[0]), dtype=np.int32)
        named = ((name, own) for name, own in zip(self._header, cells, strict=True) if name)
        return {
            name: cast_cells(own, rows, _cleaned, names.may_be_label(name)) for name, own in named
        }

    def _add(self, columns: dict[str, Column], lines_of: Index) -> None:
        self._count += len(lines_of)
        check_row_count(self._path, self._count)
        self._lines.append(lines_of)
        for name, column in columns.items():
            self._parts[name].append(column)

    def _data_rows(self) -> Iterator[tuple[int, list[str]]]:
        path = self._path
        for line, written in self._split():
            cells, header = list(map(_cleaned, written)), self._header
            if not header:
                self._take_header(line, cells)
                continue
            if cells == header:
                continue  # a script that appends wrote its header again
            if cells[0].startswith(COMMENT) and not has_number(cells[1:]):
                continue
            is_words = not cells[0].isdecimal() and not has_number(cells)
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
            if any(cells[n] for n in self._unnamed if n < len(cells)):
                self._context.note(f"{path}: left out a column that has no name.")
                self._unnamed = []
            yield line, written[: len(header)] + [""] * (len(header) - len(written))

    def _take_header(self, line: int, header: list[str]) -> None:
        named = Counter(filter(None, header))
        if twice := [name for name, count in named.items() if count > 1]:
            raise UsageError(
                f"{self._path}, line {line}: two columns are named {quoted(twice[0])}. Rename one."
            )
        self._header, self._parts = header, {name: [] for name in named}
        # A first column without a name is the index that pandas writes.
        self._unnamed = [n for n, name in enumerate(header) if n and not name]

    def _split(self) -> Iterator[tuple[int, list[str]]]:
        """Each pending row that is not blank, with the number of its last line."""
        csv.field_size_limit(limits.RECORD_BYTES)
        reader = csv.reader(self._more_lines(), delimiter=self._delimiter, skipinitialspace=True)
        skipped = self._line
        try:
            while self._pending and (row := next(reader)) != [_END]:
                if row and row[-1].endswith(_END):
                    raise UsageError(
                        f"{self._path}: a quote that opens after line {self._line} is never closed."
                    )
                self._line = skipped + reader.line_num
                if any(cells := list(map(str.strip, row))):
                    yield self._line, cells
        except csv.Error as error:
            raise UsageError(f"{self._path}, after line {self._line}: {error}.") from error

    def _more_lines(self) -> Iterator[str]:
        """Also those of later blocks, for a quote that goes on there."""
        line = ""
        while line is not _END:
            if not self._pending:
                self._pending.extend(lines(self._next_block()))
            line = self._pending.popleft() if self._pending else _END
            marks = line.count(self._delimiter)
            if line.endswith(("\n", "\r")):
                self._count_delimiters(marks)
            # A last line with no end and fewer cells than any other is still being written.
            elif marks < self._fewest and '"' not in line and line[0].isdecimal():
                self._context.note(f"{self._path}: left out the last line, which is cut short.")
                line = _END
            yield line

    def _count_delimiters(self, marks: int) -> None:
        self._fewest = min(self._fewest or marks, marks or self._fewest)


def _cleaned(cell: str) -> str:
    if (cell := cell.strip()).startswith(("'", '="')) and (found := _GUARDED.fullmatch(cell)):
        return found[1] or found[2]
    return cell


def _as_arrow(cells: tuple[str, ...]) -> Any:
    encoded = [cell.encode(errors="replace") for cell in cells]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(b"".join(encoded))]
    return pyarrow.Array.from_buffers(pyarrow.string(), len(cells), buffers)
