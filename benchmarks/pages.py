"""Each page of the dashboard until Chromium has drawn it, beside the peers' own pages."""

import contextlib
import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks import browser, page_data, peer_pages
from benchmarks.results import Row
from benchmarks.workspace import TRACKER, Workspace, environment
from tracker.logs.folder import DataFolder
from tracker.store import Store

_LIMIT_S = 120
_TICK_S = 0.01  # of the clock that counts CPU time
# The script has ended, and every panel and each chart in sight is there.
_IS_DRAWN = """!window.leaving &&
    document.querySelector('[data-test-script-state="notRunning"] .tracker') &&
    !document.querySelector('[data-testid="stSkeleton"]') &&
    !document.querySelector('[class*="st-key-panel-"]:not(:has(.tracker))') &&
    ![...document.querySelectorAll('[class*="st-key-chart-"]:not(:has([aria-busy="false"]))')]
        .some((chart) => chart.getBoundingClientRect().top < innerHeight)"""
_HAS_EVERY_CHART = """!document.querySelector(".chart:not(:has(.main-svg))")"""
_FOLLOW_LINK = """(url) => {
    window.leaving = true;
    const app = document.querySelector("[data-test-script-state]");
    new MutationObserver(() => (window.leaving = false))
        .observe(app, { attributeFilter: ["data-test-script-state"] });
    history.pushState({}, "", url);
    dispatchEvent(new PopStateEvent("popstate"));
    return performance.now();
}"""
_LOSSES = """[...document.querySelector(".chart")._fullData[0].y]"""
_BESIDE_PEERS = {
    "first": "The first visit, with nothing cached: 1,000 runs listed",
    "list": "The page that lists 1,000 runs",
    "sweep": "The page of 1,000 runs' losses",
    "keys": "The page of a run with 5,000 keys",
    "long": "The page of a loss over a million steps",
}
_TITLES = {
    "list": "Runs, 1,000 listed",
    "sweep": "Metrics, 1,000 runs' losses",
    "keys": "Metrics, 5,000 keys",
    "long": "Metrics, a loss over a million steps",
}
# The name, the URL with runs by their names, and a text that the page must show.
_PAGES = (
    ("list", "?", "run9"),
    ("sweep", "metrics?match=sweep&group=config.lr&metric=steps:loss", "lr=0.01 ("),
    ("keys", "metrics?run={keys}", "group0/metric0"),
    ("long", "metrics?run={long}&metric=steps:loss", "Loss"),
    ("Overview, a short run", "run?run={run7}", "Gradient norm"),
    ("Runs, grouped", "?group=config.lr", "lr=0.01"),
    ("Metrics, 50 runs", "metrics?match=sweep", "The first 50 of"),
    ("Metrics, 1,000 runs", "metrics?match=sweep&group=config.depth", "depth=2 ("),
    ("Metrics, a million steps", "metrics?run={long}", "Gradient norm"),
    ("Overview, a million steps", "run?run={long}", "Agreement and overflow"),
    ("Step time, a million steps", "timing?run={long}", "Step time by phase"),
    ("Model, 100,000 steps", "model?run={deep}", "layers.1"),
    ("Model, 3,000 parameters", "model?run={wide}", "Click a row"),
    ("Model, one parameter", "model?run={deep}&parameter=layers.3.up.weight", "Update size"),
    ("Ranks, 16 ranks", "ranks?run={ranks}", "rank 5"),
    ("Ranks, a million steps", "ranks?run={long}", "Norm"),
    ("Logs", "logs?run={output}", "The last 500 of"),
    ("System", "system?run={output}", "gpu.0.percent"),
    ("Hang", "hang?run={hung}", "Who waits for whom"),
    ("Media", "media?run={output}", "sample3"),
    ("Changes", "changes?reference={run7}&candidate={run8}", "lr"),
    ("Compare", "compare?reference={reference}&candidate={candidate}", "Differences, against"),
    ("SQL", "sql?", " rows"),
)


@dataclass(frozen=True)
class _Cost:
    seconds: float
    server_seconds: float  # of CPU
    server_bytes: int  # at its peak so far


def pages(workspace: Workspace) -> list[Row]:
    large = workspace.stored("pages", page_data.write)
    tenth = workspace.stored("pages-tenth", partial(page_data.write, shrink=10))
    opened, moved = (_costs(workspace, large, by_link) for by_link in (False, True))
    small, peers = _costs(workspace, tenth, by_link=True), peer_pages.seconds_of_each(workspace)
    del moved["first"]
    return [
        *(_beside_peers(name, opened[name].seconds, peers) for name in _BESIDE_PEERS),
        _of_all("opened by its URL", {name: opened[name] for name in moved}),
        _of_all("reached by a link", moved),
        *_growth(moved, small),
    ]


def _beside_peers(name: str, own: float, peers: dict[str, dict[str, float | None]]) -> Row:
    times = {peer: found[name] for peer, found in peers.items() if name in found}
    beside = "; ".join(
        f"{peer} {took:.2f} s" if took else f"{peer} not drawn in {peer_pages.WAIT_S} s"
        for peer, took in times.items()
    )
    met = own <= 1 and 2 * own <= min(took or peer_pages.WAIT_S for took in times.values())
    return Row(_BESIDE_PEERS[name], f"{own:.2f} s", beside, "≤ 1 s, twice as fast as the best", met)


def _of_all(how: str, costs: dict[str, _Cost]) -> Row:
    times = {name: cost.seconds for name, cost in costs.items()}
    slowest, late = max(times, key=times.__getitem__), sum(took > 1 for took in times.values())
    measured = f"median {statistics.median(times.values()):.2f} s, {late} over 1 s"
    beside = f"the slowest: {_TITLES.get(slowest, slowest)}, {times[slowest]:.2f} s"
    return Row(f"Each of {len(times)} pages, {how}", measured, beside, "≤ 1 s", not late)


def _growth(large: dict[str, _Cost], small: dict[str, _Cost]) -> Iterator[Row]:
    times = {name: large[name].server_seconds / small[name].server_seconds for name in large}
    worst = max(times, key=times.__getitem__)
    peak, before = (max(cost.server_bytes for cost in own.values()) for own in (large, small))
    yield Row(
        "Each page at ten times the data, on the server",
        f"at most {times[worst]:.1f}× the time ({_TITLES.get(worst, worst)}), "
        f"{peak / before:.1f}× the memory",
        f"{small[worst].server_seconds:.2f} s of CPU, {before / 1e6:,.0f} MB",
        "≤ 12×",
        max(times[worst], peak / before) <= 12,
    )
    among, alone = (own["Overview, a short run"].seconds for own in (large, small))
    beside = f"among 100: {alone:.2f} s"
    ratio = among / alone
    yield Row("One run's page among 1,000 runs", f"{ratio:.2f}×", beside, "≤ 1.5×", ratio <= 1.5)


def _costs(workspace: Workspace, data: DataFolder, by_link: bool) -> dict[str, _Cost]:
    """Of one visit to each page, from a new server and a new browser."""
    store, costs = Store(data), {}
    ids = {run.name: run.id for run in store.runs()}
    with _dashboard(workspace, data) as (address, server, tab):
        for name, url, text in [("first", *_PAGES[0][1:]), *_PAGES]:
            url, before = f"{address}/{url.format(**ids)}", _cpu_seconds(server)
            if by_link and name != "first":
                since_ms = tab.evaluate(f"({_FOLLOW_LINK})({json.dumps(url)})")
            else:
                since_ms = 0
                tab.open(url)
            took = tab.seconds_until(_IS_DRAWN, _LIMIT_S, since_ms)
            spent = _cpu_seconds(server) - before
            tab.seconds_until(_HAS_EVERY_CHART, _LIMIT_S)
            shown = tab.evaluate("document.body.innerText")
            if took is None or text not in shown or "Traceback" in shown:
                raise RuntimeError(f"{url} was not drawn:\n{shown[:2000]}")
            if name == "long":
                _require_extremes(store, ids["long"], tab.evaluate(_LOSSES))
            costs[name] = _Cost(took, max(spent, _TICK_S), _peak_bytes(server))
    return costs


@contextlib.contextmanager
def _dashboard(
    workspace: Workspace, data: DataFolder
) -> Iterator[tuple[str, psutil.Process, browser.Browser]]:
    def command(port: int) -> list[str]:
        return [*TRACKER, "dashboard", f"--port={port}"]

    with (
        browser.serving(command, environment(data), workspace.scratch) as (address, server),
        browser.chromium(workspace.scratch / f"browser-{server.pid}") as tab,
    ):
        yield address, server, tab


def _require_extremes(store: Store, run_id: str, drawn: list[float]) -> None:
    [logged] = store.rows("SELECT min(loss), max(loss) FROM steps WHERE run_id = ?", [run_id])
    if [min(drawn), max(drawn)] != list(logged.values()):
        raise RuntimeError(f"the chart spans {min(drawn)} to {max(drawn)}, not {logged}")


def _cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def _peak_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
