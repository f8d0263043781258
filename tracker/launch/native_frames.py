"""Looks at a rank of this host from outside, which works even when it cannot speak."""

import json
import shutil
import socket
import subprocess
from dataclasses import dataclass
from typing import Any

import psutil

from tracker.analysis.processes import system_status
from tracker.analysis.state import Process

_LIMIT_S = 30


@dataclass(frozen=True)
class Sighting:
    stopped: bool
    frames: list[dict[str, Any]]  # of the main thread, outermost first
    problem: str | None = None  # why there are none


def look_at(process: Process) -> Sighting | None:
    """None for a process that this host cannot see."""
    if process.host != socket.gethostname():
        return None
    try:
        stopped = system_status(process) == psutil.STATUS_STOPPED
    except psutil.Error:
        return None
    program = shutil.which("py-spy")
    if program is None:
        return Sighting(stopped, [], "Install py-spy to see native frames.")
    # Native frames need the process paused and resumed, which a stopped one must be spared.
    mode = "--nonblocking" if stopped else "--native"
    try:
        answer = subprocess.run(
            [program, "dump", "--json", mode, "--pid", str(process.pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_LIMIT_S,
            check=True,
        )
        threads = json.loads(answer.stdout)
    except subprocess.CalledProcessError as error:
        reason = error.stderr.strip().partition("\n")[0]
        return Sighting(stopped, [], f"py-spy failed: {reason}")
    except (OSError, subprocess.TimeoutExpired, ValueError) as error:
        return Sighting(stopped, [], f"py-spy failed: {error}")
    threads.sort(key=lambda thread: thread.get("thread_name") != "MainThread")
    frames = [
        {"file": frame["short_filename"], "line": frame["line"], "function": frame["name"]}
        for frame in reversed(threads[0]["frames"] if threads else [])
    ]
    return Sighting(stopped, frames)
