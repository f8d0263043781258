"""Gives each row of a run its step, by how the table's counters move."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tracker.importers.repeated_steps import Guess, renumber, usual_interval
from tracker.importers.source_run import ImportContext
from tracker.importers.tables.column_roles import Roles
from tracker.importers.tables.table import Table, quoted

Counts = Sequence[int | None]  # a counter's value in each row of the table


@dataclass(slots=True)
class RunRow:
    index: int  # in the table
    series: str
    keys: tuple[str, ...]  # what it logs, other than counters
    epoch: int | None
    is_main: bool = False  # it belongs to the run's main curve, such as the training loss
    step: int | None = None


def mark_main_curve(run: Sequence[RunRow]) -> None:
    """Of the commonest kind of row, the key that other kinds have least: `loss`, and not `time`."""
    kinds = Counter((row.series, row.keys) for row in run if row.keys)
    if not kinds:
        return
    [((series, keys), _)] = kinds.most_common(1)
    rows_with: Counter[str] = Counter()
    for (_, others), count in kinds.items():
        rows_with.update(dict.fromkeys(others, count))
    key = min(keys, key=rows_with.__getitem__)
    for row in run:
        row.is_main = row.series == series and key in row.keys


def choose_step_column(table: Table, roles: Roles, runs: Sequence[Sequence[RunRow]]) -> str | None:
    """The first counter that rises. Failing that, the one that best explains the rows."""
    curves = [[row for row in run if row.is_main] for run in runs]
    moves: dict[str, Counter[int]] = {}  # how often each rises (1), stays (0) and falls (-1)
    for column in roles.counters:
        counts = _along(curves, table.integers(column))
        pairs = (pair for own in counts for pair in itertools.pairwise(own))
        moves[column] = moved = Counter((b > a) - (b < a) for a, b in pairs)
        is_first = len(runs) == 1 and column == table.columns[0]
        is_meant = column in roles.sure_counters or moved[1] or is_first
        in_most_rows = 2 * sum(map(len, counts)) > sum(map(len, curves))
        if is_meant and in_most_rows and not moved[0] + moved[-1]:
            return column
    for column in sorted(roles.counters, key=lambda column: column == roles.epoch):
        moved, by_row = moves[column], table.integers(column)
        if column == roles.epoch:
            # With several rows in each epoch and no other counter, the rows are the steps.
            return column if moved[0] < max(moved[1], 2) else None
        if column in roles.sure_counters and (moved or not roles.epoch):
            return column
        if moved[1] > moved[0] + moved[-1]:
            repeats = any(len(set(own)) < len(own) for own in _along(curves, by_row))
            if (repeats and column == table.columns[0]) or any(_restarts(r, by_row) for r in runs):
                return column
    return None


def _along(curves: Sequence[Sequence[RunRow]], counts: Counts) -> list[list[int]]:
    return [[n for row in curve if (n := counts[row.index]) is not None] for curve in curves]


def _by_epoch(rows: Sequence[RunRow], counts: Counts) -> dict[int, list[int]]:
    found = defaultdict(list)
    for row in rows:
        if row.epoch is not None and (count := counts[row.index]) is not None:
            found[row.epoch].append(count)
    return dict(sorted(found.items()))


def _restarts(run: Sequence[RunRow], counts: Counts) -> bool:
    """Whether the counter starts again in most epochs."""
    epochs = _by_epoch([row for row in run if row.is_main], counts).values()
    again = [min(b) < max(a) or min(b) <= min(a) for a, b in itertools.pairwise(epochs)]
    return 2 * sum(again) > len(again)


def count_rows(run: list[RunRow], roles: Roles) -> None:
    """Sets the steps of a run that has no step column."""
    counted: dict[Hashable, itertools.count[int]] = defaultdict(itertools.count)
    for row in run:  # in a long table each key has its own count
        row.step = next(counted[row.series, roles.key and row.keys])
    main_series = {row.series for row in run if row.is_main}
    others = [row for row in run if row.series not in main_series]
    if len({(row.series, row.keys, row.epoch) for row in others}) == len(others):
        _put_at_epoch_end(run, others)


def read_steps(
    table: Table,
    roles: Roles,
    column: str,
    counts: Counts,
    run: list[RunRow],
    context: ImportContext,
) -> list[RunRow]:
    """Sets the steps from `column`, and returns the rows that no resume has abandoned."""
    for row in run:
        row.step = counts[row.index]
    if roles.epoch and roles.epoch != column:
        _join_epochs(run, counts)
    stepped = [row for row in run if row.step is not None]
    main = [n for n, row in enumerate(stepped) if row.is_main]
    found = renumber([row.step or 0 for row in stepped], main)
    for row, step in zip(stepped, found.steps, strict=True):
        row.step = step
    if (repeat := _first_conflict(table, roles, stepped)) is not None:
        found.guess(Guess.REPEAT, repeat, counts[stepped[repeat].index] or 0)
    for position, message in found.guesses.values():
        context.note(f"{table.where(stepped[position].index)}, column {quoted(column)}: {message}")
    curve = [step for n in main if (step := found.steps[n]) is not None]
    if not found.guesses and curve not in (sorted(curve), sorted(curve, reverse=True)):
        context.note(
            f"{table.path}: column {quoted(column)} is read as the step, though it rises and "
            "falls. To use another, give --step-column."
        )
    abandoned = {row.index for row in stepped if row.step is None}
    return [row for row in run if row.index not in abandoned]


def _join_epochs(run: list[RunRow], counts: Counts) -> None:
    """Lays epochs end to end if need be. What is logged once in each goes to its last step."""
    once_an_epoch = [row for row in run if row.step is None]
    restarts = _restarts(run, counts)
    fallen = {b.index for a, b in itertools.pairwise(run) if _falls_within_epoch(a, b)}
    kinds = defaultdict(list)
    for row in run:
        kinds[row.series, row.keys].append(row)
    series: dict[str, list[RunRow]] = defaultdict(list)
    for (name, _), rows in kinds.items():
        # An evaluation's row has the number of its own batches, which is no training step.
        epochs = _by_epoch(rows, counts).values()
        once = not rows[0].is_main and all(len(set(own)) == 1 for own in epochs)
        stuck = len(epochs) > 1 and len({own[0] for own in epochs}) == 1
        if once and (restarts or stuck or rows[0].index in fallen):
            once_an_epoch += rows
        else:
            series[name] += rows
    for rows in series.values() if restarts else ():
        by_epoch = _by_epoch(rows, counts)
        interval = usual_interval(sorted({count for own in by_epoch.values() for count in own}))
        offsets: dict[int | None, int] = {}
        last = None
        for epoch, own in by_epoch.items():
            offsets[epoch] = 0 if last is None else last + interval - min(own)
            last = offsets[epoch] + max(own)
        for row in rows:
            if row.step is not None:
                row.step += offsets.get(row.epoch, 0)
    _put_at_epoch_end(run, once_an_epoch)


def _put_at_epoch_end(run: list[RunRow], rows: list[RunRow]) -> None:
    ends: dict[int | None, int] = {}
    for row in run if rows else ():
        if row.is_main and row.step is not None and row.epoch is not None:
            ends[row.epoch] = max(ends.get(row.epoch, row.step), row.step)
    for row in rows:
        row.step = ends.get(row.epoch, row.step)


def _falls_within_epoch(before: RunRow, row: RunRow) -> bool:
    if not before.is_main or before.step is None or row.step is None:
        return False
    return row.step < before.step and row.epoch == before.epoch


def _first_conflict(table: Table, roles: Roles, rows: list[RunRow]) -> int | None:
    """The position of a row that gives a key a second value at its step."""
    known: dict[Hashable, str] = {}
    # Most rows have their step to themselves, and need no look at their values.
    sharing = Counter(row.step for row in rows)
    for position, row in enumerate(rows):
        if row.step is not None and sharing[row.step] > 1:
            cells = table.row(row.index)
            for key in row.keys:
                value = repr(cells[roles.value or key])  # as text, NaN equals NaN
                if known.setdefault((row.series, row.step, key), value) != value:
                    return position
    return None
