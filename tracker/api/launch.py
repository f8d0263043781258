"""Gives the ranks of one launch the same run id, with no word between them.

One torchrun on one machine is known by its process. Otherwise the first rank to arrive leaves a
link with a new id in the data folder, and each rank takes its seat beside it. A rank whose seat
is taken, or that finds a link older than its own launch, belongs to a later launch.
"""

import contextlib
import hashlib
import os
import secrets
import socket
import sys
import time
import traceback
from pathlib import Path

from tracker.runners.probe.process_log import joined_place, launched_place

_CLOCK_SKEW_S = 2
_START_SPREAD_S = 300  # between ranks that no agent starts together
_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_ID")


def own_rank() -> int | None:
    """This process's rank, as far as it can be known before it trains. None: it is on its own."""
    place = joined_place() or launched_place()
    if place is not None:
        return place[0]
    if "MASTER_PORT" in os.environ:  # `mp.spawn` also runs jobs that have nothing in common
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get("__name__") == "torch.multiprocessing.spawn":
                index = frame.f_locals.get("i")
                return index if isinstance(index, int) else None
    return None


def shared_run_id(data: Path, nth: int) -> str | None:
    """The id of the `nth` run that this launch starts, or None for a process on its own."""
    rank, environ = own_rank(), os.environ
    if rank is None:
        return None
    by_torchrun = "TORCHELASTIC_RUN_ID" in environ
    if by_torchrun and environ.get("GROUP_WORLD_SIZE") == "1":
        return _hash(_agent(), nth)

    import psutil

    if by_torchrun:
        seat, occupant = f"node{environ.get('GROUP_RANK')}", _agent()
        since = psutil.Process(os.getppid()).create_time() - _CLOCK_SKEW_S
    else:
        seat, occupant = str(rank), secrets.token_hex(8)
        since = psutil.Process().create_time() - _START_SPREAD_S
    meeting = _hash(*_rendezvous(), nth)
    try:
        return take_seat(data / "launches" / meeting, seat, occupant, since, time.time())
    except OSError:  # a file system without links: every rank has a run of its own
        return None


def take_seat(meeting: Path, seat: str, occupant: str, since: float, now: float) -> str:
    meeting.mkdir(parents=True, exist_ok=True)
    number = max((int(name) for name in os.listdir(meeting) if name.isdigit()), default=0)
    while True:
        run_id, made = _link(meeting / str(number), f"{secrets.token_hex(5)}@{now}").split("@")
        is_current = float(made) >= min(since, now)
        if is_current and _link(meeting / f"{number}.{seat}", occupant) == occupant:
            return run_id
        number += 1


def _link(path: Path, target: str) -> str:
    """What the link says, which is `target` if this process is the first to make it."""
    with contextlib.suppress(FileExistsError):
        path.symlink_to(target)
    return os.readlink(path)


def _rendezvous() -> list[str | None]:
    environ = os.environ
    address, job = environ.get("MASTER_ADDR", "localhost"), environ.get("TORCHELASTIC_RUN_ID")
    if address in ("localhost", "::1") or address.startswith("127."):
        address = socket.gethostname()
    # An elastic job gets a new port with each restart, and is still the same run.
    port = environ.get("MASTER_PORT") if job in (None, "none") else None
    return [address, port, job, *map(environ.get, _SLURM)]


def _agent() -> str:
    """Stands for the torchrun that started this rank, through all of its restarts."""
    # <a new temporary folder>/attempt_<n>/<local rank>/error.json
    folders = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    if len(folders) > 3 and folders[1].name.startswith("attempt_"):
        return _hash(socket.gethostname(), folders[2])
    parent = os.getppid()
    try:
        started: object = Path(f"/proc/{parent}/stat").read_text().rpartition(")")[2].split()[19]
    except OSError:
        import psutil

        started = psutil.Process(parent).create_time()
    return _hash(socket.gethostname(), parent, started, os.environ["TORCHELASTIC_RUN_ID"])


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]
