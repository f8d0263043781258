"""How the cost of each command, documented query, view and call of the read API grows."""

import gc
import json
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from click.testing import CliRunner

import tracker
from benchmarks import stores
from benchmarks.peak import peak_bytes
from benchmarks.results import Row
from benchmarks.simulation import Drift, SimulatedRun
from benchmarks.workspace import ROOT, Workspace
from tracker.cli import COMMANDS, cli
from tracker.lineage.files import read_checkpoint
from tracker.logs.folder import DataFolder
from tracker.runners.probe import events
from tracker.store import Store
from tracker.store.example_queries import EXAMPLES
from tracker.store.views import VIEWS

_RANKS, _PARAMETERS, _STEPS = 4, 120, 500
_SAVE_EVERY = 100
_ALL = "commands, queries and calls"
# They start a job or a server, move a job's logs, or read no run.
_NOT_TIMED = {"run", "hook", "sync", "dashboard", "notify", "doctor", "demo"}
# In an order in which each finds what it needs. The runs are `drifted` and, the latest, `healthy`.
_ARGUMENTS = {
    **dict.fromkeys(["runs", "prometheus"], ""),
    **dict.fromkeys(["show", "findings", "status", "layout", "code", "files", "report"], "drifted"),
    **dict.fromkeys(["diff", "compare"], "healthy healthy"),
    "fingerprint": "healthy",
    "checkpoint": "checkpoints",
    "sql": "'SELECT count(*) FROM runs'",
    "tag": "healthy best",
    "export": "healthy",
    "publish": "healthy --history history",
    "delete": "healthy --yes",
    "pull": "healthy --history history",
    "import": "losses.csv",
    "prune": "--older-than 1h --include-tagged --dry-run",
    "rebuild": "",
}
_CALLS = (
    *("projects()", "runs().to_dataframe()", "runs().histories(keys=['loss'])"),
    *("runs(filters={'config.seed': 1}, order='-summary_metrics.loss')",),
    *(
        f"run('healthy').{call}"
        for call in (
            *("summary", "metadata", "findings", "files()", "table('completions')", "history()"),
            *("history(stream='steps')", "history(stream='system')", "scan_history()"),
        )
    ),
)
_NAMES_A_RUN = re.compile(r"healthy|drifted|run_id = \(")
_QUERY = re.compile(
    r'```sql\n(?!SET )(.*?)\n```|tracker(?:\.sql\(| sql(?: --format \w+)? )"([^"?]*)"', re.S
)
_PRELOADED = ("store.sync", "store.migration", "reading", "render.report", "history.publishing")


class Use(NamedTuple):
    name: str
    act: Callable[[str], None]
    text: str

    @property
    def concerns_one_run(self) -> bool:
        return _NAMES_A_RUN.search(self.text) is not None


class Cost(NamedTuple):
    seconds: float
    megabytes: float


Costs = dict[Use, Cost]


def growth(workspace: Workspace) -> list[Row]:
    every = uses()
    of_one = [use for use in every if use.concerns_one_run]
    of_all = [use for use in every if not use.concerns_one_run]

    def costs(chosen: list[Use], runs: int, steps: int = _STEPS) -> Costs:
        data = stores.tracker_store(workspace, runs) if runs else workspace.new_data()
        folder = workspace.new_data().path
        _write_runs(data, steps, folder)
        return _costs(chosen, data, folder)

    short, long = costs(every, 0), costs(every, 0, 10 * _STEPS)
    few, more, many = costs(every, 100), costs(of_all, 1000), costs(of_one, 10_000)
    queries = {use: cost for use, cost in many.items() if use.act is _query}
    others = {use: cost for use, cost in many.items() if use not in queries}
    return [
        _row(f"{_ALL}, with ten times the steps ({10 * _STEPS:,})", short, long, 12),
        _row(f"{_ALL}, with ten times the runs (1,000)", few, more, 12),
        _row("commands and calls on one run, among 10,000 runs and 100", few, others, 1.2),
        _row("queries on one run, among 10,000 runs and 100", few, queries, 1.2),
    ]


def uses() -> list[Use]:
    if unknown := COMMANDS.keys() - _ARGUMENTS.keys() - _NOT_TIMED:
        raise RuntimeError(f"these commands have no arguments here: {sorted(unknown)}")
    titles = {query: f"“{title}”" for title, query in EXAMPLES.items()}
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        for number, found in enumerate(_QUERY.findall(page.read_text()), 1):
            titles.setdefault("".join(found), f"query {number} of {page.name}")
    whole = "SELECT max(hash(COLUMNS(*))) FROM {} WHERE run_id = 'healthy'"
    titles |= {whole.format(view.name): f"the view `{view.name}`" for view in VIEWS}
    return [
        *(Use(title, _query, query) for query, title in titles.items()),
        *(Use(f"`Api().{call}`", _call, call) for call in _CALLS),
        *(
            Use(f"`tracker {name}`", _command, f"{name} {rest}")
            for name, rest in _ARGUMENTS.items()
        ),
    ]


def _row(which: str, small: Costs, large: Costs, limit: float) -> Row:
    times = {use: large[use].seconds / small[use].seconds for use in large}
    sizes = {use: large[use].megabytes / small[use].megabytes for use in large}
    slowest, largest = max(times, key=times.__getitem__), max(sizes, key=sizes.__getitem__)
    return Row(
        f"The worst of the {which}",
        f"time {times[slowest]:.1f}× ({slowest.name}, {large[slowest].seconds:.2f} s), "
        f"memory {sizes[largest]:.1f}× ({largest.name}, {large[largest].megabytes:.0f} MB)",
        f"the median of {len(large)}: time {np.median(list(times.values())):.1f}×, "
        f"{np.median([large[use].seconds - small[use].seconds for use in large]) * 1e3:+.0f} ms",
        f"≤ {limit}×",
        max(times[slowest], sizes[largest]) <= limit,
    )


def _costs(chosen: list[Use], data: DataFolder, folder: Path) -> Costs:
    """Each in a process of its own, forked from one that has imported the modules."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *(f"tracker.{name}" for name in _PRELOADED)])
    costs = {}
    for use in chosen:
        with ProcessPoolExecutor(1, context) as pool:
            costs[use] = pool.submit(_cost, use, data, folder).result()
    return costs


def _cost(use: Use, data: DataFolder, folder: Path) -> Cost:
    os.chdir(folder)
    os.environ["TRACKER_DIR"] = str(data.path)
    gc.freeze()  # or a collection would copy the pages that it shares with its parent
    before, began = peak_bytes(), time.process_time()
    use.act(use.text)
    return Cost(time.process_time() - began, (peak_bytes() - before) / 1e6)


def _query(query: str) -> None:
    tracker.sql(query)


def _call(call: str) -> None:
    result = eval(f"api.{call}", {"api": tracker.Api()})
    if isinstance(result, Iterable):
        list(result)


def _command(line: str) -> None:
    result = CliRunner().invoke(cli, line, catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(f"`tracker {line}` exited {result.exit_code}:\n{result.output}")


def _write_runs(data: DataFolder, steps: int, folder: Path) -> None:
    drift = Drift(rank=2, step=steps // 2)
    for name, fault in (("drifted", drift), ("healthy", None)):
        run = SimulatedRun(data, _RANKS, _PARAMETERS, keys=10, name=name, ago=steps, drift=fault)
        _log_the_start(run)
        while run.steps < steps:
            run.train(10)
            _log_the_rest(run)
            if not fault and run.steps % _SAVE_EVERY == 0:
                _save(run, folder / "checkpoints" / f"{run.steps}.safetensors")
        run.finish()
        run.folder.path.rename(data.run(name).path)  # the docs use the name as an id
    rows = (f"{step},{1 / step}\n" for step in range(1, steps + 1))
    (folder / "losses.csv").write_text("step,loss\n" + "".join(rows))
    store = Store(data)
    store.sync()
    found = store.rows("SELECT run_id, step FROM findings WHERE severity = 'error'")
    if found != [{"run_id": "drifted", "step": drift.step}]:
        raise RuntimeError(f"the drift is not the one error: {found}")


def _log_the_start(run: SimulatedRun) -> None:
    source = events.SourceFile(path="train.py", role="script", digest="0a", text="train()\n")
    packages = [events.Package("flash-attn", "2.7", None)]
    for event in (
        events.SourcesEvent(files=[source]),
        events.EnvironmentEvent(values={"python": "3.11"}, packages=packages),
        events.FileEvent(name="notes.txt", file="media/0a.bin", bytes=4),
    ):
        run.logs[0].write(event)


def _log_the_rest(run: SimulatedRun) -> None:
    step = run.steps
    table = events.MediaEvent(step=step, train_step=step, key="completions", kind="table")
    table.columns, table.rows = ["completion", "reward"], [["4", 0.5]] * 8
    values = {"loss": 1 / step, "train/loss": 1 / step, "tokens": 512 * step}
    run.logs[0].write(table)
    run.logs[0].write(events.MetricsEvent(step=step, train_step=step, values=values))
    for log in run.logs:
        log.write(events.ConsoleEvent(train_step=step, lines=[f"Warning: step {step} was slow"]))
        log.write(events.SystemEvent(values={"memory_bytes": 1e9, "cpu_percent": 99.0}))


def _save(run: SimulatedRun, path: Path) -> None:
    """A safetensors file of one number for each parameter."""
    entries = {
        f"{at}.weight": {"dtype": "F32", "shape": [1], "data_offsets": [4 * at, 4 * at + 4]}
        for at in range(_PARAMETERS)
    }
    header, weights = (
        json.dumps(entries).encode(),
        np.random.default_rng(run.steps).bytes(4 * _PARAMETERS),
    )
    path.parent.mkdir(exist_ok=True)
    size = path.write_bytes(len(header).to_bytes(8, "little") + header + weights)
    [file] = read_checkpoint(path)
    tensors = [
        events.SavedTensor(key, [1], "float32", f"{digest:016x}")
        for key, digest in zip(entries, file.digests, strict=True)
    ]
    run.logs[0].write(
        events.SavedEvent(path=str(path), step=run.steps, bytes=size, tensors=tensors)
    )
