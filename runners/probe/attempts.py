"""Numbers the starts of a job without communication between the ranks.

A launch marks its attempt with a link in the run's folder, and each rank claims its place in it.
A rank whose place is taken, or whose launch differs, belongs to the next attempt.
Nodes that share no folder count on from the same first attempt, by the rounds of their rendezvous.
"""

from __future__ import annotations

import contextlib
import os
import socket

from . import variables
from .log import SUFFIX, host_in_name


def agree(path: str, proposal: str) -> str:
    """The first proposal that any process has made at this path. Making a link is atomic."""
    with contextlib.suppress(FileExistsError):
        os.symlink(proposal, path)
    return os.readlink(path)


def claim_attempt(run_folder: str, rank: int, world_size: int) -> int:
    return claim(run_folder, rank, world_size)[0]


def claim(folder: str, rank: int, world_size: int, born: float | None = None) -> tuple[int, int]:
    """The attempt and the rank. A process that is in no group says when it was `born`.

    Children of one parent that live at the same time are workers of one attempt, as in Hogwild.
    """
    claims = os.path.join(folder, "claims")
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    launch, least = f"{world_size}-{restarts}", 0
    if variables.FIRST_ATTEMPT in os.environ:
        least = _first_attempt() + int(os.environ.get(variables.ROUND, restarts))
        launch += f"-{least}"
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(claims)
        attempt = max([least, *(int(name) for name in os.listdir(claims) if name.isdigit())])
        while (taken := _claim_rank(folder, attempt, launch, rank, born)) is None:
            attempt += 1
    except OSError:  # a file system without links
        return max(least, int(restarts)), rank
    return attempt, taken


def attempt_of_driver(folder: str, born: float) -> int:
    """That of the ranks which have started in its lifetime, or else of the next that will."""
    claims, least = os.path.join(folder, "claims"), _first_attempt()
    with contextlib.suppress(OSError, ValueError):
        last = max(int(name) for name in os.listdir(claims) if name.isdigit())
        return max(least, last + (os.lstat(f"{claims}/{last}").st_mtime < born))
    return least


def _first_attempt() -> int:
    is_continued = os.environ.get(variables.TRIAL, ".1").endswith(".1")  # earlier launches wrote it
    return int(os.environ.get(variables.FIRST_ATTEMPT, 0)) if is_continued else 0


def _claim_rank(
    folder: str, attempt: int, launch: str, rank: int, born: float | None
) -> int | None:
    marker = os.path.join(folder, "claims", str(attempt))
    if agree(marker, launch) != launch:
        return None
    own, holders = f"{os.getppid()} {os.getpid()} {socket.gethostname()}", []
    while True:
        try:
            os.symlink(own, f"{marker}.{rank}")
            return rank
        except FileExistsError:
            holders.append(os.readlink(f"{marker}.{rank}"))
        rank += 1
        if born is None or own in holders:
            return None
        is_last = not os.path.lexists(f"{marker}.{rank}")
        if is_last and not any(_is_sibling(folder, holder, born) for holder in holders):
            return None


def _is_sibling(folder: str, holder: str, born: float) -> bool:
    parent, pid, host = holder.split(" ", 2)
    if (parent, host) != (str(os.getppid()), socket.gethostname()):
        return False
    logs = logs_of(folder, host, int(pid))
    return is_alive(host, int(pid)) or any(os.stat(log).st_mtime > born for log in logs)


def is_the_command(folder: str) -> bool:
    """Whether the supervisor itself started this process."""
    supervisor = f"supervisor-{host_in_name(socket.gethostname())}-{os.getppid()}-"
    try:
        return any(name.startswith(supervisor) for name in os.listdir(folder))
    except OSError:
        return False


def is_alive(host: str, pid: int) -> bool:
    """False for a process of another host, of which nothing is known."""
    with contextlib.suppress(OSError):
        if host == socket.gethostname():
            os.kill(pid, 0)
            return True
    return False


def logs_of(folder: str, host: str, pid: int) -> list[str]:
    """A process's logs in a run, the oldest first."""
    writer, names = f"-{host_in_name(host)}-{pid}-", os.listdir(folder)
    own = (name for name in names if writer in name and name.endswith(SUFFIX))
    return [os.path.join(folder, name) for name in sorted(own, key=lambda n: n.rpartition("-")[2])]
