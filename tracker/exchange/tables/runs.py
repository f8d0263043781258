"""Sorts a table's cells into runs."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracker import phrases
from tracker.errors import UsageError
from tracker.exchange import lightning, limits
from tracker.exchange.records import Config, Media, Reading, Record, Scalars, SourceRun
from tracker.exchange.tables import csv_files, dates, json_files
from tracker.exchange.tables.layout import Layout, layout_of
from tracker.exchange.tables.spelling import Spelling
from tracker.exchange.tables.table import TIME, Cell, Table, bare, quoted
from tracker.exchange.text_files import lines, readable, size

_CSV, _JSON = (".csv", ".tsv"), (".jsonl", ".ndjson")
SUFFIXES = (*_CSV, *_JSON, ".parquet")
_NEARLY_A_NUMBER = re.compile(r"[^\w\[]{0,3}\d[\d.,]*\s?\D{0,8}")  # $5, 12 ms


@dataclass
class _Run:
    name: str | None
    rows: Counter[str] = field(default_factory=Counter)
    scalars: list[Scalars] = field(default_factory=list)
    texts: dict[str, list[tuple[int, Media]]] = field(default_factory=lambda: defaultdict(list))


def runs(path: Path, name: str, reading: Reading, chosen: bool = True) -> Iterator[SourceRun]:
    """A file that was not `chosen`, but found in a folder, must have steps to count as metrics."""
    try:
        table = _open(path, reading)
        spelling = Spelling(table, reading)
        layout = layout_of(table, spelling, reading)
    except UsageError as error:
        if chosen:
            raise
        reading.note(f"passed over a file: {error}")
        return
    if not layout.step and not chosen:
        reading.note(f"passed over {path}, which has no step column. Name it to import it.")
        return
    found = _gather(table, layout, spelling, reading)
    if not any(run.scalars for run in found.values()):
        raise UsageError(f"{path} holds no numbers to import.")
    _note_assumptions(table, layout, reading)
    config = lightning.hyperparameters(path.parent, reading) if path.stem == "metrics" else {}
    names = _exported_names(path, reading) if layout.run_id else {}
    for label, run in found.items():
        yield SourceRun(
            tool=table.format,
            identity=f"{readable(path.resolve())}\n{label}",
            name=run.name or names.get(label) or label or layout.name or name,
            records=functools.partial(_records, table, run, config, reading),
            modified=path.stat().st_mtime,
            replaceable=True,
        )


def _open(path: Path, reading: Reading) -> Table:
    if path.stat().st_size > limits.TABLE_BYTES:
        raise UsageError(f"{path} is over {size(limits.TABLE_BYTES)}. Split it.")
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            from tracker.exchange.tables import parquet_files  # pyarrow is slow to load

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


def _gather(table: Table, layout: Layout, spelling: Spelling, reading: Reading) -> dict[str, _Run]:
    """By each run's id or name in the table, which is empty if it has neither."""
    found: dict[str, _Run] = {}
    labelled: list[tuple[int, Cell]] = []  # rows such as "Total"
    nameless: list[int] = []
    for count, (line, cells) in enumerate(table.rows(reading)):
        if count == limits.TABLE_ROWS:
            raise UsageError(f"{table.path} has over {limits.TABLE_ROWS:,} rows. Split it.")
        step = None
        if layout.step in cells:
            step = spelling.step(line, layout.step, cells[layout.step])
            if step is None:
                labelled.append((line, cells[layout.step]))
                continue
        if layout.value in cells and layout.key not in cells:
            nameless.append(line)
        if not (logged := list(_logged(layout, cells))):
            continue
        time = _time(layout, spelling, line, cells)
        name = str(cells[layout.run_name]) if layout.run_name in cells else None
        label = str(cells[layout.run_id]) if layout.run_id in cells else name or ""
        rows: dict[str, Scalars] = {}
        for owner, key, column in logged:
            owner = owner or label
            run = found.get(owner) or found.setdefault(owner, _Run(name))
            if owner not in rows:
                rows[owner] = Scalars(
                    step if layout.step else _next_step(run, layout, key), time, {}
                )
            row = rows[owner]
            if (value := spelling.number(line, column, cells[column])) is None:
                text = Media(row.step, time, key, "text", {"text": cells[column]})
                run.texts[key].append((line, text))
                continue
            if not row.values:
                run.scalars.append(row)
            row.values[key] = float(value)
    if nameless:
        left_out = phrases.count(len(nameless), "such row")
        reading.note(f"{table.at(nameless[0])}: a value has no key; left out {left_out}.")
    if labelled:
        line, cell = labelled[0]
        problem = f"{quoted(cell)} in column {quoted(layout.step or '')} is not a step"
        if len(labelled) > sum(len(run.scalars) for run in found.values()):
            raise table.refusal(line, f"{problem}. Name another column with --step-column.")
        left_out = phrases.count(len(labelled), "such row")
        reading.note(f"{table.at(line)}: {problem}; left out {left_out}.")
    return found


def _next_step(run: _Run, layout: Layout, key: str) -> int:
    """Without a step column, rows are counted from 0: each key's own in a long table."""
    counted = key if layout.key else ""
    run.rows[counted] += 1
    return run.rows[counted] - 1


def _logged(layout: Layout, cells: dict[str, Cell]) -> Iterator[tuple[str | None, str, str]]:
    """The run, key and column of each value in a row."""
    if layout.value is None:
        yield from ((*layout.metrics[c], c) for c in cells if c in layout.metrics)
    elif layout.value in cells and layout.key in cells:
        yield None, str(cells[layout.key]), layout.value


def _time(layout: Layout, spelling: Spelling, line: int, cells: dict[str, Cell]) -> float | None:
    if layout.time not in cells:
        return None
    cell = cells[layout.time]
    if layout.clock in cells:
        cell = f"{cell} {cells[layout.clock]}"
    return spelling.time(line, layout.time, cell)


def _records(table: Table, run: _Run, config: dict[str, Any], reading: Reading) -> list[Record]:
    return [Config(config), *run.scalars, *_texts(table, run, reading)]


def _texts(table: Table, run: _Run, reading: Reading) -> Iterator[Record]:
    """Text that never changes describes the run. Other text was logged, as a number would be."""
    numeric = {key for row in run.scalars for key in row.values} if run.texts else set()
    for key, texts in run.texts.items():
        line, first = texts[0]
        if key in numeric or _NEARLY_A_NUMBER.fullmatch(first.fields["text"]):
            reading.note(
                f"{table.at(line)}: {quoted(first.fields['text'])} is not a number; kept "
                f"{phrases.count(len(texts), 'such value')} of {quoted(key)} as text."
            )
        elif bare(key) in TIME:
            reading.note(
                f"{table.at(line)}: {quoted(first.fields['text'])} is not a date that tracker can "
                f"read, such as {dates.EXAMPLE}; kept {quoted(key)} as text."
            )
        elif all(text.fields == first.fields for _, text in texts):
            yield Config({key: first.fields["text"]})
            continue
        yield from (text for _, text in texts)


def _note_assumptions(table: Table, layout: Layout, reading: Reading) -> None:
    if not layout.step:
        reading.note(
            f"{table.path} has no step column, so its rows are counted from 0. "
            "To use a column, give --step-column."
        )
    if layout.key and (unused := [c for c in table.columns if c not in vars(layout).values()]):
        reading.note(f"{table.path}: these columns are not imported: {phrases.listed(unused, 8)}.")


def _exported_names(path: Path, reading: Reading) -> dict[str, str]:
    """By run id, from the table of runs that `tracker export` writes beside the metrics."""
    beside = path.with_stem("runs")
    if path.stem != "metrics" or not beside.is_file():
        return {}
    rows = (cells for _, cells in _open(beside, reading).rows(reading.quietly()))
    return {str(row.get("run_id")): str(row["name"]) for row in rows if "name" in row}
