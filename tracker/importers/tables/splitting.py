"""Finds the columns that split a table's rows into runs, and a run's rows into series."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from tracker.analysis import phrases
from tracker.importers.source_run import SPLITS, ImportContext
from tracker.importers.tables import column_names as names
from tracker.importers.tables.column_roles import Roles
from tracker.importers.tables.table import Cell, Table, quoted

_NEVER_SPLIT = ("attempt", "trainstep", "source")  # in tracker's own export
_Step = tuple[int, ...]  # a row's counters, the epoch first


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
        self._table = table
        self._steps: list[_Step] = [
            tuple(n for n in counts if n is not None) if None in counts else counts
            for counts in zip(*map(table.integers, counters), strict=True)
        ]
        self._run = table.by_row(roles.run_id or roles.run_name)
        self._keys = roles.keys(table, roles.taken | set(roles.counters))
        self.count = sum(map(bool, self._steps))

    def _rows(self, columns: Sequence[str]) -> Iterator[tuple[Hashable, _Step]]:
        """Each step, after the curve that it would belong to."""
        curves = zip(self._run, self._keys, *map(self._table.by_row, columns), strict=True)
        return itertools.compress(zip(curves, self._steps, strict=False), self._steps)

    def repeats(self, columns: Sequence[str]) -> int:
        return 0 if self.rise(columns) else self.count - len(set(self._rows(columns)))

    def rise(self, columns: Sequence[str]) -> bool:
        last: dict[Hashable, _Step] = {}
        for curve, step in self._rows(columns):
            if step <= last.get(curve, ()):
                return False
            last[curve] = step
        return True

    def by_value(self, column: str) -> list[set[_Step]]:
        found = defaultdict(set)
        for cell, step in zip(self._table.by_row(column), self._steps, strict=False):
            if step:
                found[cell].add(step)
        return list(found.values())


def find_splits(table: Table, roles: Roles, context: ImportContext) -> SplitColumns:
    found, used = SplitColumns(), roles.taken | set(roles.counters)
    free = [column for column in table.columns if column not in used]
    if roles.state or (len(free) < 2 and not roles.value):
        return found
    candidates = [column for column in free if _may_split(table, column)]
    labels = [column for column in candidates if all(map(_is_label, table.column(column)))]
    steps = _Steps(table, roles)
    before_step = table.columns[: min(map(table.columns.index, roles.sure_counters), default=None)]

    found.series = [c for c in labels if all(normalized(x) in SPLITS for x in set(table.column(c)))]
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
    cells, name = table.column(column), names.bare(column)
    if name in _NEVER_SPLIT or (2 * len(cells) < table.row_count and name not in names.SERIES):
        return False
    return 0 < len(cells) < table.row_count or any(cell != cells[0] for cell in cells)


def _is_label(cell: Cell) -> bool:
    return not isinstance(cell, float) or cell.is_integer()


def _swept_settings(
    table: Table, steps: _Steps, candidates: list[str], before_step: list[str], known: list[str]
) -> list[str]:
    """Columns of no known name that together explain why steps repeat or go back."""
    found: list[str] = []
    repeats = steps.repeats(known)
    texts = [column for column in candidates if str in map(type, table.column(column))]
    if not repeats and not steps.rise(known):
        few = (c for c in texts if c not in known and 2 * len(set(table.column(c))) <= steps.count)
        return next(([c] for c in few if c in before_step and steps.rise([*known, c])), [])
    for column in dict.fromkeys([*texts, *candidates]):
        if repeats and _may_be_setting(steps, column, column in texts, column in before_step):
            left = steps.repeats([*known, *found, column])
            found += [column] * (left < repeats)
            repeats = left
    return [] if repeats else found


def _may_be_setting(steps: _Steps, column: str, is_text: bool, is_before_step: bool) -> bool:
    """A metric also tells rows apart, but it does not keep one value from the first step on."""
    spans = steps.by_value(column)
    if len(set().union(*spans)) == 1:  # results, all taken at one step
        return is_text
    if 2 * len(spans) > steps.count:
        return False
    if is_text or is_before_step:
        return (is_text and is_before_step) or len({min(span) for span in spans}) == 1
    return len(spans[0]) > 1 and all(span == spans[0] for span in spans)


def normalized(cell: Cell) -> str:
    """A label without the differences that typing makes."""
    return re.sub(r"\s+", " ", unicodedata.normalize("NFKC", str(cell))).casefold().strip(" .")


def row_labels(table: Table, columns: Sequence[str]) -> list[str]:
    """For each row, as in `train`, `fold=2` or `resnet/seed=1`."""
    rows = list(zip(*map(table.by_row, columns), strict=True)) or [()] * table.row_count
    labels = {row: "/".join(filter(None, map(_label, columns, row))) for row in set(rows)}
    return [labels[row] for row in rows]


def _label(column: str, cell: Cell | None) -> str:
    if isinstance(cell, str):
        return normalized(cell) if normalized(cell) in SPLITS else cell
    return "" if cell is None else f"{column}={as_setting(cell)}"


def as_setting(cell: Cell) -> Cell:
    is_whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return int(cell) if is_whole else cell
