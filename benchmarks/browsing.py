"""Listing runs, a small query and finishing a run among 10,000, beside MLflow and Trackio."""

import compileall
import itertools
import re
import shutil
import time
from collections.abc import Callable
from functools import partial

from benchmarks import stores
from benchmarks.jobs.histories import PEERS, PROJECT, STEPS
from benchmarks.results import Row
from benchmarks.timing import interleave, seconds, time_of_children
from benchmarks.workspace import ROOT, TRACKER, Workspace, environment, output, script
from tracker.logs.folder import DataFolder
from tracker.store import Store

_FEW, _MANY = 100, 10_000
_ROUNDS = 3
_QUERY = """SELECT value FROM metrics
    WHERE run_id = (SELECT run_id FROM runs WHERE name = 'run7') AND key = 'loss'"""
_TRACKIO_QUERY = (
    "SELECT json_extract(CAST(metrics AS TEXT), '$.loss') FROM metrics WHERE run_name = 'run7'"
)

Turns = dict[str, Callable[[], float]]


def browse(workspace: Workspace) -> list[Row]:
    for folder in ("tracker", "runners", "migrations"):  # as pip has done for the peers
        compileall.compile_dir(ROOT / folder, quiet=1)
    few, many = (stores.tracker_store(workspace, runs) for runs in (_FEW, _MANY))
    folders = {
        name: shutil.copytree(stores.peer_store(workspace, name, _MANY), workspace.scratch / name)
        for name in PEERS
    }
    database = f"sqlite:///{folders['MLflow']}/mlflow.db"
    env = environment(TRACKIO_DIR=folders["Trackio"], MLFLOW_TRACKING_URI=database)
    names = (f"new{number}" for number in itertools.count())

    def peer_script(action: str, name: str, run: str) -> list[str]:
        return [workspace.peer(), *script("histories", action, name, folders[name], run)]

    def finish_peer(name: str) -> float:
        return float(output(peer_script("finish", name, next(names)), env).split()[-1])

    trackio, mlflow = workspace.peer("trackio"), workspace.peer("mlflow")
    listed, losses = (
        partial(_command, r"\brun\d+"),
        partial(_command, r"\b\d+\.\d{3}|\b10\b", STEPS),
    )
    listings: Turns = {
        "few": partial(listed, _FEW, [*TRACKER, "runs"], environment(few)),
        "many": partial(listed, _MANY, [*TRACKER, "runs"], environment(many)),
        "Trackio": partial(listed, _MANY, [trackio, "list", "runs", "--project", PROJECT], env),
    }
    # MLflow's command lists its first 1,000 runs.
    slow_listing = partial(listed, 1000, [mlflow, "runs", "list", "--experiment-id=0"], env)
    query = [trackio, "query", "project", "--project", PROJECT, "--sql", _TRACKIO_QUERY]
    queries: Turns = {
        "few": partial(losses, [*TRACKER, "sql", _QUERY], environment(few)),
        "many": partial(losses, [*TRACKER, "sql", _QUERY], environment(many)),
        "Trackio": partial(losses, query, env),
    }
    slow_query = partial(losses, peer_script("query", "MLflow", "run7"), env)
    finishes: Turns = {
        "few": partial(_finish, few),
        "many": partial(_finish, many),
        "Trackio": partial(finish_peer, "Trackio"),
    }
    return [
        _row("`tracker runs`", listings, slow_listing),
        _row("A query for one run's losses", queries, slow_query),
        _row("Storing a finished run", finishes, partial(finish_peer, "MLflow")),
    ]


def _row(what: str, turns: Turns, mlflow: Callable[[], float]) -> Row:
    """MLflow takes one turn, since it needs seconds to start."""
    times = interleave(turns, _ROUNDS) | {"MLflow": mlflow()}
    growth, best = times["many"] / times["few"], min(times[name] for name in PEERS)
    return Row(
        f"{what}, among {_MANY:,} runs",
        f"{times['many']:.2f} s of CPU: {growth:.2f}× that among {_FEW}",
        "; ".join(f"{name} {times[name]:.3g} s" for name in PEERS),
        "≤ 2×; twice as fast as the best",
        growth <= 2 and 2 * times["many"] <= best,
    )


def _command(pattern: str, count: int, command: list[str], env: dict[str, str]) -> float:
    """Its CPU time, if it prints `count` different matches of the pattern."""
    before = time_of_children()
    printed = output(command, env)
    if len(set(re.findall(pattern, printed))) < count:
        raise RuntimeError(f"{command} left something out:\n{printed[:1000]}")
    return time_of_children() - before


def _finish(data: DataFolder) -> float:
    """The supervisor's last sync, with all of the run still to be stored, as the peers have."""
    store, run = Store(data), stores.short_run(data, "new", ago=STEPS)
    run.finish()
    took = seconds(partial(store.sync, about=[run.folder.id]), time.process_time)
    if (row := store.run(run.folder.id)).steps != STEPS or row.ended_at is None:
        raise RuntimeError(f"the run was not stored: {row}")
    return took
