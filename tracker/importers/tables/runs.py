"""Turns a table into runs. `runs` shows the stages in order."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import groups, lightning
from tracker.importers.groups import Index
from tracker.importers.source_run import EXIT_CODES, Config, ImportContext, Record, SourceRun
from tracker.importers.tables import column_names as names
from tracker.importers.tables import dates, splitting, steps
from tracker.importers.tables.column_roles import Roles, find_roles, unpivot_wandb_chart
from tracker.importers.tables.formats import may_have_steps, read_table
from tracker.importers.tables.numbers import cast_numbers
from tracker.importers.tables.records import Records
from tracker.importers.tables.steps import RowKind, RunRows
from tracker.importers.tables.table import Table, quoted
from tracker.importers.text import readable

_TOTALS = ("total", "sum", "mean", "average")


@dataclass
class _Run:
    name: str  # in the table; empty if it has none
    trial: str  # the values of the columns that split it off
    config: Config
    rows: RunRows


def runs(
    path: Path, name: str, context: ImportContext, chosen: bool = True, home: Path | None = None
) -> Iterator[SourceRun]:
    """A file that was not `chosen`, but found in a folder, must have steps to count as metrics.

    `home` is the path that its runs are known by, if not its own.
    """
    try:
        table = read_table(path, context) if chosen or may_have_steps(path, context) else None
        if table:
            table = cast_numbers(table, context.options)
            table, options = unpivot_wandb_chart(table, context.options)
            table, time = dates.cast_times(table, options)
            table, roles = find_roles(table, time, options)
    except UsageError as error:
        if chosen:
            raise
        context.note(f"passed over a file: {error}")
        return
    if not table or not (roles.counters or chosen or table.is_keras_history):
        context.note(f"passed over {path}, which has no step column. Name it to import it.")
        return
    for doubt in dates.doubts(table, time):
        context.note(doubt)
    found = _TableRuns(table, roles, context)
    config = lightning.hyperparameters(path.parent, context) if path.stem == "metrics" else {}
    exported = _exported_names(path, context) if roles.run_id else {}
    for label, run in found.by_label.items():
        run.config = config | table.config | run.config
        # A model's name says enough, and `fold=2` does not.
        is_named = run.trial and isinstance(run.config.get(found.splits.runs[0]), str)
        own = exported.get(label) or run.name or roles.only_run or ("" if is_named else name)
        state = table.cell(roles.state, run.rows.index[-1]) if run.rows else ""
        yield SourceRun(
            tool=table.format,
            identity=f"{readable((home or path).resolve())}\n{label}",
            name="/".join(filter(None, (own, run.trial))),
            records=functools.partial(found.records, run),
            modified=path.stat().st_mtime,
            exit_code=EXIT_CODES.get(str(state).upper(), 0),
        )


def _exported_names(path: Path, context: ImportContext) -> dict[str, str]:
    """By run id, from the table of runs that `tracker export` writes beside the metrics."""
    beside = path.with_stem("runs")
    if path.stem != "metrics" or not beside.is_file():
        return {}
    table = read_table(beside, ImportContext(context.options))
    wanted = [name for name in ("run_id", "name") if name in table.columns]
    rows = (table.row(row, wanted) for row in range(table.row_count))
    return {str(row.get("run_id")): str(row["name"]) for row in rows if "name" in row}


class _TableRuns:
    """A table's rows, grouped into runs and given their steps."""

    def __init__(self, table: Table, roles: Roles, context: ImportContext) -> None:
        self._table, self._roles, self._context = table, roles, context
        self.splits = splitting.find_splits(table, roles, context)
        self.by_label = self._group_rows()  # a run's id or name in the table, if it has one
        self._runs = self.by_label.values()
        for run in self._runs:
            steps.mark_main_curve(run.rows)
        self._step = steps.choose_step_column(table, roles, [run.rows for run in self._runs])
        self._not_metrics = {*roles.taken, *self.splits.all, self._step}
        self._drop_labelled_rows()
        logged = (
            [roles.value]
            if roles.value
            else [c for c in table.columns if c not in self._not_metrics]
        )
        counters = [column for column in roles.counters if column != self._step]
        self._records = Records(table, roles, logged, counters, context)
        if not any(self._records.has_number[run.rows.index].any() for run in self._runs):
            raise UsageError(f"{table.path} holds no numbers to import.")
        self._note_assumptions()
        counts = table.integers(self._step)
        for run in self._runs:
            run.config |= self._pop_settings_row(run)
            if self._step is None:
                steps.count_rows(run.rows, roles)
            else:
                run.rows = steps.read_steps(table, roles, self._step, counts, run.rows, context)

    def _group_rows(self) -> dict[str, _Run]:
        table, roles, splits = self._table, self._roles, self.splits
        rows = self._logging_rows()
        own_rows = table.groups([roles.run_name, roles.run_id, *splits.runs])[rows.index]
        # W&B lets runs share a name, so each row of a table of runs is judged on its own.
        group_of = np.arange(len(rows)) if roles.state else groups.numbered(own_rows)
        found: dict[str, tuple[int, str, str, Config]] = {}
        run_of = []
        for index in rows.index[groups.firsts(group_of)].tolist():
            cell, run_id = table.cell(roles.run_name, index), table.cell(roles.run_id, index)
            name, trial = (
                "" if cell is None else str(cell),
                splitting.row_label(table, splits.runs, index),
            )
            own = name if run_id is None else str(run_id)
            label = f"{own}\n{trial}" if trial else own
            if (
                roles.state
                and table.cell(roles.state, index) is None
                and names.bare(name) in _TOTALS
            ):
                self._note(index, f"left out {quoted(name)}, which is no run.")
                run_of.append(0)
                continue
            if roles.state and label in found:
                label += f"\n{table.lines[index]}"
            config = {c: splitting.as_setting(v) for c, v in table.row(index, splits.runs).items()}
            run_of.append(found.setdefault(label, (len(found) + 1, name or own, trial, config))[0])
        if (
            roles.key
            and roles.value
            and (keyless := table.has(roles.value) & ~table.has(roles.key)).any()
        ):
            self._note_left_out(np.flatnonzero(keyless), "a value has no key")
        members = groups.members(np.array(run_of, np.int32)[group_of], len(found) + 1)
        return {
            label: _Run(
                name, trial, config, rows if len(members[n]) == len(rows) else rows.only(members[n])
            )
            for label, (n, name, trial, config) in found.items()
        }

    def _logging_rows(self) -> RunRows:
        """All that have a value, or in a wide table a counter."""
        table, roles, series = self._table, self._roles, self.splits.series
        keys_of, keys = roles.keys(table, {*roles.taken, *self.splits.all, *roles.counters})
        written = groups.numbered(keys_of, table.groups(series))
        kinds = [
            RowKind(splitting.row_label(table, series, row), keys[keys_of[row]])
            for row in groups.firsts(written).tolist()
        ]
        index, nowhere = np.arange(table.row_count, dtype=np.int32), np.zeros(table.row_count, bool)
        rows = RunRows(
            kinds, written, index, table.integers(roles.epoch), nowhere, table.integers(None)
        )
        rows.kinds, rows.kind_of = list(dict.fromkeys(kinds)), rows.by_kind(kinds)
        is_empty = np.array([not own for own in keys], bool)[keys_of]
        for counter in roles.counters if roles.value is None else ():
            is_empty &= ~table.has(counter)
        return rows.without(is_empty)

    def _drop_labelled_rows(self) -> None:
        """Those with a word, such as "Total", for their step."""
        if self._step is None or not (column := self._table.columns[self._step]).texts:
            return
        is_labelled = np.zeros(self._table.row_count, bool)
        is_labelled[column.rows[column.is_text()]] = True
        rows = np.concatenate([run.rows.index for run in self._runs] or [np.zeros(0, np.intp)])
        if len(labelled := rows[is_labelled[rows]]):
            for run in self._runs:
                run.rows = run.rows.without(is_labelled[run.rows.index])
            word = f"{quoted(column.in_row(labelled[0]))} in column {quoted(self._step)}"
            self._note_left_out(labelled, f"{word} is not a step")

    def _note_assumptions(self) -> None:
        table, roles, note = self._table, self._roles, self._context.note
        has_curve = any(len(run.rows) > 1 for run in self._runs)
        if has_curve and not self._step and not table.is_keras_history:
            why = (
                f" ({quoted(roles.counters[0])} does not rise row by row)" if roles.counters else ""
            )
            note(
                f"{table.path} has no step column{why}, so its rows are counted from 0. "
                "To use a column, give --step-column."
            )
        unused = [c for c, own in table.columns.items() if len(own) and c not in self._not_metrics]
        if roles.key and unused:
            note(f"{table.path}: these columns are not imported: {phrases.listed(unused, 8)}.")
        kinds = {kind for run in self._runs for kind in run.rows.kinds}
        for labels in (
            {f"{run.name}/{run.trial}".strip("/") for run in self._runs},
            {series for series, _ in kinds},
            {key for _, keys in kinds for key in keys},
        ):
            spelled: dict[str, str] = {}
            for label in sorted(labels):
                if (other := spelled.setdefault(splitting.normalized(label), label)) != label:
                    both = f"{quoted(other)} and {quoted(label)}"
                    note(f"{table.path}: {both} are kept apart, though they may be one name.")
                    break

    def _note(self, row: int, message: str) -> None:
        self._context.note(f"{self._table.where(row)}: {message}")

    def _note_left_out(self, rows: Index, why: str) -> None:
        self._note(rows[0], f"{why}; left out {phrases.count(len(rows), 'such row')}.")

    def _pop_settings_row(self, run: _Run) -> Config:
        """Takes out a first row of settings: it has no step, and no other row has its keys."""
        if not self._step or self._roles.value or len(run.rows) < 2:
            return {}
        index, keys = run.rows.index[0], set(run.rows.kinds[0].keys)
        if self._table.row(index, [self._step, *self._roles.sure_counters]):
            return {}
        rest = run.rows.only(slice(1, None))
        if any(keys.intersection(kind.keys) for kind in rest.kinds):
            return {}
        run.rows = rest
        return self._table.row(
            index, (c for c in self._table.columns if c not in self._not_metrics)
        )

    def records(self, run: _Run) -> Iterator[Record]:
        yield run.config
        yield from self._records.of(run.rows)
