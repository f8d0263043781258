"""Works out which columns of a table are its counters, its run, its key and its value."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import groups
from tracker.importers.groups import Index, Mask
from tracker.importers.source_run import Options
from tracker.importers.tables import column_names as names
from tracker.importers.tables.column import FLOAT, INT, Cell, Column
from tracker.importers.tables.table import Row, Table, quoted, tabulate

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

    def keys(
        self, table: Table, skip: Container[str | None]
    ) -> tuple[Index, list[tuple[str, ...]]]:
        """The different sets of keys that rows log, after which one each row does.

        Of a wide table's columns, `skip` have another meaning.
        """
        if self.value is None:
            return table.filled(skip)
        has_value = table.has(self.value) & (table.has(self.key) if self.key else True)
        kinds = table.groups([self.key])
        if not has_value.all():
            kinds = groups.numbered(np.where(has_value, kinds, -1))
        return kinds, [
            (str(table.cell(self.key, row) if self.key else self.only_key),) * has_value.item(row)
            for row in groups.firsts(kinds).tolist()
        ]


def find_roles(table: Table, time: str | None, options: Options) -> tuple[Table, Roles]:
    """Also gives the table with ints in its counters."""
    counters, sure = _counters(table, options.step_column)
    table = table.with_columns({name: _as_ints(table.columns[name]) for name in counters})
    return table, _roles(table, time, counters, sure)


def _roles(table: Table, time: str | None, counters: list[str], sure: list[str]) -> Roles:
    columns = [c for c in table.columns if c != time and c not in counters]
    run_id, run_name = (names.first_of(n, columns) for n in (names.RUN_ID, names.RUN_NAME))
    roles = Roles(counters, sure, time, run_id, run_name)
    columns = [c for c in columns if c not in roles.taken]
    keys = (c for c in names.all_of(names.KEY, columns) if table.columns[c].texts)
    key, value = next(keys, None), names.first_of(names.VALUE, columns)
    if key and value:
        return replace(roles, key=key, value=value)
    if value and len(columns) == 1 and (named := _TENSORBOARD_DOWNLOAD.fullmatch(table.path.stem)):
        return replace(roles, value=value, only_run=named["run"].strip("."), only_key=named["key"])
    name, state = names.first_of(("name",), columns), names.first_of(names.STATE, columns)
    if name and state and 2 * table.columns[name].count_different() > table.row_count:
        return replace(roles, run_name=run_name or name, state=state)
    return roles if run_name or sure else replace(roles, run_name=name)


def _as_ints(column: Column) -> Column:
    if not (is_float := column.codes == FLOAT).any():
        return column
    return replace(
        column, numbers=column.numbers + 0.0, codes=np.where(is_float, INT, column.codes)
    )


def _counters(table: Table, asked: str | None) -> tuple[list[str], list[str]]:
    """All of them, and the sure ones."""
    counters, sure = [], []
    for column in _named_counters(table, asked):
        is_number = ~table.columns[column].is_text()
        # Where there are numbers, a word labels a row such as "Total".
        is_wrong = ~_are_steps(table.columns[column]) & (
            is_number if is_number.any() else bool(asked)
        )
        is_sure = bool(asked) or names.is_counter(column)
        may_be_fraction = not asked and names.counter(column) == "epoch"
        if is_number.any() and not is_wrong.any():
            counters.append(column)
            sure += [column] * is_sure
        elif is_wrong.any() and is_sure and not sure and not may_be_fraction:
            raise table.refusal(
                column,
                int(is_wrong.argmax()),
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
        known = phrases.listed(list(table.columns), 12)
        raise UsageError(f"{table.path} has no column {quoted(asked)}, only {known}.")
    return [column]


def _are_steps(column: Column) -> Mask:
    numbers = column.numbers
    are_steps: Mask = (np.abs(numbers) < 2.0**63) & (numbers == np.floor(numbers))
    return are_steps | column.where(lambda cell: not isinstance(cell, str) and abs(cell) < 2**63)


def unpivot_wandb_chart(table: Table, options: Options) -> tuple[Table, Options]:
    """A chart saved from W&B has its x axis, then `RUN - KEY` and a band for each line."""
    banded = (c for c in table.columns if all(c + edge in table.columns for edge in _WANDB_BAND))
    curves = {column: column.rpartition(" - ") for column in banded if " - " in column}
    if not curves:
        return table, options
    axis = next((c for c in table.columns if " - " not in c), "")
    is_time = names.bare(axis) in names.TIME or "time" in re.split(r"[\W_]", axis.casefold())
    may_be_step = axis and not is_time and not options.step_column
    if is_step := may_be_step and _are_steps(table.columns[axis]).all():
        options = replace(options, step_column=axis)
    by_row: list[dict[str, Cell]] = [{} for _ in table.lines]
    for name in filter(None, [axis, *curves]):
        for row, cell in zip(
            table.columns[name].rows.tolist(), table.columns[name].cells(), strict=True
        ):
            by_row[row][name] = cell
    rows: list[Row] = []
    for line, cells in zip(table.lines.tolist(), by_row, strict=True):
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
