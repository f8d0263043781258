"""Finds the job's Python processes that the probe did not get into, and says why."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..probe import variables
from .injection import has_probe

_PYTHON = re.compile(r"python[\d.]*t?", re.IGNORECASE)
TORCHRUN = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}
_COMMUNICATION_THREADS = ("gloo", "nccl")


@dataclass(frozen=True)
class Unreached:
    pid: int
    reason: str  # with the remedy
    rank: int | None  # as its launcher gave it
    uses_torch: bool
    communicates: bool


def unreached(processes: Iterable[psutil.Process]) -> list[Unreached]:
    found, launchers = [], set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            arguments = process.cmdline()
            if not may_train(arguments):
                continue
            environ = process.environ()
            reason = obstacle(arguments, environ, process.cwd())
            if reason is None:
                launchers.add(process.ppid())
            elif process.cmdline() == arguments:  # one that is ending shows no environment
                rank = int(environ["RANK"]) if environ.get("RANK", "").isdecimal() else None
                pid = process.pid
                found.append(Unreached(pid, reason, rank, _uses_torch(pid), _communicates(pid)))
    return [process for process in found if process.pid not in launchers]


def may_train(arguments: Sequence[str]) -> bool:
    """Whether this is a Python other than torchrun.

    It also passes over a process that has written a title over its arguments and environment.
    """
    names = [os.path.basename(argument) for argument in arguments]
    return bool(names and _PYTHON.fullmatch(names[0])) and TORCHRUN.isdisjoint(names)


def obstacle(arguments: Sequence[str], environ: Mapping[str, str], cwd: str) -> str | None:
    """What keeps the probe out of a Python that was started this way, and how to remove it."""
    if flag := _isolating_flag(arguments):
        return f"`python -{flag}` skips the sitecustomize on PYTHONPATH. Leave -{flag} out."
    for entry in environ.get("PYTHONPATH", "").split(os.pathsep):
        folder = os.path.join(cwd, entry)
        if has_probe(folder):
            if environ.get(variables.RUN_FOLDER):
                return None
            return f"{variables.RUN_FOLDER} was removed from the environment. Pass it on."
        if entry and os.path.isfile(os.path.join(folder, "sitecustomize.py")):
            return (
                f"the sitecustomize.py in {entry} comes first on PYTHONPATH. Put that folder last, "
                f"as in PYTHONPATH=$PYTHONPATH:{entry}"
            )
    return "PYTHONPATH was overwritten. Add to it instead, as in PYTHONPATH=$PYTHONPATH:src"


def _isolating_flag(arguments: Sequence[str]) -> str | None:
    remaining = iter(arguments[1:])
    for argument in remaining:
        options = re.fullmatch(r"-([^-cmWX]*)([cmWX]?)(.*)", argument, re.DOTALL)
        if options is None or argument == "-":
            break
        flags, taker, value = options.groups()
        if isolating := set(flags) & set("IES"):
            return min(isolating)
        if taker in ("c", "m"):
            break
        if taker and not value:
            next(remaining, None)
    return None


def _uses_torch(pid: int) -> bool:
    maps = Path(f"/proc/{pid}/maps")
    return maps.exists() and b"libtorch_python" in maps.read_bytes()


def _communicates(pid: int) -> bool:
    names = " ".join(
        p.read_text(errors="replace") for p in Path(f"/proc/{pid}").glob("task/*/comm")
    )
    return any(library in names.lower() for library in _COMMUNICATION_THREADS)
