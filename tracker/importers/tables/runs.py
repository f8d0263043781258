"""Turns a table into runs. `runs` shows the stages in order."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import lightning
from tracker.importers.source_run import EXIT_CODES, Config, ImportContext, Media, Record, SourceRun
from tracker.importers.tables import column_names as names
from tracker.importers.tables import dates, splitting, steps
from tracker.importers.tables.column_roles import Roles, find_roles, unpivot_wandb_chart
from tracker.importers.tables.formats import may_have_steps, read_table
from tracker.importers.tables.numbers import cast_numbers
from tracker.importers.tables.steps import RunRow
from tracker.importers.tables.table import Table, quoted
from tracker.importers.text import readable
from tracker.runners.probe.events import MetricsEvent

_TOTALS = ("total", "sum", "mean", "average")
_NEARLY_A_NUMBER = re.compile(r"[^\w\[]{0,3}\d[\d.,]*\s?\D{0,8}")  # $5, 12 ms
_PROGRESS_ROWS = 1000


@dataclass
class _Run:
    name: str  # in the table; empty if it has none
    trial: str  # the values of the columns that split it off
    config: Config
    rows: list[RunRow] = field(default_factory=list)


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
            roles = find_roles(table, time, options)
    except UsageError as error:
        if chosen:
            raise
        context.note(f"passed over a file: {error}")
        return
    if not table or not (roles.counters or chosen or table.is_keras_history):
        context.note(f"passed over {path}, which has no step column. Name it to import it.")
        return
    found = _TableRuns(table, roles, context)
    config = lightning.hyperparameters(path.parent, context) if path.stem == "metrics" else {}
    exported = _exported_names(path, context) if roles.run_id else {}
    for label, run in found.by_label.items():
        run.config = config | table.config | run.config
        # A model's name says enough, and `fold=2` does not.
        is_named = run.trial and isinstance(run.config.get(found.splits.runs[0]), str)
        own = exported.get(label) or run.name or roles.only_run or ("" if is_named else name)
        state = table.row(run.rows[-1].index).get(roles.state) if run.rows and roles.state else ""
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
    rows = map(table.row, range(table.row_count))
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
        others = set(table.columns) - {roles.value} if roles.value else self._not_metrics
        values = table.without(table.in_columns(others))
        self._numbers = values.without(is_text := values.is_text())
        self._texts = values.without(~is_text)
        self._floats = self._numbers.cells.astype(float)
        self._times = [float(time or 0) for time in table.by_row(roles.time)]
        if not any(self._numbers.filled[row.index] for run in self._runs for row in run.rows):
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
        found: dict[str, _Run] = {}
        keyless: list[int] = []
        columns = (
            table.filled,
            roles.keys(table, {*roles.taken, *splits.all, *roles.counters}),
            ["" if cell is None else str(cell) for cell in table.by_row(roles.run_name)],
            table.by_row(roles.run_id),
            splitting.row_labels(table, splits.runs),
            splitting.row_labels(table, splits.series),
            table.integers(roles.epoch),
        )
        for index, cells in enumerate(zip(*columns, strict=True)):
            filled, keys, name, run_id, trial, series, epoch = cells
            if roles.key and roles.value in filled and roles.key not in filled:
                keyless.append(index)
            if not keys and (roles.value or not any(c in filled for c in roles.counters)):
                continue
            own = name if run_id is None else str(run_id)
            label = f"{own}\n{trial}" if trial else own
            if roles.state and roles.state not in filled and names.bare(name) in _TOTALS:
                self._note(index, f"left out {quoted(name)}, which is no run.")
                continue
            if roles.state and label in found:
                label += f"\n{table.lines[index]}"  # W&B lets runs share a name
            if label not in found:
                row = table.row(index)
                config = {c: splitting.as_setting(row[c]) for c in splits.runs if c in row}
                found[label] = _Run(name or own, trial, config)
            found[label].rows.append(RunRow(index, series, keys, epoch))
        if keyless:
            self._note_left_out(keyless, "a value has no key")
        return found

    def _drop_labelled_rows(self) -> None:
        """Those with a word, such as "Total", for their step."""
        cells = self._table.by_row(self._step)
        rows = (row.index for run in self._runs for row in run.rows)
        if labelled := [index for index in rows if isinstance(cells[index], str)]:
            for run in self._runs:
                run.rows = [row for row in run.rows if not isinstance(cells[row.index], str)]
            word = f"{quoted(cells[labelled[0]])} in column {quoted(self._step)}"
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
        unused = [c for c, at in table.positions.items() if len(at) and c not in self._not_metrics]
        if roles.key and unused:
            note(f"{table.path}: these columns are not imported: {phrases.listed(unused, 8)}.")
        kinds = {(row.series, row.keys) for run in self._runs for row in run.rows}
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

    def _note_left_out(self, rows: list[int], why: str) -> None:
        self._note(rows[0], f"{why}; left out {phrases.count(len(rows), 'such row')}.")

    def _pop_settings_row(self, run: _Run) -> Config:
        """Takes out a first row of settings: it has no step, and no other row has its keys."""
        if not self._step or self._roles.value or len(run.rows) < 2:
            return {}
        first, keys = self._table.row(run.rows[0].index), set(run.rows[0].keys)
        if any(column in first for column in (self._step, *self._roles.sure_counters)):
            return {}
        if any(map(keys.intersection, {row.keys for row in run.rows[1:]})):
            return {}
        del run.rows[0]
        return {key: cell for key, cell in first.items() if key not in self._not_metrics}

    def records(self, run: _Run) -> Iterator[Record]:
        yield run.config
        yield from self._metrics(run)
        texts: dict[str, list[tuple[RunRow, str]]] = defaultdict(list)
        for row in (row for row in run.rows if self._texts.filled[row.index]):
            cells = self._texts.row(row.index).values()
            for key, text in zip(self._keys(row, self._texts), cells, strict=True):
                texts[key].append((row, str(text)))
        kinds = {self._keys(row, self._numbers) for row in run.rows if texts}
        numeric = {key for keys in kinds for key in keys}
        for key, logged in texts.items():
            yield from self._text(key, logged, key in numeric)

    def _keys(self, row: RunRow, values: Table) -> tuple[str, ...]:
        columns = values.filled[row.index]
        return row.keys if columns and self._roles.value else columns

    def _metrics(self, run: _Run) -> Iterator[MetricsEvent]:
        kinds = {(row.series, row.keys) for row in run.rows}
        series = Counter(key for _, key in {(name, key) for name, keys in kinds for key in keys})
        counters = [column for column in self._roles.counters if column != self._step]
        counted: set[tuple[int | None, str, float]] = set()
        progress = self._table.path.stat().st_size * _PROGRESS_ROWS // self._table.row_count
        for row in run.rows:
            floats = self._floats[self._numbers.span(row.index)].tolist()
            values = dict(zip(self._keys(row, self._numbers), floats, strict=True))
            for key in counters:  # each row of a step states the epoch, and once is enough
                if key in values and (stated := (row.step, key, values[key])) in counted:
                    del values[key]
                elif key in values:
                    counted.add(stated)
            if row.series:  # a key that only one series has keeps its name
                values = {f"{row.series}/{k}" if series[k] > 1 else k: v for k, v in values.items()}
            if values:
                yield MetricsEvent(time=self._times[row.index], step=row.step, values=values)
            if not (row.index + 1) % _PROGRESS_ROWS:
                self._context.advance(progress)

    def _text(self, key: str, texts: list[tuple[RunRow, str]], has_numbers: bool) -> list[Record]:
        """Text that never changes describes the run. Other text was logged, as a number is."""
        (first_row, first), spellings = texts[0], {text for _, text in texts}
        if has_numbers or _NEARLY_A_NUMBER.fullmatch(first):
            kept = f"{phrases.count(len(texts), 'such value')} of {quoted(key)}"
            self._note(first_row.index, f"{quoted(first)} is not a number; kept {kept} as text.")
        elif names.bare(key) in names.TIME:
            problem = f"is not a date that tracker can read, such as {dates.EXAMPLE}"
            self._note(first_row.index, f"{quoted(first)} {problem}; kept {quoted(key)} as text.")
        elif len(set(map(splitting.normalized, spellings))) == 1:
            if len(spellings) > 1:
                self._context.note(
                    f"{self._table.path}: {quoted(key)} is {quoted(first)} in several spellings."
                )
            return [{key: first}]
        media = functools.partial(Media, key=key, kind="text")
        return [media(time=self._times[row.index], step=row.step, text=text) for row, text in texts]
