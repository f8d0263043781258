"""Gives each row of a run its step, by how the table's counters move."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from tracker.importers import groups
from tracker.importers.groups import Index, Mask, Steps
from tracker.importers.repeated_steps import Guess, renumber, shifted, usual_interval
from tracker.importers.source_run import ImportContext, check_step
from tracker.importers.tables.column_roles import Roles
from tracker.importers.tables.table import Table, quoted
from tracker.logs.metric_values import NO_STEP


class RowKind(NamedTuple):
    series: str
    keys: tuple[str, ...]  # what it logs, other than counters


@dataclass
class RunRows:
    """The arrays have an entry for each row."""

    kinds: list[RowKind]  # in the order in which they first occur
    kind_of: Index
    index: Index  # in the table
    epoch: Steps
    is_main: Mask  # it belongs to the run's main curve, such as the training loss
    step: Steps

    def __len__(self) -> int:
        return len(self.index)

    def only(self, chosen: Index | Mask | slice) -> Self:
        kind_of = groups.numbered(before := self.kind_of[chosen])
        return replace(
            self,
            kinds=[self.kinds[kind] for kind in before[groups.firsts(kind_of)].tolist()],
            kind_of=kind_of,
            index=self.index[chosen],
            epoch=self.epoch[chosen],
            is_main=self.is_main[chosen],
            step=self.step[chosen],
        )

    def without(self, rows: Mask) -> Self:
        return self.only(~rows) if rows.any() else self

    def by_kind(self, values: Sequence[object]) -> Index:
        """For each row, a number for the value that its kind has."""
        places = {value: place for place, value in enumerate(dict.fromkeys(values))}
        return np.array([places[value] for value in values], np.int32)[self.kind_of]

    def step_of(self, row: int) -> int | None:
        return None if self.step[row] == NO_STEP else self.step.item(row)


def mark_main_curve(run: RunRows) -> None:
    """Of the commonest kind of row, the key that other kinds have least: `loss`, and not `time`."""
    counts = zip(run.kinds, np.bincount(run.kind_of).tolist(), strict=True)
    if not (kinds := Counter({kind: count for kind, count in counts if kind.keys})):
        return
    [((series, keys), _)] = kinds.most_common(1)
    rows_with: Counter[str] = Counter()
    for (_, others), count in kinds.items():
        rows_with.update(dict.fromkeys(others, count))
    key = min(keys, key=rows_with.__getitem__)
    run.is_main = np.array([k.series == series and key in k.keys for k in run.kinds])[run.kind_of]


class _Moves(NamedTuple):
    rises: int
    stays: int
    falls: int


def choose_step_column(table: Table, roles: Roles, runs: Sequence[RunRows]) -> str | None:
    """The first counter that rises. Failing that, the one that best explains the rows."""
    curves, first = [run.index[run.is_main] for run in runs], next(iter(table.columns), None)
    moves: dict[str, _Moves] = {}
    for column in roles.counters:
        counts = _along(curves, table.integers(column))
        moves[column] = moved = _Moves(
            *(
                sum(int(np.count_nonzero(compare(own[1:], own[:-1]))) for own in counts)
                for compare in (np.greater, np.equal, np.less)
            )
        )
        is_meant = column in roles.sure_counters or moved.rises or (len(runs), column) == (1, first)
        in_most_rows = 2 * sum(map(len, counts)) > sum(map(len, curves))
        if is_meant and in_most_rows and not moved.stays + moved.falls:
            return column
    for column in sorted(roles.counters, key=lambda column: column == roles.epoch):
        moved, by_row = moves[column], table.integers(column)
        if column == roles.epoch:
            # With several rows in each epoch and no other counter, the rows are the steps.
            return column if moved.stays < max(moved.rises, 2) else None
        if column in roles.sure_counters and (any(moved) or not roles.epoch):
            return column
        if moved.rises > moved.stays + moved.falls:
            repeats = any(len(groups.distinct(own)) < len(own) for own in _along(curves, by_row))
            if (repeats and column == first) or any(_restarts(r, by_row[r.index]) for r in runs):
                return column
    return None


def _along(curves: Sequence[Index], counts: Steps) -> list[Steps]:
    return [own[own != NO_STEP] for own in (counts[curve] for curve in curves)]


class _Epochs(NamedTuple):
    numbers: Steps  # in rising order
    lowest: Steps  # of the counts in each
    highest: Steps


def _by_epoch(epochs: Steps, counts: Steps) -> _Epochs:
    known = np.flatnonzero((epochs != NO_STEP) & (counts != NO_STEP))
    order = known[np.argsort(epochs[known], kind="stable")]
    starts, counts = np.flatnonzero(groups.changes(epochs[order])), counts[order]
    lowest, highest = (ufunc.reduceat(counts, starts) for ufunc in (np.minimum, np.maximum))
    return _Epochs(epochs[order[starts]], lowest, highest)


def _restarts(run: RunRows, counts: Steps) -> bool:
    """Whether the counter starts again in most epochs."""
    _, lowest, highest = _by_epoch(run.epoch[run.is_main], counts[run.is_main])
    again = (lowest[1:] < highest[:-1]) | (lowest[1:] <= lowest[:-1])
    return bool(2 * again.sum() > len(again))


def count_rows(run: RunRows, roles: Roles) -> None:
    """Sets the steps of a run that has no step column."""
    # In a long table each key has its own count.
    run.step = groups.places(run.by_kind([(k.series, roles.key and k.keys) for k in run.kinds]))
    series = run.by_kind([kind.series for kind in run.kinds])
    others = np.flatnonzero(~np.isin(series, series[run.is_main][:1]))
    if groups.rises(groups.numbered(run.kind_of[others], run.epoch[others])):
        _put_at_epoch_end(run, others)


def read_steps(
    table: Table, roles: Roles, column: str, counts: Steps, run: RunRows, context: ImportContext
) -> RunRows:
    """Sets the steps from `column`, and returns the rows that no resume has abandoned."""
    run.step = counts[run.index]
    if roles.epoch and roles.epoch != column:
        _join_epochs(run)
    has_step = run.step != NO_STEP
    stepped = run.without(~has_step)
    found = renumber(stepped.step, np.flatnonzero(stepped.is_main))
    run.step[has_step] = stepped.step = found.steps
    if (repeat := _first_conflict(table, roles, stepped)) is not None:
        count = counts.item(stepped.index[repeat])
        found.guess(Guess.REPEAT, repeat, 0 if count == NO_STEP else count)
    for position, message in found.guesses.values():
        context.note(f"{table.where(stepped.index[position])}, column {quoted(column)}: {message}")
    curve = found.steps[stepped.is_main]
    if not found.guesses and (curve[1:] < curve[:-1]).any() and (curve[1:] > curve[:-1]).any():
        context.note(
            f"{table.path}: column {quoted(column)} is read as the step, though it rises and "
            "falls. To use another, give --step-column."
        )
    return run.without(has_step & (run.step == NO_STEP))


def _join_epochs(run: RunRows) -> None:
    """Lays epochs end to end if need be. What is logged once in each goes to its last step."""
    epoch, step = run.epoch, run.step
    is_once, restarts = np.zeros(len(run), bool), _restarts(run, step)
    has_fallen = run.is_main[:-1] & (step[1:] < step[:-1]) & (step[1:] != NO_STEP)
    has_fallen = np.append(False, has_fallen & (epoch[1:] == epoch[:-1]))
    for rows in groups.members(run.kind_of):
        if not run.is_main[rows[0]]:
            # An evaluation's row has the number of its own batches, which is no training step.
            _, lowest, highest = _by_epoch(epoch[rows], step[rows])
            stuck = len(lowest) > 1 and (lowest == lowest[0]).all()
            is_once[rows] = (lowest == highest).all() and (restarts or stuck or has_fallen[rows[0]])
    for rows in groups.members(run.by_kind([k.series for k in run.kinds])) if restarts else ():
        rows = rows[~is_once[rows] & (epoch[rows] != NO_STEP) & (step[rows] != NO_STEP)]
        numbers, lowest, highest = _by_epoch(epoch[rows], step[rows])
        interval, offsets, last = usual_interval(groups.distinct(step[rows])), [], None
        for low, high in zip(lowest.tolist(), highest.tolist(), strict=True):
            offsets.append(0 if last is None else last + interval - low)
            last = check_step(offsets[-1] + high)
        step[rows] = shifted(step[rows], offsets, numbers.searchsorted(epoch[rows]))
    _put_at_epoch_end(run, np.flatnonzero(is_once | (step == NO_STEP)))


def _put_at_epoch_end(run: RunRows, rows: Index) -> None:
    if len(rows):
        numbers, _, ends = _by_epoch(run.epoch[run.is_main], run.step[run.is_main])
        rows = rows[np.isin(run.epoch[rows], numbers)]
        run.step[rows] = ends[numbers.searchsorted(run.epoch[rows])]


def _first_conflict(table: Table, roles: Roles, run: RunRows) -> int | None:
    """The position of a row that gives a key a second value at its step."""
    if groups.rises(run.step):
        return None
    kinds_with = defaultdict(list)
    for number, (series, keys) in enumerate(run.kinds):
        for key in keys:
            kinds_with[series, key].append(number)
    keys_in = defaultdict(list)
    for (_, key), kinds in kinds_with.items():
        keys_in[tuple(kinds)].append(key)
    rows_of, found = groups.members(run.kind_of), []
    for chosen, logged in keys_in.items():
        rows = np.sort(np.concatenate([rows_of[kind] for kind in chosen]), kind="stable")
        rows = rows[run.step[rows] != NO_STEP]
        order = np.argsort(run.step[rows], kind="stable")
        again = np.flatnonzero(~groups.changes(run.step[rows[order]]))
        for key in logged if len(again) else ():
            column = table.columns[roles.value or key]
            cells = column.find(run.index[rows])[1]
            now, before = cells[order[again]], cells[order[again - 1]]
            one, other = column.numbers[now], column.numbers[before]
            differs = (one != other) & ~(np.isnan(one) & np.isnan(other))
            differs |= column.codes[now] != column.codes[before]
            if differs.any():
                found.append(int(rows[order[again[differs]]].min()))
    return min(found, default=None)
