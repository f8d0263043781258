"""How each peer is served, and which of its pages shows each shape of data."""

import contextlib
import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import browser
from benchmarks.jobs.peer_stores import PEERS, SHAPES
from benchmarks.page_data import KEYS, RUNS, STEPS
from benchmarks.workspace import Workspace, environment, output, script

WAIT_S = 10
_OF_ONE_RUN = "long", "keys"  # the last can leave a server busy for minutes
_TENSORBOARD_LOADS_S = 120


@dataclass(frozen=True)
class Visit:
    url: str
    is_drawn: str  # JavaScript


Visits = dict[str, Visit]  # by `list`, `sweep`, `keys` and `long`


def _has(selector: str, text: str = "") -> str:
    found = f"[...document.querySelectorAll({json.dumps(selector)})]"
    return f"{found}.some((one) => one.textContent.includes({json.dumps(text)}))"


@contextlib.contextmanager
def _serving(
    workspace: Workspace, command: Callable[[int], list[str]], **env: object
) -> Iterator[str]:
    with browser.serving(command, environment(None, **env), workspace.scratch) as (address, _):
        yield address


@contextlib.contextmanager
def _trackio(workspace: Workspace, folder: Path) -> Iterator[Visits]:
    show = "import trackio; trackio.show(open_browser=False, host='127.0.0.1', server_port={})"
    python = workspace.peer()
    with _serving(
        workspace, lambda port: [python, "-c", show.format(port)], TRACKIO_DIR=folder
    ) as at:
        listed = {"list": Visit(f"{at}/runs?project=sweep", _has(".runs-table tr", "run9"))}
        yield listed | {
            one: Visit(f"{at}/?project={one}", _has("canvas.marks"))
            for one in ("sweep", *_OF_ONE_RUN)
        }


@contextlib.contextmanager
def _mlflow(workspace: Workspace, folder: Path) -> Iterator[Visits]:
    store = f"--backend-store-uri=sqlite:///{folder}/mlflow.db"
    command = [workspace.peer("mlflow"), "server", store, "--workers=1", "--host=127.0.0.1"]
    no_jobs = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with _serving(workspace, lambda port: [*command, f"--port={port}"], **no_jobs) as at:
        runs, curve = (
            f"{at}/#/experiments/1/runs",
            _has(".js-plotly-plot .scatterlayer path.js-line"),
        )
        visits = {"list": Visit(runs, _has(".ag-row", "run9"))}
        visits["sweep"] = Visit(f"{runs}?compareRunsMode=CHART", curve)
        for shape in _OF_ONE_RUN:
            number = 1 + SHAPES.index(shape)
            found = _ask(f"{at}/api/2.0/mlflow/runs/search", {"experiment_ids": [str(number)]})
            run = json.loads(found)["runs"][0]["info"]["run_id"]
            visits[shape] = Visit(f"{at}/#/experiments/{number}/runs/{run}/model-metrics", curve)
        yield visits


@contextlib.contextmanager
def _tensorboard(workspace: Workspace, folder: Path) -> Iterator[Visits]:
    """A server for each shape, once it has loaded it. Of over 500 runs, it charts none unasked."""
    command = [workspace.peer("tensorboard"), "--host=127.0.0.1", "--reload_interval=0"]
    last = {
        "sweep": ("tags", f'"run{RUNS - 1}"'),
        "keys": ("tags", f"group{KEYS // 10 - 1}/metric9"),
        "long": ("scalars?run=long&tag=loss", f" {STEPS},"),
    }

    def served(shape: str, port: int) -> list[str]:
        return [*command, f"--logdir={folder / shape}", f"--port={port}"]

    with contextlib.ExitStack() as servers:
        at = {s: servers.enter_context(_serving(workspace, partial(served, s))) for s in SHAPES}
        deadline = time.monotonic() + _TENSORBOARD_LOADS_S
        for shape, (path, text) in last.items():
            while text not in _ask(f"{at[shape]}/data/plugin/scalars/{path}"):
                if time.monotonic() > deadline:
                    raise RuntimeError(f"TensorBoard has not loaded {shape}")
                time.sleep(0.5)
        chart = {s: _has("scalar-card-data-table tb-data-table-content-row", s) for s in SHAPES}
        listed = Visit(f"{at['sweep']}/#timeseries", _has("runs-data-table", "run1"))
        yield {"list": listed} | {s: Visit(f"{at[s]}/#timeseries", chart[s]) for s in _OF_ONE_RUN}


def _ask(url: str, body: object = None) -> str:
    """Empty for what the server does not have yet."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return str(answer.read().decode())
    except urllib.error.HTTPError:
        return ""


_SERVERS = {"Trackio": _trackio, "MLflow": _mlflow, "TensorBoard": _tensorboard}


def seconds_of_each(workspace: Workspace) -> dict[str, dict[str, float | None]]:
    """By peer and page. `first` is the list, in a browser that has cached nothing."""

    def fill(name: str, folder: Path) -> None:
        command = script("peer_stores", name, folder, RUNS, KEYS, STEPS)
        output([workspace.peer(), *command], environment(TRACKIO_DIR=folder))

    found: dict[str, dict[str, float | None]] = {name: {} for name in PEERS}
    for name, times in found.items():
        folder, profile = (
            workspace.kept(f"pages-{name}", partial(fill, name)),
            workspace.scratch / name,
        )
        with _SERVERS[name](workspace, folder) as visits, browser.chromium(profile) as tab:
            for key, visit in ({"first": visits["list"]} | visits).items():
                tab.open(visit.url)
                times[key] = tab.seconds_until(visit.is_drawn, WAIT_S)
    return found
