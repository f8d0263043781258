"""`tracker import` beside the libraries that people would otherwise read the same files with."""

import re
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv

from benchmarks.results import Row
from benchmarks.timing import time_of_children
from benchmarks.workspace import TRACKER, Workspace, environment, output, script
from tracker.importers import tfevents

_MB = 1000
_PEER_MB = 2  # of events, since TensorBoard takes many minutes for 1 GB
_KEYS = [f"train/value{number}" for number in range(10)]


def csv(workspace: Workspace) -> list[Row]:
    rows = []
    for shape, per_row, write in (
        ("ten values", len(_KEYS), _wide),
        ("a key and a value", 1, _long),
    ):
        folder = workspace.kept(f"csv-{per_row}-{_MB}", partial(_write_csv, write))
        [path] = folder.iterdir()
        peer, said = _cpu_seconds([sys.executable, *script("loaders", path)], environment())
        own, values = _import(workspace, path)
        if values != int(said) * per_row:
            raise RuntimeError(f"{values:,} values were imported of {int(said):,} rows")
        rows.append(
            Row(
                f"`tracker import` of 1 GB of CSV, {shape} a row, without loading the store",
                f"{own / peer:.2f}× ({own:.1f} s of CPU)",
                f"`pandas.read_csv` {peer:.1f} s",
                "≤ 2×",
                own <= 2 * peer,
            )
        )
    return rows


def tensorboard(workspace: Workspace) -> list[Row]:
    folders = {
        size: workspace.kept(f"events-{size}", partial(_write_events, size))
        for size in (0, _PEER_MB, _MB)
    }
    (start, _), (whole, said) = (
        _cpu_seconds([workspace.peer(), *script("loaders", folders[size])], environment())
        for size in (0, _PEER_MB)
    )
    own, values = _import(workspace, folders[_MB])
    if (int(said), values) != (_event_count(_PEER_MB), _event_count(_MB)):
        raise RuntimeError(f"TensorBoard read {said.strip()} values, and tracker {values}")
    peer = start + (whole - start) * _MB / _PEER_MB
    row = Row(
        "`tracker import` of 1 GB of TensorBoard's scalars, without loading the store",
        f"{own / peer:.3f}× ({own:.1f} s of CPU)",
        f"TensorBoard's Python loader {peer:.0f} s, extrapolated from {_PEER_MB} MB",
        "≤ 0.5×",
        2 * own <= peer,
    )
    return [row]


def _import(workspace: Workspace, source: Path) -> tuple[float, int]:
    """Its time, and the values that it added."""
    data = workspace.new_data()
    spent, said = _cpu_seconds([*TRACKER, "import", str(source)], environment(data))
    shutil.rmtree(data.path)
    [count] = re.findall(r"([\d,]+) values", said)
    return spent, int(count.replace(",", ""))


def _cpu_seconds(command: list[str], env: dict[str, str]) -> tuple[float, str]:
    before = time_of_children()
    said = output(command, env)
    return time_of_children() - before, said


def _wide(steps: np.ndarray, random: np.random.Generator) -> pyarrow.Table:
    values = {key: random.normal(size=len(steps)) for key in _KEYS}
    return pyarrow.table({"step": steps, **values})


def _long(steps: np.ndarray, random: np.random.Generator) -> pyarrow.Table:
    every = steps.repeat(len(_KEYS))
    values = random.normal(size=len(every))
    return pyarrow.table({"step": every, "key": _KEYS * len(steps), "value": values})


def _write_csv(rows: Callable[..., pyarrow.Table], folder: Path) -> None:
    random, step = np.random.default_rng(0), 0
    with (folder / "metrics.csv").open("wb") as file:
        while file.tell() < _MB * 10**6:
            options = pyarrow.csv.WriteOptions(include_header=not step, quoting_style="none")
            pyarrow.csv.write_csv(rows(np.arange(step, step := step + 2000), random), file, options)


def _event_count(megabytes: int) -> int:
    return max(megabytes * 10**6 // 54, 1)


def _write_events(megabytes: int, folder: Path) -> None:
    """One scalar in each, as torch's `add_scalar` writes them."""
    event = tfevents.parse("Event", b"")
    value = event.summary.values.add()
    with (folder / "events.out.tfevents.1.host").open("wb") as file:
        for number in range(_event_count(megabytes)):
            event.wall_time, event.step = 1.7e9 + number / 100, number // len(_KEYS) + 1
            value.tag, value.simple_value = _KEYS[number % len(_KEYS)].encode(), 1 / (number + 1)
            record = event.SerializeToString()
            for part in (len(record).to_bytes(8, "little"), record):
                file.write(part + tfevents._checksum(part).to_bytes(4, "little"))
