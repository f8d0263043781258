"""The numbers and the text in a run's rows, as the writer takes them."""

import functools
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tracker.analysis import phrases
from tracker.importers import groups
from tracker.importers.groups import Index
from tracker.importers.source_run import ImportContext, Media, Record
from tracker.importers.tables import column_names as names
from tracker.importers.tables import dates
from tracker.importers.tables.column import Column
from tracker.importers.tables.column_roles import Roles
from tracker.importers.tables.splitting import normalized
from tracker.importers.tables.steps import RunRows
from tracker.importers.tables.table import Table, quoted
from tracker.logs.metric_values import MetricValues

_NEARLY_A_NUMBER = re.compile(r"[^\w\[]{0,3}\d[\d.,]*\s?\D{0,8}")  # $5, 12 ms
_BATCH_VALUES, _VALUES_A_COLUMN = 1 << 16, 1 << 10


class Records:
    def __init__(
        self,
        table: Table,
        roles: Roles,
        logged: list[str],
        counters: list[str],
        context: ImportContext,
    ) -> None:
        """`logged` are the columns of values. `counters` among them are logged once a step."""
        self._table, self._roles, self._counters, self._context = table, roles, counters, context
        self._times = table.floats(roles.time)
        self._order = {name: place for place, name in enumerate(logged)}
        self._numbers: dict[str, Column] = {}
        self._texts: dict[str, Column] = {}
        self.has_number = np.zeros(table.row_count, bool)
        for name in logged:
            column = self._numbers[name] = table.columns[name]
            if column.texts:
                self._numbers[name] = column.without(is_text := column.is_text())
                self._texts[name] = column.without(~is_text)
            if len(rows := self._numbers[name].rows) == table.row_count:
                self.has_number[:] = True
            else:
                self.has_number[rows] = True

    def of(self, run: RunRows) -> Iterator[Record]:
        if not len(run):
            return
        wanted = {*self._counters, *(k for kind in run.kinds for k in kind.keys)}
        wanted = {self._roles.value} if self._roles.value else wanted
        columns = sorted(wanted & self._order.keys(), key=self._order.__getitem__)
        yield from self._metrics(run, columns)
        texts = [
            found for name in columns if name in self._texts for found in self._by_key(run, name)
        ]
        for key, rows, column, has_numbers in sorted(texts, key=lambda found: found[1][0]):
            yield from self._text(key, run, rows, column, has_numbers)

    def _metrics(self, run: RunRows, wanted: list[str]) -> Iterator[MetricValues]:
        columns = [self._once(run, c) if c in self._counters else self._numbers[c] for c in wanted]
        series = Counter(key for _, key in {(k.series, key) for k in run.kinds for key in k.keys})
        is_renamed = self._roles.value or any(kind.series for kind in run.kinds)
        # What gives a value its key, besides its column.
        named_by = run.by_kind([k if self._roles.value else k.series for k in run.kinds])
        kinds = [run.kinds[kind] for kind in run.kind_of[groups.firsts(named_by)].tolist()]
        per_row = sum(min(len(column), len(run)) for column in columns) / len(run)
        batch = int(max(_BATCH_VALUES, _VALUES_A_COLUMN * len(columns)) / max(per_row, 1))
        size = self._table.path.stat().st_size
        for start in range(0, len(run), batch):
            index, keys = run.index[part := slice(start, start + batch)], wanted
            values, rows, places = _row_after_row(columns, index)
            if is_renamed:
                kind_of = named_by[part][rows]
                pairs, own = groups.numbered(kind_of, places), dict[str, int]()
                renamed = []
                for first in groups.firsts(pairs).tolist():
                    name, logged = kinds[kind_of[first]]
                    key = logged[0] if self._roles.value else wanted[places[first]]
                    # A key that only one series has keeps its name.
                    renamed.append(
                        own.setdefault(
                            f"{name}/{key}" if name and series[key] > 1 else key, len(own)
                        )
                    )
                keys, places = list(own), np.array(renamed, np.intp)[pairs]
            logged_values = MetricValues(
                keys, run.step[part], self._times[index], values, rows, places
            )
            has_all_rows = np.count_nonzero(groups.changes(rows)) == len(index)
            yield logged_values if has_all_rows else logged_values.only(slice(None))
            self._context.advance(size * len(index) // self._table.row_count)

    def _once(self, run: RunRows, counter: str) -> Column:
        """Each row of a step states the epoch, and once is enough."""
        column = self._numbers[counter]
        rows, cells = column.find(run.index)
        if groups.rises(steps := run.step[rows]):
            return column
        stated = groups.numbered(steps, column.only(cells).groups())
        return column.only(cells[groups.firsts(stated)])

    def _by_key(self, run: RunRows, name: str) -> Iterator[tuple[str, Index, Column, bool]]:
        """Each key that has text in this column: its rows, those cells, and if it has numbers."""
        texts, with_numbers = self._texts[name], self._numbers[name].find(run.index)[0]
        rows, cells = texts.find(run.index)
        keys = [kind.keys[0] if self._roles.value else name for kind in run.kinds]
        key_of = run.by_kind(keys)
        numeric = set(groups.distinct(key_of[with_numbers]).tolist())
        for own in groups.members(groups.numbered(key_of[rows])):
            first = rows[own[0]]
            yield (
                keys[run.kind_of[first]],
                rows[own],
                texts.only(cells[own]),
                key_of[first] in numeric,
            )

    def _text(
        self, key: str, run: RunRows, rows: Index, texts: Column, has_numbers: bool
    ) -> Iterator[Record]:
        """Text that never changes describes the run. Other text was logged, as a number is."""
        first, where, note = (
            str(texts.cell(0)),
            self._table.where(texts.rows[0]),
            self._context.note,
        )
        if has_numbers or _NEARLY_A_NUMBER.fullmatch(first):
            kept = f"{phrases.count(len(texts), 'such value')} of {quoted(key)}"
            note(f"{where}: {quoted(first)} is not a number; kept {kept} as text.")
        elif names.bare(key) in names.TIME:
            problem = f"is not a date that tracker can read, such as {dates.EXAMPLE}"
            note(f"{where}: {quoted(first)} {problem}; kept {quoted(key)} as text.")
        elif all(normalized(text) == normalized(first) for text in texts.spelled):
            if len(texts.spelled) > 1:
                note(f"{self._table.path}: {quoted(key)} is {quoted(first)} in several spellings.")
            yield {key: first}
            return
        media = functools.partial(Media, key=key, kind="text")
        times = self._times[texts.rows].tolist()
        for row, time, text in zip(rows.tolist(), times, texts.cells(), strict=True):
            yield media(time=time, step=run.step_of(row), text=str(text))


def _row_after_row(columns: list[Column], index: Index) -> tuple[NDArray[np.float64], Index, Index]:
    """The numbers in these rows of the table, with each one's place in `index` and in `columns`."""
    found = [column.find(index) for column in columns]
    values = [column.numbers[cells] for column, (_, cells) in zip(columns, found, strict=True)]
    counts, places = [len(own) for own in values], np.arange(len(columns))
    if not columns or min(counts) == len(index):
        flat = np.array(values, float).T.ravel()
        return flat, np.arange(len(index)).repeat(len(columns)), np.tile(places, len(index))
    rows = np.concatenate([own for own, _ in found])
    order = groups.in_order(rows)
    return np.concatenate(values)[order], rows[order], places.repeat(counts)[order]
