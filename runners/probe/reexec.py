"""Starts a Python again under a supervisor, before it has run a line of its program.

`tracker hook` copies this file alone into an environment, so it imports nothing of the probe.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable

# Ray's workers are among them: Ray follows each by its pid.
_NOT_A_JOB = re.compile(
    r"tracker(\..*)?|pip[\d.]*|ipykernel.*|jupyter.*|(setup|default)_worker\.py"
)


def record(supervisor: list[str]) -> None:
    """TRACKER_RECORD is set."""
    if os.environ["TRACKER_RECORD"] != "0" and "TRACKER_RUN_FOLDER" not in os.environ:
        _exec_under(supervisor)


def relay(spool: str) -> str:
    """A supervisor is around the job. Returns where to record, if this process goes on."""
    outer = json.loads(os.environ["TRACKER_RELAY"])
    if os.environ.get("SLURM_STEP_ID") != outer["step"]:
        _exec_under(outer["supervisor"])
    if not os.path.isdir(spool):  # it is on another node, or outside this container
        spool = os.environ["TRACKER_RUN_FOLDER"] = outer["folder"]
    return spool


def _exec_under(supervisor: list[str]) -> None:
    with contextlib.suppress(OSError):
        arguments = own_arguments()
        flags, program = python_options(arguments)
        if program and "i" not in flags and not _NOT_A_JOB.fullmatch(os.path.basename(program)):
            os.execv(supervisor[0], [*supervisor, sys.executable, *arguments])


def own_arguments() -> list[str]:
    if hasattr(sys, "orig_argv"):
        return sys.orig_argv[1:]
    with open("/proc/self/cmdline", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")[1:-1]]


def python_options(arguments: Iterable[str]) -> tuple[str, str | None]:
    """Python's one-letter flags, and its script or module: None for `-c`, a prompt or stdin."""
    remaining, flags = iter(arguments), ""
    for argument in remaining:
        options = re.fullmatch(r"-([^cmWX]*)([cmWX]?)(.*)", argument, re.DOTALL)
        if options is None:
            return flags, argument
        letters, taker, value = options.groups()
        flags += letters
        if argument == "-" or taker == "c":
            break
        if taker and not value:
            value = next(remaining, "")
        if taker == "m":
            return flags, value
    return flags, None
