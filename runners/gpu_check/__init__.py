"""Tries tracker on a real GPU. It needs only torch, and leaves a folder that is judged anywhere."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..probe import variables
from ..probe.events import HeartbeatEvent, StallEvent
from ..process.injection import recording_environment
from .table import CHECKS, ON_TWO_RANKS, RESULTS, TIMED, read_log

LIMIT_S = 450.0  # for all the jobs
JOB_LIMIT_S = 150.0
STALLED_HEARTBEATS = 4  # heartbeats in a pause, after which a deadlock can be proved

_JOBS = Path(__file__).with_name("jobs.py")
# NCCL refuses two ranks on one GPU unless each claims to be on another host.
_ONE_CARD = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}


class NoGpu(Exception):
    """The message says what the Python that was given lacks."""


def record(
    python: str,
    folder: Path,
    say: Callable[[str], None],
    checks: Sequence[str] = CHECKS,
    options: Sequence[str] = (),
) -> None:
    """Run the jobs. `folder` becomes a data folder with a run for each, and their `RESULTS`."""
    deadline = time.monotonic() + LIMIT_S
    run = partial(_run, [python, str(_JOBS), *options], folder.absolute(), deadline)
    results: dict[str, Any] = {"machine": run("machine", tracked=False)}
    if "problem" in results["machine"]:
        raise NoGpu(f"{python} cannot use a GPU: {results['machine']['problem']}")
    for name in checks:
        say(f"Running {name}.")
        if name in TIMED:
            before, tracked = run(name, tracked=False), run(name)
            results[name] = tracked | {"plain": [before, run(name, tracked=False)]}
        else:
            results[name] = run(name)
        (folder / RESULTS).write_text(json.dumps(results, indent=1))


def _run(
    command: list[str], folder: Path, deadline: float, name: str, tracked: bool = True
) -> dict[str, Any]:
    """What the job's first rank printed last, or the `problem`."""
    deadline = min(deadline, time.monotonic() + JOB_LIMIT_S)
    run, environment = folder / "runs" / name, dict(os.environ)
    for variable in (variables.RUN_FOLDER, variables.RECORD, "RANK", "WORLD_SIZE"):
        environment.pop(variable, None)
    if tracked:
        run.mkdir(parents=True)
        environment = recording_environment(folder, run, environment)
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(tempfile.TemporaryFile())
        ranks = []
        for own in _ranks(name):
            pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output}
            rank = subprocess.Popen([*command, name], env=environment | own, stderr=output, **pipes)
            stack.callback(rank.wait)
            stack.callback(rank.kill)
            ranks.append(rank)
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            if name == "hang" and _has_stalled(run):
                return {}
            if time.monotonic() > deadline:
                return {"problem": "it ran out of time"}
            time.sleep(0.1)
        output.seek(0)
        lines = output.read().decode(errors="replace").strip().splitlines()
    if any(codes):
        errors = [line for line in lines if "Error" in line] or lines or [f"exit code {codes}"]
        return {"problem": errors[-1][:300], "output": lines[-60:]}
    told = (line.removeprefix("result ") for line in lines if line.startswith("result {"))
    return dict(json.loads(next(told, "{}")))


def _ranks(name: str) -> list[dict[str, str]]:
    if name not in ON_TWO_RANKS:
        return [{}]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"} | _ONE_CARD
    return [shared | address | {"RANK": str(rank), "NCCL_HOSTID": f"rank{rank}"} for rank in (0, 1)]


def _has_stalled(run: Path) -> bool:
    beats = []
    for log in run.glob("rank-*.jsonl"):
        latest_first = [type(event) for event in reversed(read_log(log))]
        if StallEvent in latest_first:
            beats.append(latest_first[: latest_first.index(StallEvent)].count(HeartbeatEvent))
    return len(beats) == 2 and min(beats) >= STALLED_HEARTBEATS
