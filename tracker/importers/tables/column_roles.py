"""Works out which columns of a table are its counters, its run, its key and its value."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers.source_run import Options
from tracker.importers.tables import column_names as names
from tracker.importers.tables.table import Cell, Row, Table, quoted, tabulate

_TENSORBOARD_DOWNLOAD = re.compile(r"run[-_](?P<run>.*?)[-,]tag[-_](?P<key>.+)")
_WANDB_BAND = ("__MIN", "__MAX")


@dataclass(frozen=True)
class Roles:
    counters: list[str]  # the columns that may be the step, the likeliest first
    sure_counters: list[str]  # those of them that count whether or not they rise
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

    def keys(self, table: Table, skip: Container[str | None]) -> list[tuple[str, ...]]:
        """The keys that each row logs. Of a wide table's columns, `skip` have another meaning."""
        if self.value is None:
            kept = {row: tuple(c for c in row if c not in skip) for row in set(table.filled)}
            return [kept[row] for row in table.filled]
        keys = table.by_row(self.key) if self.key else [self.only_key] * table.row_count
        return [
            (str(key),) if key is not None and self.value in row else ()
            for key, row in zip(keys, table.filled, strict=True)
        ]


def find_roles(table: Table, time: str | None, options: Options) -> Roles:
    counters, sure = _cast_counters(table, options.step_column)
    columns = [c for c in table.columns if c != time and c not in counters]
    run_id, run_name = (names.first_of(n, columns) for n in (names.RUN_ID, names.RUN_NAME))
    roles = Roles(counters, sure, time, run_id, run_name)
    columns = [c for c in columns if c not in roles.taken]
    keys = (c for c in names.all_of(names.KEY, columns) if str in map(type, table.column(c)))
    key, value = next(keys, None), names.first_of(names.VALUE, columns)
    if key and value:
        return replace(roles, key=key, value=value)
    if value and len(columns) == 1 and (named := _TENSORBOARD_DOWNLOAD.fullmatch(table.path.stem)):
        return replace(roles, value=value, only_run=named["run"].strip("."), only_key=named["key"])
    name, state = names.first_of(("name",), columns), names.first_of(names.STATE, columns)
    if name and state and 2 * len(set(table.column(name))) > table.row_count:
        return replace(roles, run_name=run_name or name, state=state)
    return roles if run_name or sure else replace(roles, run_name=name)


def _cast_counters(table: Table, asked: str | None) -> tuple[list[str], list[str]]:
    """The counters, whose numbers become ints, and the sure ones among them."""
    counters, sure = [], []
    for column in _named_counters(table, asked):
        positions, cells = table.positions[column], table.column(column)
        numeric = [n for n, cell in enumerate(cells) if not isinstance(cell, str)]
        # Where there are numbers, a word labels a row such as "Total".
        wrong = (n for n in numeric or range(len(cells) if asked else 0) if not _is_step(cells[n]))
        is_sure = bool(asked) or names.is_counter(column)
        may_be_fraction = not asked and names.counter(column) == "epoch"
        if (first := next(wrong, None)) is None and numeric:
            table.cells[positions[numeric]] = [int(cells[n]) for n in numeric]
            counters.append(column)
            sure += [column] * is_sure
        elif first is not None and is_sure and not sure and not may_be_fraction:
            raise table.refusal(
                positions[first],
                "is not a step, which is a whole number below 2^63. "
                "Name another column with --step-column.",
            )
    return counters, sure


def _named_counters(table: Table, asked: str | None) -> list[str]:
    if not asked:
        order = {c: names.STEP.index(name) for c in table.columns if (name := names.counter(c))}
        return sorted(order, key=lambda c: (order[c], names.counter(c) != names.bare(c)))
    column = asked if asked in table.columns else names.first_of([names.bare(asked)], table.columns)
    if column is None:
        known = phrases.listed(table.columns, 12)
        raise UsageError(f"{table.path} has no column {quoted(asked)}, only {known}.")
    return [column]


def _is_step(cell: Cell) -> bool:
    return not isinstance(cell, str) and abs(cell) < 2**63 and cell == int(cell)


def unpivot_wandb_chart(table: Table, options: Options) -> tuple[Table, Options]:
    """A chart saved from W&B has its x axis, then `RUN - KEY` and a band for each line."""
    banded = (c for c in table.columns if all(c + edge in table.positions for edge in _WANDB_BAND))
    curves = {column: column.rpartition(" - ") for column in banded if " - " in column}
    if not curves:
        return table, options
    axis = next((c for c in table.columns if " - " not in c), "")
    is_time = names.bare(axis) in names.TIME or "time" in re.split(r"[\W_]", axis.casefold())
    may_be_step = axis and not is_time and not options.step_column
    if is_step := may_be_step and all(map(_is_step, table.column(axis))):
        options = replace(options, step_column=axis)
    rows: list[Row] = []
    for line, cells in zip(table.lines, map(table.row, range(table.row_count)), strict=True):
        runs: dict[str, dict[str, Cell]] = {}
        for column in filter(cells.__contains__, curves):
            run, _, key = curves[column]
            is_own_step = key.casefold() == "_step"
            if not (is_own_step and is_step):
                logged = runs.setdefault(run, {"run_name": run})
                logged["_step" if is_own_step else key] = cells[column]
        x = {axis: cells[axis]} if axis in cells else {}
        rows += ((line, x | own) for own in runs.values() if own.keys() - {"run_name", "_step"})
    long = tabulate(table.path, table.format, rows, line_noun=table.line_noun, config=table.config)
    return long, options
