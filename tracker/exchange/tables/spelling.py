"""Reads a table's cells, settling `1,234` and `01/02/2024` by the rest of the file."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from tracker.exchange.records import Reading
from tracker.exchange.tables import dates, numbers
from tracker.exchange.tables.table import Cell, Table, bare, quoted

_NO_STEPS = 2**63  # the first that the store cannot hold


class Spelling:
    def __init__(self, table: Table, reading: Reading) -> None:
        self._table = table
        self._options = reading.options
        self._quietly = reading.quietly()

    def number(self, line: int, column: str, cell: Cell, whole: bool = False) -> float | None:
        """None for a cell that is text. A `whole` column holds no fractions."""
        if not isinstance(cell, str):
            return cell
        if (value := numbers.plain(cell)) is not None:
            return value
        if (read := numbers.number(cell)) is None:
            return None
        if read.point is None or read.comma is None or str(read.point) == str(read.comma):
            return read.comma if read.point is None else read.point
        if whole and read.point.is_integer() != read.comma.is_integer():
            return read.point if read.point.is_integer() else read.comma
        mark = self._options.decimal or self._decimal_mark(column, cell)
        if mark is None:
            raise self._table.refusal(
                line,
                f"{quoted(cell)} in column {quoted(column)} may be {read.point:g} or "
                f"{read.comma:g}. Give the decimal mark: --decimal . or --decimal ,",
            )
        return read.point if mark == "." else read.comma

    def step(self, line: int, column: str, cell: Cell) -> int | None:
        """None for a cell that is text."""
        if isinstance(cell, str) and len(cell) < 20 and cell.isdecimal():
            cell = int(cell)  # exact, where a float would not be
        if (value := self.number(line, column, cell, whole=True)) is None:
            return None
        if not abs(value) < _NO_STEPS or value != int(value):
            raise self._table.refusal(
                line,
                f"{quoted(cell)} in column {quoted(column)} is not a step, which is a whole number "
                "below 2^63. Name another column with --step-column.",
            )
        return int(value)

    def is_time(self, column: str, cell: Cell) -> bool:
        """Whether a column that starts with `cell` tells when, rather than for how long."""
        if isinstance(cell, str) and (read := numbers.number(cell)):
            cell = read.point or read.comma or 0
        if isinstance(cell, str):
            return dates.is_date(cell)
        return dates.from_number(cell, _may_be_days(column)) is not None

    def time(self, line: int, column: str, cell: Cell) -> float:
        if (value := self.number(line, column, cell)) is not None:
            seconds = dates.from_number(value, _may_be_days(column))
        else:
            seconds = dates.from_text(str(cell), self._date_order(line, column, str(cell)))
        if seconds is None:
            raise self._table.refusal(
                line,
                f"{quoted(cell)} in column {quoted(column)} is not a date that tracker can read. "
                f"Write it as in {dates.EXAMPLE}.",
            )
        return seconds

    def _decimal_mark(self, column: str, cell: str) -> str | None:
        in_column, in_file = self._marks
        marks = in_column[column]
        if not marks:
            # A list such as "1,2" in another column must not turn this one's 2.345 into 2345.
            usual = {"."} if self._table.decimal_point and "," not in cell else set()
            marks = in_file | usual
        return next(iter(marks)) if len(marks) == 1 else None

    def _date_order(self, line: int, column: str, cell: str) -> str | None:
        if self._options.date_order or not dates.orders(cell):
            return self._options.date_order
        if len(self._orders[column]) != 1:
            raise self._table.refusal(
                line,
                f"{quoted(cell)} in column {quoted(column)} may start with the day or the month. "
                "Say which: --date-order dmy or --date-order mdy",
            )
        return next(iter(self._orders[column]))

    @cached_property
    def _marks(self) -> tuple[dict[str, set[str]], set[str]]:
        """The decimal marks that are proven in each column, and in any."""
        proven: dict[str, set[str]] = defaultdict(set)
        for column, text in self._texts():
            if (read := numbers.number(text)) and read.mark:
                proven[column].add(read.mark)
        return proven, set().union(*proven.values())

    @cached_property
    def _orders(self) -> dict[str, set[str]]:
        proven: dict[str, set[str]] = defaultdict(set)
        for column, text in self._texts():
            if len(orders := dates.orders(text)) == 1:
                proven[column] |= orders
        return proven

    def _texts(self) -> Iterator[tuple[str, str]]:
        for _, cells in self._table.rows(self._quietly):
            yield from ((column, cell) for column, cell in cells.items() if isinstance(cell, str))


def _may_be_days(column: str) -> bool:
    return bare(column) not in ("time", "walltime")
