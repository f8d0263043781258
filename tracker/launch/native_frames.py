"""Reads a local rank's stack with py-spy, which works even when the rank logs nothing."""

import json
import shutil
import socket
import subprocess
from dataclasses import dataclass

import psutil

from tracker.analysis.processes import system_status
from tracker.analysis.state import Process
from tracker.runners.probe.events import Frame

TIMEOUT_S = 30


@dataclass(frozen=True)
class NativeStack:
    stopped: bool
    frames: list[Frame]  # of the main thread, outermost first
    problem: str | None = None  # why there are none


def dump_stack(process: Process) -> NativeStack | None:
    """None for a process that this host cannot see."""
    if process.host != socket.gethostname():
        return None
    try:
        stopped = system_status(process) == psutil.STATUS_STOPPED
    except psutil.Error:
        return None
    program = shutil.which("py-spy")
    if program is None:
        return NativeStack(stopped, [], "Install py-spy to see native frames.")
    # Native frames need the process paused and resumed, which a stopped one must be spared.
    mode = "--nonblocking" if stopped else "--native"
    try:
        answer = subprocess.run(
            [program, "dump", "--json", mode, "--pid", str(process.pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            check=True,
        )
        threads = json.loads(answer.stdout)
    except subprocess.CalledProcessError as error:
        reason = error.stderr.strip().partition("\n")[0]
        return NativeStack(stopped, [], f"py-spy failed: {reason}")
    except (OSError, subprocess.TimeoutExpired, ValueError) as error:
        return NativeStack(stopped, [], f"py-spy failed: {error}")
    threads.sort(key=lambda thread: thread.get("thread_name") != "MainThread")
    frames = [
        Frame(file=frame["short_filename"], line=frame["line"], function=frame["name"])
        for frame in reversed(threads[0]["frames"] if threads else [])
    ]
    return NativeStack(stopped, frames)
