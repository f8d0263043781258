"""`tracker.log` beside other trackers' calls, and what each keeps when it is killed."""

import itertools
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import fmean

from benchmarks.jobs.loggers import KINDS, TRACKERS
from benchmarks.results import Row
from benchmarks.timing import interleave
from benchmarks.turns import Job
from benchmarks.workspace import RECORDED, Workspace, environment, output, script

_OWN = ("tracker", "under `tracker run`")
_PEERS = [name for name in TRACKERS if name != "tracker"]


def log(workspace: Workspace) -> list[Row]:
    return [_row(workspace, keys=10, turn=15, rounds=8), _row(workspace, 5000, turn=4, rounds=4)]


def _row(workspace: Workspace, keys: int, turn: int, rounds: int) -> Row:
    folders = {name: workspace.new_data() for name in (*_OWN, *_PEERS)}
    cases = list(itertools.product(folders, KINDS, (True, False)))
    calls = 1 + turn * rounds * len(KINDS) * 2 + turn

    def command(action: str, name: str) -> list[str]:
        python, tool = (sys.executable, "tracker") if name in _OWN else (workspace.peer(), name)
        launcher = RECORDED if (action, name) == ("log", _OWN[1]) else []
        return [*launcher, python, *script("loggers", action, tool, folders[name].path, keys)]

    def settings(name: str) -> dict[str, str]:
        return environment(folders[name], TORCH_FOLDER=sysconfig.get_path("purelib"))

    def lost(name: str) -> int:
        return calls - int(output(command("count", name), settings(name)).split()[-1])

    with ExitStack() as stack:
        jobs = {n: stack.enter_context(Job(command("log", n), settings(n))) for n in folders}
        firsts = {name: _calls(job, 1, "float", True) for name, job in jobs.items()}
        turns = {str(case): partial(_calls, jobs[case[0]], turn, *case[1:]) for case in cases}
        means = interleave(turns, rounds)
        for job in jobs.values():
            job.find_family()
            _calls(job, turn, "float", False)
            job.kill()
    with ThreadPoolExecutor(2) as pool:
        losses = dict(zip(folders, pool.map(lost, folders), strict=True))

    def mean(name: str, kind: str) -> float:
        """With its share of the first call, which opens files and starts threads."""
        return fmean(means[str(c)] for c in cases if c[:2] == (name, kind)) + firsts[name] / calls

    def text(name: str) -> str:
        times = " / ".join(f"{mean(name, kind) * 1e6:,.0f}" for kind in KINDS)
        return f"{name} {times} µs, {losses[name]} lost"

    worst = max(mean(own, k) / min(mean(peer, k) for peer in _PEERS) for own in _OWN for k in KINDS)
    return Row(
        f"`tracker.log` of {keys:,} floats / NumPy scalars / tensors, and steps lost to `kill -9`",
        f"at most {worst:.2f}× the best: {'; '.join(map(text, _OWN))}",
        "; ".join(map(text, _PEERS)),
        "≤ 0.5×, none lost",
        worst <= 0.5 and not any(losses[name] for name in _OWN),
    )


def _calls(job: Job, count: int, kind: str, with_step: bool) -> float:
    job.tell(f"{count} {kind} {with_step}")
    return float(job.line_with("seconds ").split()[-1]) / count
