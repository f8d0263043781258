"""Finds the columns that split a table's rows into runs, and a run's rows into series."""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from tracker.analysis import phrases
from tracker.importers.records import SPLITS, Reading
from tracker.importers.tables import names
from tracker.importers.tables.layout import Layout
from tracker.importers.tables.table import Cell, Table, quoted

_RETRIES = ("attempt", "trainstep", "source")  # in tracker's own export


@dataclass
class Splitting:
    runs: list[str] = field(default_factory=list)
    series: list[str] = field(default_factory=list)


class _Places:
    """Where each row lies, to count the rows that lie on another."""

    def __init__(self, table: Table, layout: Layout) -> None:
        counters = sorted(layout.sure or layout.counters, key=lambda c: c != layout.epoch)
        leaving = layout.taken | set(layout.counters)
        kinds: dict[Hashable, int] = {}  # rows of one run with the same keys
        self.rows: list[tuple[int, tuple[int, ...], dict[str, Cell]]] = []
        for _, cells in table.rows:
            place = tuple(at for c in counters if isinstance(at := cells.get(c), int))
            if place:
                run = cells.get(layout.run_id or layout.run_name or "")
                kind = kinds.setdefault((run, *layout.values(cells, leaving)), len(kinds))
                self.rows.append((kind, place, cells))

    def _grouped(self, columns: Sequence[str]) -> Iterable[list[tuple[int, ...]]]:
        groups = defaultdict(list)
        for kind, place, cells in self.rows:
            groups[(kind, *map(cells.get, columns))].append(place)
        return groups.values()

    def repeats(self, columns: Sequence[str]) -> int:
        return sum(len(places) - len(set(places)) for places in self._grouped(columns))

    def rise(self, columns: Sequence[str]) -> bool:
        return all(a < b for group in self._grouped(columns) for a, b in itertools.pairwise(group))

    def by_value(self, column: str) -> list[set[tuple[int, ...]]]:
        found = defaultdict(set)
        for _, place, cells in self.rows:
            found[cells.get(column)].add(place)
        return list(found.values())


def splitting(table: Table, layout: Layout, reading: Reading) -> Splitting:
    found = Splitting()
    free = [c for c in table.columns if c not in layout.taken and c not in layout.counters]
    if layout.state or (len(free) < 2 and not layout.value):
        return found
    filled = Counter(column for _, cells in table.rows for column in cells)
    usual = (c for c in free if 2 * filled[c] >= len(table.rows) or names.bare(c) in names.SERIES)
    values = {c: set(table.cells(c)) for c in usual if names.bare(c) not in _RETRIES}
    values = {
        c: seen for c, seen in values.items() if len(seen) + (filled[c] < len(table.rows)) > 1
    }
    labels = [c for c, seen in values.items() if all(map(_is_label, seen))]
    places = _Places(table, layout)
    first = min(map(table.columns.index, layout.sure), default=len(table.columns))

    found.series += (c for c in labels if {word(v) for v in values[c]} <= SPLITS)
    for column in names.all_of(names.TRIAL, labels):
        if column not in found.series and (
            table.columns.index(column) < first
            or names.bare(column) == "fold"
            or not places.rise(found.runs + found.series)
        ):
            found.runs.append(column)
    repeats = places.repeats(found.runs + found.series)
    for column in names.all_of(names.SERIES, labels):
        if repeats and (left := places.repeats([*found.runs, *found.series, column])) < repeats:
            found.series.append(column)
            repeats = left
    if guessed := _settings(places, values, table.columns[:first], found.runs + found.series):
        found.runs += guessed
        columns = phrases.listed(list(map(quoted, guessed)))
        reading.note(f"{table.path}: steps start again with each {columns}, so each is a run.")
    return found


def _settings(
    places: _Places, values: dict[str, set[Cell]], leading: list[str], known: list[str]
) -> list[str]:
    """Columns of no known name that together explain why steps repeat or go back."""
    found: list[str] = []
    repeats = places.repeats(known)
    texts = [column for column in values if str in map(type, values[column])]
    if not repeats and not places.rise(known):
        few = (c for c in texts if c not in known and 2 * len(values[c]) <= len(places.rows))
        return next(([c] for c in few if c in leading and places.rise([*known, c])), [])
    for column in dict.fromkeys([*texts, *values]):
        if repeats and _may_be_setting(places, column, column in texts, column in leading):
            left = places.repeats([*known, *found, column])
            found += [column] * (left < repeats)
            repeats = left
    return [] if repeats else found


def _is_label(cell: Cell) -> bool:
    return not isinstance(cell, float) or cell.is_integer()


def _may_be_setting(places: _Places, column: str, is_text: bool, leads: bool) -> bool:
    """A metric also tells rows apart, but it does not keep one value from the first step on."""
    spans = places.by_value(column)
    if len(set().union(*spans)) == 1:  # results, all taken at one step
        return is_text
    if 2 * len(spans) > len(places.rows):
        return False
    if is_text or leads:
        return (is_text and leads) or len({min(span) for span in spans}) == 1
    return len(spans[0]) > 1 and all(span == spans[0] for span in spans)


def word(cell: Cell) -> str:
    """A label without what typing adds to it."""
    return re.sub(r"\s+", " ", unicodedata.normalize("NFKC", str(cell))).casefold().strip(" .")


def label(cells: dict[str, Cell], columns: Sequence[str]) -> str:
    """As in `train`, `fold=2` or `resnet/seed=1`."""
    parts = []
    for column in columns:
        if isinstance(cell := cells.get(column), str):
            parts.append(word(cell) if word(cell) in SPLITS else cell)
        elif cell is not None:
            parts.append(f"{column}={setting(cell)}")
    return "/".join(parts)


def setting(cell: Cell) -> Cell:
    return (
        int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell
    )
