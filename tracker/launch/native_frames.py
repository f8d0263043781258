"""Reads a local rank's stack with py-spy, which works even when the rank logs nothing."""

import json
import shutil
import socket
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE, CalledProcessError, TimeoutExpired, check_output

import psutil

from tracker.analysis.processes import system_status
from tracker.analysis.rank_status import RankStatus
from tracker.analysis.state import Process
from tracker.runners.probe.events import Frame

TIMEOUT_S = 30


@dataclass(frozen=True)
class NativeStack:
    stopped: bool
    frames: list[Frame]  # of the main thread, outermost first
    problem: str | None = None  # why there are none


def dump_stack(rank: RankStatus, started: float) -> NativeStack | None:
    """None for a process that this host cannot see."""
    if rank.host != socket.gethostname() or rank.pid is None:
        return None
    process = Process(
        log="", role="rank", host=rank.host, pid=rank.pid, parent=None, started=started
    )
    try:
        stopped = system_status(process) == psutil.STATUS_STOPPED
    except psutil.Error:
        return None
    if shutil.which("py-spy") is None:
        return NativeStack(stopped, [], "Install py-spy to see native frames.")
    # Native frames need the process paused and resumed, which a stopped one must be spared.
    mode = "--nonblocking" if stopped else "--native"
    command = ["py-spy", "dump", "--json", mode, "--pid", str(process.pid)]
    try:
        answer = check_output(command, stdin=DEVNULL, stderr=PIPE, text=True, timeout=TIMEOUT_S)
        threads = json.loads(answer)
    except CalledProcessError as error:
        reason = error.stderr.strip().partition("\n")[0]
        return NativeStack(stopped, [], f"py-spy failed: {reason}")
    except (OSError, TimeoutExpired, ValueError) as error:
        return NativeStack(stopped, [], f"py-spy failed: {error}")
    threads.sort(key=lambda thread: thread.get("thread_name") != "MainThread")
    frames = [
        Frame(file=frame["short_filename"], line=frame["line"], function=frame["name"])
        for frame in reversed(threads[0]["frames"] if threads else [])
    ]
    return NativeStack(stopped, frames)
