"""Finds the columns that split a table's rows into runs, and a run's rows into series."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tracker.analysis import phrases
from tracker.importers import groups
from tracker.importers.groups import Index
from tracker.importers.source_run import SPLITS, ImportContext
from tracker.importers.tables import column_names as names
from tracker.importers.tables.column import Cell, Column
from tracker.importers.tables.column_roles import Roles
from tracker.importers.tables.table import Table, quoted
from tracker.logs.metric_values import NO_STEP

_NEVER_SPLIT = ("attempt", "trainstep", "source")  # in tracker's own export


@dataclass
class SplitColumns:
    runs: list[str] = field(default_factory=list)
    series: list[str] = field(default_factory=list)

    @property
    def all(self) -> list[str]:
        return self.runs + self.series


class _Steps:
    """How the steps would move if the rows were split by some columns."""

    def __init__(self, table: Table, roles: Roles) -> None:
        counters = sorted(roles.sure_counters or roles.counters, key=lambda c: c != roles.epoch)
        counts = [table.integers(counter) for counter in counters]
        self._table = table
        self._rows = np.flatnonzero(np.any([own != NO_STEP for own in counts], axis=0))
        self.count = len(self._rows)
        self._steps = _ranked([own[self._rows] for own in counts]) if self.count else self._rows
        keys, _ = roles.keys(table, roles.taken | set(roles.counters))
        self._curves = groups.numbered(table.groups([roles.run_id or roles.run_name]), keys)
        self._rise: dict[tuple[str, ...], bool] = {}

    def _curves_by(self, columns: Sequence[str]) -> Index:
        return groups.numbered(self._curves, self._table.groups(columns))[self._rows]

    def repeats(self, columns: Sequence[str]) -> int:
        if self.rise(columns):
            return 0
        return self.count - len(self._different(self._curves_by(columns))[0])

    def rise(self, columns: Sequence[str]) -> bool:
        if (key := tuple(columns)) not in self._rise:
            self._rise[key] = groups.rises(self._steps) or self._rise_in(self._curves_by(columns))
        return self._rise[key]

    def _rise_in(self, curves: Index) -> bool:
        steps = self._steps[order := groups.in_order(curves)]
        return bool(((steps[1:] > steps[:-1]) | groups.changes(curves[order])[1:]).all())

    def _different(self, curves: Index) -> tuple[Index, Index]:
        """The different pairs of a curve and a step, sorted."""
        order = np.argsort(self._steps, kind="stable")
        order = order[groups.in_order(curves[order])]
        curves, steps = curves[order], self._steps[order]
        is_new = groups.changes(curves) | groups.changes(steps)
        return curves[is_new], steps[is_new]

    @property
    def is_single(self) -> bool:
        return bool(self.count) and self._steps.min() == self._steps.max()

    def by_value(self, column: str) -> list[Index] | None:
        """The sorted steps of each value, unless most values have only one row."""
        values = groups.numbered(self._table.groups([column])[self._rows])
        if 2 * (int(values.max(initial=-1)) + 1) > self.count:
            return None
        values, steps = self._different(values)
        return np.split(steps, np.flatnonzero(groups.changes(values))[1:])


def _ranked(counts: list[Index]) -> Index:
    """One number for each row, in the order that tuples of the counts which it has would take."""
    if len(counts) == 1:
        return counts[0]
    tuples = np.array(counts)
    if (is_lacking := tuples == NO_STEP).any():
        tuples = np.take_along_axis(tuples, np.argsort(is_lacking, axis=0, kind="stable"), axis=0)
    order, ranks = np.lexsort(tuples[::-1]), np.empty(len(counts[0]), np.int64)
    ranks[order] = np.any([groups.changes(own[order]) for own in tuples], axis=0).cumsum()
    return ranks


def find_splits(table: Table, roles: Roles, context: ImportContext) -> SplitColumns:
    found, used = SplitColumns(), roles.taken | set(roles.counters)
    free = [column for column in table.columns if column not in used]
    if roles.state or (len(free) < 2 and not roles.value):
        return found
    candidates = [column for column in free if _may_split(table, column)]
    if not candidates:
        return found
    labels = [column for column in candidates if _holds_labels(table.columns[column])]
    steps = _Steps(table, roles)
    before_step = list(itertools.takewhile(lambda c: c not in roles.sure_counters, table.columns))

    found.series = [c for c in labels if _holds_splits(table.columns[c])]
    for column in names.all_of(names.TRIAL, labels):
        is_trial = column in before_step or names.bare(column) == "fold"
        if column not in found.series and (is_trial or not steps.rise(found.all)):
            found.runs.append(column)
    if steps.rise(found.all):
        return found
    repeats = steps.repeats(found.all)
    for column in names.all_of(names.SERIES, labels):
        if repeats and (left := steps.repeats([*found.all, column])) < repeats:
            found.series.append(column)
            repeats = left
    if swept := _swept_settings(table, steps, candidates, before_step, found.all):
        found.runs += swept
        columns = phrases.listed(list(map(quoted, swept)))
        context.note(f"{table.path}: steps start again with each {columns}, so each is a run.")
    return found


def _may_split(table: Table, column: str) -> bool:
    """Whether most rows have it, and they differ in it."""
    cells, name = table.columns[column], names.bare(column)
    if name in _NEVER_SPLIT or (2 * len(cells) < table.row_count and name not in names.SERIES):
        return False
    if len(cells) < table.row_count or not len(cells):
        return len(cells) > 0
    if (cells.codes >= 0).any():
        return cells.count_different() > 1
    return bool((cells.numbers != cells.numbers[0]).any())


def _holds_labels(column: Column) -> bool:
    numbers = column.numbers
    return bool(
        ((column.codes >= 0) | (np.isfinite(numbers) & (numbers == np.floor(numbers)))).all()
    )


def _holds_splits(column: Column) -> bool:
    return bool((column.codes >= 0).all()) and all(normalized(x) in SPLITS for x in column.spelled)


def _swept_settings(
    table: Table, steps: _Steps, candidates: list[str], before_step: list[str], known: list[str]
) -> list[str]:
    """Columns of no known name that together explain why steps repeat or go back."""
    found: list[str] = []
    repeats = steps.repeats(known)
    texts = [column for column in candidates if table.columns[column].texts]
    if not repeats and not steps.rise(known):
        few = (
            c
            for c in texts
            if c not in known and 2 * table.columns[c].count_different() <= steps.count
        )
        return next(([c] for c in few if c in before_step and steps.rise([*known, c])), [])
    for column in dict.fromkeys([*texts, *candidates]):
        if repeats and _may_be_setting(steps, column, column in texts, column in before_step):
            left = steps.repeats([*known, *found, column])
            found += [column] * (left < repeats)
            repeats = left
    return [] if repeats else found


def _may_be_setting(steps: _Steps, column: str, is_text: bool, is_before_step: bool) -> bool:
    """A metric also tells rows apart, but it does not keep one value from the first step on."""
    if steps.is_single:  # results, all taken at one step
        return is_text
    if (spans := steps.by_value(column)) is None:
        return False
    if is_text or is_before_step:
        return (is_text and is_before_step) or all(span[0] == spans[0][0] for span in spans)
    return len(spans[0]) > 1 and all(np.array_equal(span, spans[0]) for span in spans)


def normalized(cell: Cell) -> str:
    """A label without the differences that typing makes."""
    return re.sub(r"\s+", " ", unicodedata.normalize("NFKC", str(cell))).casefold().strip(" .")


def row_label(table: Table, columns: Sequence[str], row: int) -> str:
    """As in `train`, `fold=2` or `resnet/seed=1`."""
    return "/".join(filter(None, (_label(column, table.cell(column, row)) for column in columns)))


def _label(column: str, cell: Cell | None) -> str:
    if isinstance(cell, str):
        return normalized(cell) if normalized(cell) in SPLITS else cell
    return "" if cell is None else f"{column}={as_setting(cell)}"


def as_setting(cell: Cell) -> Cell:
    is_whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return int(cell) if is_whole else cell
