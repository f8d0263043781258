"""Finds the job's Python processes that the probe did not get into, and warns of those that train.

Launchers and tools often run isolated while the ranks do not, so a process without the probe is
worth a warning only if it acts like a rank, or if nothing else is recorded either.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.launch.cluster.launchers import TORCHRUN
from tracker.runners.probe import variables
from tracker.runners.probe.reexec import python_options
from tracker.runners.process.injection import has_probe

_PYTHON = re.compile(r"python[\d.]*t?", re.IGNORECASE)
_RANK_PATIENCE_S = 10.0  # for a process that starts recording by itself, with `tracker.init`
_PATIENCE_S = 40.0


@dataclass(frozen=True)
class UnrecordedProcess:
    pid: int
    reason: str  # with the remedy
    rank: int | None  # as its launcher gave it
    uses_torch: bool
    communicates: bool


def unrecorded_processes(processes: Iterable[psutil.Process]) -> list[UnrecordedProcess]:
    found, launchers = [], set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            arguments = process.cmdline()
            if not _may_train(arguments):
                continue
            environ = process.environ()
            reason = obstacle(arguments, environ, process.cwd())
            if reason is None:
                launchers.add(process.ppid())
            elif process.cmdline() == arguments:  # one that is ending shows no environment
                found.append(_describe(process.pid, reason, environ.get("RANK", "")))
    return [process for process in found if process.pid not in launchers]


def _may_train(arguments: Sequence[str]) -> bool:
    """Whether this is a Python other than torchrun.

    It also passes over a process that has written a title over its arguments and environment.
    """
    names = [os.path.basename(argument) for argument in arguments]
    return bool(names and _PYTHON.fullmatch(names[0])) and TORCHRUN.isdisjoint(names)


def obstacle(arguments: Sequence[str], environ: Mapping[str, str], cwd: str) -> str | None:
    """What keeps the probe out of a Python that was started this way, and how to remove it."""
    if not _may_train(arguments):
        return None
    if flag := min(set(python_options(arguments[1:])[0]) & set("IES"), default=None):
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


def _describe(pid: int, reason: str, rank: str) -> UnrecordedProcess:
    proc = Path(f"/proc/{pid}")
    uses_torch = (proc / "maps").exists() and b"libtorch_python" in (proc / "maps").read_bytes()
    threads = b" ".join(name.read_bytes() for name in proc.glob("task/*/comm")).lower()
    communicates = b"gloo" in threads or b"nccl" in threads
    number = int(rank) if rank.isdecimal() else None
    return UnrecordedProcess(pid, reason, number, uses_torch, communicates)


class UnrecordedRanks:
    """Gives one warning at most."""

    def __init__(self, obstacle: str | None = None, is_shipped: bool = False) -> None:
        """`obstacle` is what the command line alone shows, should the job end before a scan."""
        self._obstacle, self._is_shipped = obstacle, is_shipped
        self._suspects: dict[int, UnrecordedProcess] = {}
        self._seen: dict[int, tuple[float, float]] = {}  # first and last
        self._missing_since: float | None = None
        self._warned = False

    def see(self, processes: Iterable[UnrecordedProcess], now: float) -> None:
        for process in processes:
            if process.uses_torch:
                self._suspects[process.pid] = process
                self._seen[process.pid] = self._seen.get(process.pid, (now,))[0], now

    def warning(self, run: Assessment, now: float, over: bool = False) -> str | None:
        if self._warned:
            return None
        message = self._without_probe(run, over) or self._missing(run, now)
        if message is None and over and self._obstacle and not run.members:
            message = f"recording was off: {self._obstacle}"
        self._warned = message is not None
        return message

    def _without_probe(self, run: Assessment, over: bool) -> str | None:
        pids = {member.pid for member in run.members}
        ranks = {member.rank for member in run.members} - {None}
        complete = bool(ranks) and len(ranks) >= run.world_size

        def is_due(process: UnrecordedProcess) -> bool:
            first, last = self._seen[process.pid]
            if process.pid in pids or process.rank in ranks or complete:
                return False
            if process.communicates or process.rank is not None:
                return over or last - first > _RANK_PATIENCE_S
            return not pids and (over or last - first > _PATIENCE_S)

        due = list(filter(is_due, self._suspects.values()))
        if not due:
            return None
        known = [process.rank for process in due if process.rank is not None]
        who = phrases.ranks(known) if known else f"process {due[-1].pid}"
        return f"recording is off in {who}: {due[-1].reason}"

    def _missing(self, run: Assessment, now: float) -> str | None:
        """Ranks that cannot be seen from here, as on another host or in a container."""
        recorded = {member.rank for member in run.members if member.attempt == run.attempts - 1}
        missing = set(range(run.world_size)) - recorded
        # Shipped logs may only be late. The coverage names their ranks until they come.
        if not missing or not run.updates or run.ended_at is not None or self._is_shipped:
            self._missing_since = None
            return None
        if self._missing_since is None:
            self._missing_since = now
        if now - self._missing_since < _PATIENCE_S:
            return None
        return (
            f"nothing has been recorded from {phrases.ranks(missing)} of {run.world_size}. Each "
            "rank needs the PYTHONPATH and TRACKER_RUN_FOLDER that tracker sets, and must be able "
            "to write in the data folder."
        )
