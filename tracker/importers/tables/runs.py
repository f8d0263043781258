"""Turns a table into runs."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import lightning, limits
from tracker.importers.records import EXIT_CODES, Config, Media, Reading, Record, Scalars, SourceRun
from tracker.importers.tables import csv_files, dates, groups, json_files, names, spelling, steps
from tracker.importers.tables.layout import Layout, from_chart, layout_of
from tracker.importers.tables.steps import Entry
from tracker.importers.tables.table import Table, quoted
from tracker.importers.text_files import lines, readable, size

_CSV, _JSON = (".csv", ".tsv"), (".jsonl", ".ndjson")
SUFFIXES = (*_CSV, *_JSON, ".parquet")
_SUMS = ("total", "sum", "mean", "average")
_NEARLY_A_NUMBER = re.compile(r"[^\w\[]{0,3}\d[\d.,]*\s?\D{0,8}")  # $5, 12 ms


@dataclass
class _Run:
    name: str  # in the table; empty if it has none
    trial: str  # the values of the columns that split it off
    config: dict[str, Any]
    entries: list[Entry] = field(default_factory=list)


def runs(
    path: Path, name: str, reading: Reading, chosen: bool = True, home: Path | None = None
) -> Iterator[SourceRun]:
    """A file that was not `chosen`, but found in a folder, must have steps to count as metrics.

    `home` is the path that its runs are known by, if not its own.
    """
    try:
        table = _open(path, reading) if chosen or _may_have_steps(path, reading) else None
        if table:
            spelling.read_numbers(table, reading.options)
            table, options = from_chart(table, reading.options)
            layout = layout_of(table, spelling.read_times(table, options), options)
    except UsageError as error:
        if chosen:
            raise
        reading.note(f"passed over a file: {error}")
        return
    if not table or not (layout.counters or chosen or table.is_history):
        reading.note(f"passed over {path}, which has no step column. Name it to import it.")
        return
    split = groups.splitting(table, layout, reading)
    found = _gather(table, layout, split, reading)
    column = steps.step_column(table, layout, [run.entries for run in found.values()])
    leaving = {*layout.taken, *split.runs, *split.series, column}
    _drop_labelled_rows(table, column, found.values(), reading)
    values = (layout.values(e.cells, leaving) for run in found.values() for e in run.entries)
    if all(isinstance(cell, str) for logged in values for cell in logged.values()):
        raise UsageError(f"{path} holds no numbers to import.")
    _note_assumptions(table, layout, column, leaving, found.values(), reading)
    config = lightning.hyperparameters(path.parent, reading) if path.stem == "metrics" else {}
    exported = _exported_names(path, reading) if layout.run_id else {}
    for label, run in found.items():
        run.config = config | table.config | run.config | _heading(run, layout, column, leaving)
        run.entries = steps.number(table, layout, column, run.entries, reading)
        # A model's name says enough, and `fold=2` does not.
        is_named = run.trial and isinstance(run.config.get(split.runs[0]), str)
        own = exported.get(label) or run.name or layout.only_run or ("" if is_named else name)
        state = run.entries[-1].cells.get(layout.state or "") if run.entries else None
        yield SourceRun(
            tool=table.format,
            identity=f"{readable((home or path).resolve())}\n{label}",
            name="/".join(filter(None, (own, run.trial))),
            records=functools.partial(_records, table, layout, leaving, run, reading),
            modified=path.stat().st_mtime,
            exit_code=EXIT_CODES.get(str(state).upper(), 0),
        )


def _open(path: Path, reading: Reading) -> Table:
    if path.stat().st_size > limits.TABLE_BYTES:
        raise UsageError(f"{path} is over {size(limits.TABLE_BYTES)}. Split it.")
    if _is_parquet(path):
        from tracker.importers.tables import parquet_files

        return parquet_files.read(path, reading)
    first = next(filter(None, map(str.strip, lines(path, reading.options.encoding))), "")
    if first.startswith('{"crc":"'):
        raise UsageError(
            f"{path} is one of tracker's own logs. Move runs between data folders with "
            "`tracker export --format archive`."
        )
    suffix = path.suffix.lower()
    is_json = suffix in (*_JSON, ".json") or (first.startswith(("{", "[")) and suffix not in _CSV)
    return (json_files if is_json else csv_files).read(path, reading)


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _may_have_steps(path: Path, reading: Reading) -> bool:
    """A look at the start, so that a search does not load every data set that it comes by."""
    if reading.options.step_column or path.stat().st_size < limits.MIB:
        return True
    if _is_parquet(path):
        from tracker.importers.tables import parquet_files

        return any(map(names.counter, parquet_files.columns(path)))
    start = "".join(itertools.islice(lines(path, reading.options.encoding), 200))
    return any(map(names.counter, set(re.split(r"""[,;|\t\r\n"']""", start))))


def _gather(
    table: Table, layout: Layout, split: groups.Splitting, reading: Reading
) -> dict[str, _Run]:
    """By each run's id or name in the table, which is empty if it has neither."""
    found: dict[str, _Run] = {}
    kinds: dict[tuple[str, ...], tuple[str, ...]] = {}  # so that rows share their keys
    leaving = {*layout.taken, *split.runs, *split.series, *layout.counters}
    nameless: list[int] = []
    for line, cells in table.rows:
        if layout.key and layout.value in cells and layout.key not in cells:
            nameless.append(line)
        keys = tuple(layout.values(cells, leaving))
        if not keys and (layout.value or not any(c in cells for c in layout.counters)):
            continue
        name, trial = str(cells.get(layout.run_name or "", "")), groups.label(cells, split.runs)
        own = str(cells.get(layout.run_id or "", name))
        label = f"{own}\n{trial}" if trial else own
        if layout.state and layout.state not in cells and names.bare(name) in _SUMS:
            reading.note(f"{table.at(line)}: left out {quoted(name)}, which is no run.")
            continue
        if layout.state and label in found:
            label += f"\n{line}"  # W&B lets runs share a name
        if label not in found:
            config = {c: groups.setting(cells[c]) for c in split.runs if c in cells}
            found[label] = _Run(name or own, trial, config)
        series = groups.label(cells, split.series)
        found[label].entries.append(Entry(line, cells, series, kinds.setdefault(keys, keys)))
    if nameless:
        left_out = phrases.count(len(nameless), "such row")
        reading.note(f"{table.at(nameless[0])}: a value has no key; left out {left_out}.")
    for run in found.values():
        steps.mark_leads(run.entries)
    return found


def _drop_labelled_rows(
    table: Table, column: str | None, found: Iterable[_Run], reading: Reading
) -> None:
    """Such as "Total"."""
    labelled: list[Entry] = []
    for run in found:
        labelled += (e for e in run.entries if isinstance(e.cells.get(column or ""), str))
        run.entries = [e for e in run.entries if not isinstance(e.cells.get(column or ""), str)]
    if labelled and column:
        reading.note(
            f"{table.at(labelled[0].line)}: {quoted(labelled[0].cells[column])} in column "
            f"{quoted(column)} is not a step; left out {phrases.count(len(labelled), 'such row')}."
        )


def _heading(
    run: _Run, layout: Layout, column: str | None, leaving: set[str | None]
) -> dict[str, Any]:
    """Takes out a first row of settings: it has no step, and no other row has its keys."""
    if not column or layout.value or len(run.entries) < 2:
        return {}
    first, keys = run.entries[0], set(run.entries[0].keys)
    if any(c in first.cells for c in layout.sure) or column in first.cells:
        return {}
    if any(keys.intersection(others) for others in {entry.keys for entry in run.entries[1:]}):
        return {}
    return layout.values(run.entries.pop(0).cells, leaving)


def _records(
    table: Table, layout: Layout, leaving: set[str | None], run: _Run, reading: Reading
) -> Iterator[Record]:
    yield Config(run.config)
    series = defaultdict(set)
    for name, keys in {(entry.series, entry.keys) for entry in run.entries}:
        for key in keys:
            series[key].add(name)
    shared = {key for key, found in series.items() if len(found) > 1}
    texts: dict[str, list[tuple[int, Media]]] = defaultdict(list)
    numeric: set[str] = set()
    counted: set[tuple[int | None, str, float]] = set()  # each row of a step states the epoch
    for entry in run.entries:
        step, time = entry.step, entry.cells.get(layout.time or "")
        time = None if time is None else float(time)
        values = {}
        for key, cell in layout.values(entry.cells, leaving).items():
            if isinstance(cell, str):
                texts[key].append((entry.line, Media(step, time, key, "text", {"text": cell})))
                continue
            if key in layout.counters:
                if (step, key, cell) in counted:
                    continue
                counted.add((step, key, cell))
            numeric.add(key)
            values[f"{entry.series}/{key}" if entry.series and key in shared else key] = float(cell)
        if values:
            yield Scalars(step, time, values)
    for key, logged in texts.items():
        yield from _texts(table, key, logged, key in numeric, reading)


def _texts(
    table: Table, key: str, texts: list[tuple[int, Media]], has_numbers: bool, reading: Reading
) -> list[Record]:
    """Text that never changes describes the run. Other text was logged, as a number would be."""
    line, first = texts[0][0], texts[0][1].fields["text"]
    if has_numbers or _NEARLY_A_NUMBER.fullmatch(first):
        reading.note(
            f"{table.at(line)}: {quoted(first)} is not a number; kept "
            f"{phrases.count(len(texts), 'such value')} of {quoted(key)} as text."
        )
    elif names.bare(key) in names.TIME:
        reading.note(
            f"{table.at(line)}: {quoted(first)} is not a date that tracker can read, such as "
            f"{dates.EXAMPLE}; kept {quoted(key)} as text."
        )
    elif len(spellings := {text.fields["text"] for _, text in texts}) == 1:
        return [Config({key: first})]
    elif len(set(map(groups.word, spellings))) == 1:
        reading.note(f"{table.path}: {quoted(key)} is {quoted(first)} in several spellings.")
        return [Config({key: first})]
    return [text for _, text in texts]


def _note_assumptions(
    table: Table,
    layout: Layout,
    column: str | None,
    used: set[str | None],
    found: Collection[_Run],
    reading: Reading,
) -> None:
    if not column and not table.is_history and any(len(run.entries) > 1 for run in found):
        cause = "has no step column"
        if layout.counters:
            cause = f"has no step column ({quoted(layout.counters[0])} does not rise row by row)"
        reading.note(
            f"{table.path} {cause}, so its rows are counted from 0. "
            "To use a column, give --step-column."
        )
    if layout.key and (unused := [c for c in table.columns if c not in used and table.cells(c)]):
        reading.note(f"{table.path}: these columns are not imported: {phrases.listed(unused, 8)}.")
    kinds = {(entry.series, entry.keys) for run in found for entry in run.entries}
    for labels in (
        {f"{run.name}/{run.trial}".strip("/") for run in found},
        {series for series, _ in kinds},
        {key for _, keys in kinds for key in keys},
    ):
        spelled: dict[str, str] = {}
        for label in sorted(labels):
            if (other := spelled.setdefault(groups.word(label), label)) != label:
                reading.note(
                    f"{table.path}: {quoted(other)} and {quoted(label)} are kept apart, though "
                    "they may be one name."
                )
                break


def _exported_names(path: Path, reading: Reading) -> dict[str, str]:
    """By run id, from the table of runs that `tracker export` writes beside the metrics."""
    beside = path.with_stem("runs")
    if path.stem != "metrics" or not beside.is_file():
        return {}
    rows = (cells for _, cells in _open(beside, reading.quietly()).rows)
    return {str(row.get("run_id")): str(row["name"]) for row in rows if "name" in row}
