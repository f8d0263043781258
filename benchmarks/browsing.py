"""Listing a thousand runs and opening a very long one, beside MLflow and Trackio."""

import json
import os
import re
from functools import partial
from pathlib import Path

from benchmarks.jobs.histories import PEERS, PROJECT
from benchmarks.results import Row
from benchmarks.simulation import SimulatedRun
from benchmarks.timing import in_new_process, interleave, noise, seconds
from benchmarks.workspace import ROOT, TRACKER, Workspace, environment, output, script
from tracker.logs.folder import DataFolder
from tracker.store import Store

_LENGTHS = [1_000_000, *[20] * 999]


def browse(workspace: Workspace) -> list[Row]:
    data = workspace.stored("history", _write_history)
    folders = {name: workspace.kept(name, partial(_fill, workspace, name)) for name in PEERS}
    database = f"sqlite:///{folders['MLflow']}/mlflow.db"
    env = environment(data, TRACKIO_DIR=folders["Trackio"], MLFLOW_TRACKING_URI=database)

    def list_runs(*command: str) -> float:
        return seconds(lambda: _require_every_run(output(list(command), env)))

    def curve(name: str) -> float:
        command = [workspace.peer(), *script("histories", "curve", name, folders[name])]
        return float(output(command, env).split()[-1])

    listings = {
        "tracker": partial(list_runs, *TRACKER, "runs"),
        "MLflow": partial(list_runs, workspace.peer("mlflow"), "runs", "list", "--experiment-id=0"),
        "Trackio": partial(
            list_runs, workspace.peer("trackio"), "list", "runs", "--project", PROJECT
        ),
        "again": partial(list_runs, *TRACKER, "runs"),
    }
    page = partial(in_new_process, _draw_run_page, data)
    pages = {"tracker": page, **{name: partial(curve, name) for name in PEERS}, "again": page}
    return [
        _row("`tracker runs` with 1,000 runs", interleave(listings, rounds=2), 0.5),
        _row("The page of a run with a million steps", interleave(pages, rounds=1), 2),
    ]


def _row(what: str, times: dict[str, float], limit: float) -> Row:
    own = (times["tracker"] + times["again"]) / 2
    measured = f"{own:.2f} s, {noise(times['tracker'], times['again'])}"
    beside = "; ".join(f"{name} {times[name]:.2f} s" for name in PEERS)
    met = own <= limit and own < min(times[name] for name in PEERS)
    return Row(what, measured, beside, f"≤ {limit} s, the fastest", met)


def _require_every_run(listing: str) -> None:
    if len(set(re.findall(r"\brun\d+", listing))) != len(_LENGTHS):
        raise RuntimeError(f"runs are missing from this list:\n{listing[:1000]}")


def _write_history(data: DataFolder) -> None:
    for number, steps in enumerate(_LENGTHS):
        run = SimulatedRun(data, ranks=1, parameters=2, name=f"run{number}", ago=steps)
        for _ in range(steps):
            run.step(detailed=False)
        run.finish()


def _fill(workspace: Workspace, name: str, folder: Path) -> None:
    command = script("histories", "fill", name, folder, json.dumps(_LENGTHS))
    output([workspace.peer(), *command], environment(TRACKIO_DIR=folder))


def _draw_run_page(data: DataFolder) -> float:
    """The server's time, once another run's page has loaded the modules."""
    from streamlit.testing.v1 import AppTest

    def draw(run: str) -> float:
        run_id = Store(data).resolve(run).id
        page.query_params["run"] = run_id
        took = seconds(page.run)
        if page.exception or page.selectbox[0].value != run_id:
            raise RuntimeError(f"the page of {run} was not drawn: {page.exception}")
        return took

    os.environ["TRACKER_DIR"] = str(data.path)
    page = AppTest.from_file(ROOT / "dashboard" / "app.py", default_timeout=600).run()
    page.switch_page("screens/run.py")
    draw("run1")
    return draw("run0")
