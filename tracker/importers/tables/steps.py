"""Gives each row of a run its step, by how the table's counters move."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tracker.importers.records import Reading
from tracker.importers.tables.layout import Layout
from tracker.importers.tables.table import Cell, Table, quoted
from tracker.importers.timeline import Doubt, straighten, stride


@dataclass(slots=True)
class Entry:
    """A row of a run."""

    line: int
    cells: dict[str, Cell]
    series: str
    keys: tuple[str, ...]  # what it logs, other than counters
    leads: bool = False  # it belongs to the run's main curve, such as the training loss
    step: int | None = None

    def count(self, column: str | None) -> int | None:
        cell = self.cells.get(column or "")
        return cell if isinstance(cell, int) else None


def mark_leads(run: Sequence[Entry]) -> None:
    """Of the commonest kind of row, the key that other kinds have least: `loss`, and not `time`."""
    kinds = Counter((entry.series, entry.keys) for entry in run if entry.keys)
    if not kinds:
        return
    [((series, keys), _)] = kinds.most_common(1)
    rows: Counter[str] = Counter()
    for (_, others), count in kinds.items():
        rows.update(dict.fromkeys(others, count))
    key = min(keys, key=rows.__getitem__)
    for entry in run:
        entry.leads = entry.series == series and key in entry.keys


def _counts(run: Sequence[Entry], column: str | None) -> list[int]:
    return [count for e in run if e.leads and (count := e.count(column)) is not None]


def step_column(table: Table, layout: Layout, runs: Sequence[Sequence[Entry]]) -> str | None:
    """The first counter that rises. Failing that, the one that best explains the rows."""
    leads = sum(entry.leads for run in runs for entry in run)
    moves: dict[str, Counter[int]] = {}  # how often each rises (1), stays (0) and falls (-1)
    for column in layout.counters:
        counts = [_counts(run, column) for run in runs]
        pairs = (pair for own in counts for pair in itertools.pairwise(own))
        moves[column] = moved = Counter((b > a) - (b < a) for a, b in pairs)
        is_meant = (
            column in layout.sure or moved[1] or (len(runs) == 1 and column == table.columns[0])
        )
        if is_meant and not moved[0] + moved[-1] and 2 * sum(map(len, counts)) > leads:
            return column
    for column in sorted(layout.counters, key=lambda column: column == layout.epoch):
        moved = moves[column]
        mostly_rises = moved[1] > moved[0] + moved[-1]
        if column == layout.epoch:
            # With several rows in each epoch and no other counter, the rows are the steps.
            return column if moved[0] < max(moved[1], 2) else None
        if column in layout.sure and (moved or not layout.epoch):
            return column
        if mostly_rises and any(_is_nested(run, layout.epoch, column) for run in runs):
            return column
        if mostly_rises and column == table.columns[0] and any(_repeats(r, column) for r in runs):
            return column
    return None


def _repeats(run: Sequence[Entry], column: str) -> bool:
    counts = _counts(run, column)
    return len(set(counts)) < len(counts)


def _by_epoch(entries: Sequence[Entry], epoch: str | None, column: str) -> dict[int, list[int]]:
    found = defaultdict(list)
    for entry in entries:
        if (outer := entry.count(epoch)) is not None and (inner := entry.count(column)) is not None:
            found[outer].append(inner)
    return dict(sorted(found.items()))


def _is_nested(run: Sequence[Entry], epoch: str | None, column: str) -> bool:
    """Whether the counter starts again in most epochs."""
    epochs = _by_epoch([entry for entry in run if entry.leads], epoch, column).values()
    again = [min(b) < max(a) or min(b) <= min(a) for a, b in itertools.pairwise(epochs)]
    return column != epoch and 2 * sum(again) > len(again)


def number(
    table: Table, layout: Layout, column: str | None, run: list[Entry], reading: Reading
) -> list[Entry]:
    """Sets the steps, and returns the rows that no resume has abandoned."""
    if column is None:
        counted: dict[Hashable, itertools.count[int]] = defaultdict(itertools.count)
        for entry in run:  # in a long table each key has its own count
            entry.step = next(counted[entry.series, layout.key and entry.keys])
        led = {entry.series for entry in run if entry.leads}
        others = [entry for entry in run if entry.series not in led]
        if len({(e.series, e.keys, e.count(layout.epoch)) for e in others}) == len(others):
            _close_epochs(run, others, layout.epoch)
        return run
    for entry in run:
        entry.step = entry.count(column)
    if layout.epoch and layout.epoch != column:
        _place_in_epochs(run, layout.epoch, column)
    stepped = [entry for entry in run if entry.step is not None]
    leads = [n for n, entry in enumerate(stepped) if entry.leads]
    timeline = straighten([entry.step or 0 for entry in stepped], leads)
    for entry, step in zip(stepped, timeline.steps, strict=True):
        entry.step = step
    if (repeat := _first_repeat(stepped, layout)) is not None:
        timeline.doubt(Doubt.REPEAT, repeat, stepped[repeat].count(column) or 0)
    for position, words in timeline.doubts.values():
        reading.note(f"{table.at(stepped[position].line)}, column {quoted(column)}: {words}")
    own = [step for n in leads if (step := timeline.steps[n]) is not None]
    if not timeline.doubts and own not in (sorted(own), sorted(own, reverse=True)):
        reading.note(
            f"{table.path}: column {quoted(column)} is read as the step, though it rises and "
            "falls. To use another, give --step-column."
        )
    abandoned = {entry.line for entry in stepped if entry.step is None}
    return [entry for entry in run if entry.line not in abandoned]


def _place_in_epochs(run: list[Entry], epoch: str, column: str) -> None:
    """Lays epochs end to end if need be. What is logged once in each goes to its last step."""
    closing = [entry for entry in run if entry.step is None]
    nested = _is_nested(run, epoch, column)
    fallen = {b.line for a, b in itertools.pairwise(run) if _falls_within(a, b, epoch)}
    kinds = defaultdict(list)
    for entry in run:
        kinds[entry.series, entry.keys].append(entry)
    series: dict[str, list[Entry]] = defaultdict(list)
    for (name, _), entries in kinds.items():
        # An evaluation's row has the number of its own batches, which is no training step.
        epochs = _by_epoch(entries, epoch, column).values()
        once = not entries[0].leads and all(len(set(counts)) == 1 for counts in epochs)
        stuck = len(epochs) > 1 and len({counts[0] for counts in epochs}) == 1
        if once and (nested or stuck or entries[0].line in fallen):
            closing += entries
        else:
            series[name] += entries
    for entries in series.values() if nested else ():
        epochs_of = _by_epoch(entries, epoch, column)
        gap = stride(sorted({count for counts in epochs_of.values() for count in counts}))
        offsets: dict[int | None, int] = {}
        top = None
        for outer, counts in epochs_of.items():
            offsets[outer] = 0 if top is None else top + gap - min(counts)
            top = offsets[outer] + max(counts)
        for entry in entries:
            if entry.step is not None:
                entry.step += offsets.get(entry.count(epoch), 0)
    _close_epochs(run, closing, epoch)


def _close_epochs(run: list[Entry], closing: list[Entry], epoch: str | None) -> None:
    """Puts each of the `closing` rows at the last step of its epoch."""
    ends: dict[int | None, int] = {}
    for entry in run:
        if entry.leads and entry.step is not None and (at := entry.count(epoch)) is not None:
            ends[at] = max(ends.get(at, entry.step), entry.step)
    for entry in closing:
        entry.step = ends.get(entry.count(epoch), entry.step)


def _falls_within(before: Entry, entry: Entry, epoch: str) -> bool:
    if not before.leads or before.step is None or entry.step is None:
        return False
    return entry.step < before.step and entry.count(epoch) == before.count(epoch)


def _first_repeat(entries: list[Entry], layout: Layout) -> int | None:
    """A row that gives a key a second value at its step."""
    known: dict[Hashable, str] = {}
    rows = Counter((entry.series, entry.step) for entry in entries)
    for position, entry in enumerate(entries):
        if entry.step is None or rows[entry.series, entry.step] < 2:
            continue
        for key in entry.keys:
            value = repr(entry.cells[layout.value or key])  # as text, NaN equals NaN
            if known.setdefault((entry.series, entry.step, key), value) != value:
                return position
    return None
