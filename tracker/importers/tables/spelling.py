"""Turns a table's cells into numbers and times. The rest of the file settles a doubt."""

import re
import unicodedata
from collections import defaultdict

from tracker.importers.records import Options
from tracker.importers.tables import dates, names, numbers
from tracker.importers.tables.table import Cell, Table, quoted

_MISSING = frozenset({"na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "–", "—"})
_DASHES = _MISSING - {"na", "none"}  # those two may be a setting's value
_OF_TOTAL = re.compile(r"(?:[a-z]+:? *)?\[?([\d,]+)(?: *(?:/|of) *[\d,]+)?\]?", re.IGNORECASE)
_CLOCK = re.compile(r"\d{1,2}:\d\d")


def read_numbers(table: Table, options: Options) -> None:
    """In place. Text stays as it is, and a cell that stands for no value is removed."""
    labels = set(names.all_of(names.RUN_ID + names.RUN_NAME, table.columns))
    labels.update(c for c in names.all_of(names.KEY, table.columns) if _has_words(table.cells(c)))
    counters = {c for c in table.columns if names.counter(c) or c == options.step_column}
    proven: dict[str, set[str]] = defaultdict(set)  # the decimal marks that each column shows
    worded: set[str] = set()
    unsure: list[tuple[int, dict[str, Cell], str, dict[str, float]]] = []
    missing: list[tuple[dict[str, Cell], str]] = []
    for line, cells in table.rows:
        for column, cell in cells.items():
            if column in counters and str(cell).casefold() == "nan":  # pandas' empty cell
                missing.append((cells, column))
                continue
            if not isinstance(cell, str):
                continue
            if not cell.isascii():  # macOS spells accents apart, which would split one name
                cells[column] = unicodedata.normalize("NFC", cell)
            if column in labels:
                continue
            if (value := numbers.plain(cell)) is not None:
                cells[column] = value
                if "." in cell:
                    proven[column].add(".")
                continue
            if column in counters and (counted := _OF_TOTAL.fullmatch(cell)):
                cell = counted[1]
            if read := numbers.readings(cell):
                if len(set(map(repr, read.values()))) > 1:
                    unsure.append((line, cells, column, read))
                else:
                    cells[column] = next(iter(read.values()))
                    proven[column].update(read if len(read) == 1 else ())
            elif cell.casefold() in _MISSING:
                missing.append((cells, column))
            else:
                worded.add(column)
    for cells, column in missing:
        if column in proven or column not in worded or str(cells[column]).casefold() in _DASHES:
            del cells[column]
    in_file = set().union(*proven.values())
    for line, cells, column, read in unsure:
        # A list such as "1,2" in another column must not turn this one's 2.345 into 2345.
        usual = {"."} if table.decimal_point and "," not in str(cells[column]) else set()
        marks = set(options.decimal or proven[column] or in_file | usual)
        if len(marks) != 1 and column in counters:
            marks = {mark for mark, value in read.items() if value.is_integer()}
        if len(marks) != 1:
            raise table.refusal(
                line,
                f"{quoted(cells[column])} in column {quoted(column)} may be {read['.']:g} or "
                f"{read[',']:g}. Give the decimal mark: --decimal . or --decimal ,",
            )
        cells[column] = read[marks.pop()]


def _has_words(cells: list[Cell]) -> bool:
    texts = {cell for cell in cells if isinstance(cell, str) and cell.casefold() not in _MISSING}
    return not all(map(numbers.readings, texts))


def read_times(table: Table, options: Options) -> str | None:
    """Puts Unix time in the column that tells when, rather than for how long, and returns it."""
    firsts = {c: table.cells(c)[:1] for c in names.all_of(names.TIME, table.columns)}
    column = next((c for c, cell in firsts.items() if cell and _seconds(c, cell[0])), None)
    if column is None:
        return None
    clock = None
    if ":" not in str(firsts[column][0]):
        clock = next((c for c, cell in firsts.items() if cell and _CLOCK.match(str(cell[0]))), None)
    possible = (dates.orders(cell) for cell in table.cells(column) if isinstance(cell, str))
    proven = {order for orders in possible if len(orders) == 1 for order in orders}
    order = options.date_order or (proven.pop() if len(proven) == 1 else None)
    for line, cells in table.rows:
        if (cell := cells.get(column)) is None:
            continue
        if clock in cells:
            cell = f"{cell} {cells.pop(clock)}"
        is_ordered = isinstance(cell, str) and dates.orders(cell)
        if is_ordered and not order:
            raise table.refusal(
                line,
                f"{quoted(cell)} in column {quoted(column)} may start with the day or the month. "
                "Say which: --date-order dmy or --date-order mdy",
            )
        if (seconds := _seconds(column, cell, order if is_ordered else None)) is None:
            raise table.refusal(
                line,
                f"{quoted(cell)} in column {quoted(column)} is not a date that tracker can read. "
                f"Write it as in {dates.EXAMPLE}.",
            )
        cells[column] = seconds
    return column


def _seconds(column: str, cell: Cell, order: str | None = None) -> float | None:
    if isinstance(cell, str):
        return dates.from_text(cell, order)
    return dates.from_number(cell, in_days=names.bare(column) not in ("time", "walltime"))
