"""Works out which columns of a table are its counters, its run, its key and its value."""

import re
from dataclasses import dataclass, replace

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers.records import Options
from tracker.importers.tables import names
from tracker.importers.tables.table import Cell, Row, Table, quoted

_TENSORBOARD = re.compile(r"run[-_](?P<run>.*?)[-,]tag[-_](?P<key>.+)")
_BAND = ("__MIN", "__MAX")
_NO_STEPS = 2**63  # the first that the store cannot hold


@dataclass(frozen=True)
class Layout:
    counters: list[str]  # the columns that may be the step, the likeliest first
    sure: list[str]  # those of them that count whether or not they rise
    time: str | None = None
    run_id: str | None = None
    run_name: str | None = None
    state: str | None = None  # in a table with a row for each run
    # A long table has a row per value.
    key: str | None = None
    value: str | None = None
    # What a download from TensorBoard has in its file's name.
    only_run: str | None = None
    only_key: str | None = None

    @property
    def epoch(self) -> str | None:
        return next((c for c in self.counters if names.counter(c) in names.EPOCH), None)

    @property
    def taken(self) -> set[str | None]:
        return {self.time, self.run_id, self.run_name, self.key, self.value}

    def values(self, cells: dict[str, Cell], leaving: set[str | None]) -> dict[str, Cell]:
        """What a row logs, by key. Of a wide table's columns, `leaving` have another meaning."""
        if self.value is None:
            return {column: cell for column, cell in cells.items() if column not in leaving}
        key = cells.get(self.key) if self.key else self.only_key
        return {str(key): cells[self.value]} if key is not None and self.value in cells else {}


def layout_of(table: Table, time: str | None, options: Options) -> Layout:
    counters, sure = _counters(table, options.step_column)
    columns = [c for c in table.columns if c != time and c not in counters]
    run_id, run_name = (names.first_of(n, columns) for n in (names.RUN_ID, names.RUN_NAME))
    layout = Layout(counters, sure, time, run_id, run_name)
    columns = [c for c in columns if c not in layout.taken]
    keys = (c for c in names.all_of(names.KEY, columns) if str in map(type, table.cells(c)))
    key, value = next(keys, None), names.first_of(names.VALUE, columns)
    if key and value:
        return replace(layout, key=key, value=value)
    if value and len(columns) == 1 and (named := _TENSORBOARD.fullmatch(table.path.stem)):
        return replace(layout, value=value, only_run=named["run"].strip("."), only_key=named["key"])
    name, state = names.first_of(("name",), columns), names.first_of(names.STATE, columns)
    if name and state and 2 * len(set(table.cells(name))) > len(table.rows):
        return replace(layout, run_name=run_name or name, state=state)
    return layout if run_name or sure else replace(layout, run_name=name)


def _counters(table: Table, asked: str | None) -> tuple[list[str], list[str]]:
    """Their cells become ints."""
    if asked:
        column = (
            asked if asked in table.columns else names.first_of([names.bare(asked)], table.columns)
        )
        if column is None:
            raise UsageError(
                f"{table.path} has no column {quoted(asked)}, only "
                f"{phrases.listed(table.columns, 12)}."
            )
        named = [column]
    else:
        ranks = {c: names.STEP.index(name) for c in table.columns if (name := names.counter(c))}
        named = sorted(ranks, key=lambda c: (ranks[c], names.counter(c) != names.bare(c)))
    counters, faults = [], []
    for column in named:
        numeric = [r for r in table.rows if isinstance(r[1].get(column), int | float)]
        fault = next((row for row in numeric if not _is_whole(row[1][column])), None)
        if asked and not numeric:
            fault = next((row for row in table.rows if column in row[1]), None)
        if numeric and not fault:
            counters.append(column)
            for _, cells in numeric:
                cells[column] = int(cells[column])
        elif fault and (
            asked or (names.surely_counts(column) and names.counter(column) != "epoch")
        ):
            faults.append((column, fault))
    sure = [c for c in counters if asked or names.surely_counts(c)]
    if faults and not (sure and named.index(sure[0]) < named.index(faults[0][0])):
        column, (line, cells) = faults[0]
        raise table.refusal(
            line,
            f"{quoted(cells[column])} in column {quoted(column)} is not a step, which is a whole "
            "number below 2^63. Name another column with --step-column.",
        )
    return counters, sure


def _is_whole(cell: Cell) -> bool:
    return not isinstance(cell, str) and abs(cell) < _NO_STEPS and cell == int(cell)


def from_chart(table: Table, options: Options) -> tuple[Table, Options]:
    """A chart saved from W&B has its x axis, then `RUN - KEY` and a band for each line."""
    present = set(table.columns)
    curves = {
        column: column.rpartition(" - ")
        for column in table.columns
        if " - " in column and all(column + edge in present for edge in _BAND)
    }
    if not curves:
        return table, options
    axis = next((c for c in table.columns if " - " not in c), "")
    rows: list[Row] = []
    for line, cells in table.rows:
        runs: dict[str, dict[str, Cell]] = {}
        for column, (run, _, key) in curves.items():
            if column in cells:
                own = runs.setdefault(run, {"run_name": run})
                own["_step" if key.casefold() == "_step" else key] = cells[column]
        at = {axis: cells[axis]} if axis in cells else {}
        rows += (
            (line, at | logged) for logged in runs.values() if logged.keys() - {"run_name", "_step"}
        )
    is_time = names.bare(axis) in names.TIME or "time" in re.split(r"[\W_]", axis.casefold())
    if axis and not options.step_column and not is_time and all(map(_is_whole, table.cells(axis))):
        options = replace(options, step_column=axis)
        for _, cells in rows:
            if axis != "_step":
                cells.pop("_step", None)
    columns = list({column: None for _, cells in rows for column in cells})
    return replace(table, columns=columns, rows=rows), options
