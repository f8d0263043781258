"""`tracker.log` beside other trackers' calls, and what each keeps when it is killed."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from benchmarks.jobs.loggers import TRACKERS
from benchmarks.results import Row
from benchmarks.timing import interleave, noise
from benchmarks.turns import Job
from benchmarks.workspace import Workspace, environment, output, script

_WARM, _TURN, _ROUNDS, _LAST = 5, 25, 40, 25


def log(workspace: Workspace) -> list[Row]:
    kinds = {name: name for name in TRACKERS} | {"again": "tracker"}
    folders = {name: workspace.new_data().path for name in kinds}

    def command(action: str, name: str) -> list[str]:
        python = sys.executable if kinds[name] == "tracker" else workspace.peer()
        return [python, *script("loggers", action, kinds[name], folders[name])]

    def lost(name: str) -> int:
        kept = int(output(command("count", name), environment()).split()[-1])
        return _WARM + _TURN * _ROUNDS + _LAST - kept

    with ExitStack() as stack:
        jobs = {n: stack.enter_context(Job(command("log", n), environment())) for n in kinds}
        for job in jobs.values():
            _calls(job, _WARM)
        times = interleave({n: partial(_calls, job, _TURN) for n, job in jobs.items()}, _ROUNDS)
        for job in jobs.values():
            job.find_family()
            _calls(job, _LAST)
            job.kill()
    with ThreadPoolExecutor(2) as pool:
        losses = dict(zip(TRACKERS, pool.map(lost, TRACKERS), strict=True))
    own = (times["tracker"] + times["again"]) / 2
    peers = [name for name in TRACKERS if name != "tracker"]
    row = Row(
        "`tracker.log` of ten scalars every 10 ms, and steps lost to `kill -9`",
        f"{own * 1e6:.0f} µs, {losses['tracker']} lost, {noise(times['tracker'], times['again'])}",
        "; ".join(f"{name} {times[name] * 1e6:,.0f} µs, {losses[name]} lost" for name in peers),
        "the fastest, none lost",
        own < min(times[name] for name in peers) and not losses["tracker"],
    )
    return [row]


def _calls(job: Job, count: int) -> float:
    job.tell(count)
    return float(job.line_with("seconds ").split()[-1]) / count
