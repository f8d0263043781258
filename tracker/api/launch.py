"""Finds the run of a process that calls `init` with no supervisor."""

from __future__ import annotations

import os
import secrets
import socket
import time
from pathlib import Path

from tracker.api.recording import own_rank
from tracker.logs.run_ids import digest, launches_folder, run_id_at
from tracker.runners.probe.attempts import agree
from tracker.storage import Folder

_AGENT_SPREAD_S = 2  # by which a turn may seem older than the torchrun that took it
_START_SPREAD_S = 300  # between ranks that no agent starts together


def shared_run_id(data: Path, nth: str) -> str | None:
    """The id of the run that this launch calls `nth`, or None for a process on its own."""
    rank, environ = own_rank(), os.environ
    if rank is None:
        return None
    by_torchrun = "TORCHELASTIC_RUN_ID" in environ
    if by_torchrun and environ.get("GROUP_WORLD_SIZE") == "1":  # there is no one to agree with
        return digest(_agent(), nth)

    import psutil

    if by_torchrun:
        slot, member = f"node{environ.get('GROUP_RANK')}", _agent()
        since = psutil.Process(os.getppid()).create_time() - _AGENT_SPREAD_S
    else:
        slot, member = str(rank), secrets.token_hex(8)
        since = psutil.Process().create_time() - _START_SPREAD_S
    try:
        return join_launch(data, f"{_rendezvous()} {nth}", slot, member, time.time() - since)
    except OSError:  # a file system without links: every rank has a run of its own
        return None


def join_launch(data: Path, rendezvous: str, slot: str, member: str, max_age: float) -> str:
    """Ranks send no heartbeats: a launch is an earlier one if it is old, or the slot is taken."""
    storage, links = Folder(str(data)), data / launches_folder(rendezvous) / "slots"
    links.mkdir(parents=True, exist_ok=True)
    now, salt = storage.now() or time.time(), agree(f"{links}/salt", secrets.token_hex(8))

    def takes_slot(run_id: str) -> bool:
        return agree(f"{links}/{run_id}.{slot}", member) == member

    def may_join(run_id: str, stored_at: float) -> bool:
        return now - stored_at <= max_age and takes_slot(run_id)

    while not takes_slot(run_id := run_id_at(storage, rendezvous, salt, may_join)):
        pass
    return run_id


def _rendezvous() -> str:
    environ = os.environ
    address, job = environ.get("MASTER_ADDR", "localhost"), environ.get("TORCHELASTIC_RUN_ID")
    if address in ("localhost", "::1") or address.startswith("127."):
        address = socket.gethostname()
    # An elastic job gets a new port with each restart, and is still the same run.
    port = environ.get("MASTER_PORT") if job in (None, "none") else None
    return digest(address, port, job, environ.get("SLURM_JOB_ID"), environ.get("SLURM_STEP_ID"))


def _agent() -> str:
    """Stands for the torchrun that started this rank, through all of its restarts."""
    # <a new temporary folder>/attempt_<n>/<local rank>/error.json
    folders = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    if len(folders) > 3 and folders[1].name.startswith("attempt_"):
        return digest(socket.gethostname(), folders[2])
    parent = os.getppid()
    try:  # psutil's start time moves when the clock is set
        started: object = Path(f"/proc/{parent}/stat").read_text().rpartition(")")[2].split()[19]
    except OSError:
        import psutil

        started = psutil.Process(parent).create_time()
    return digest(socket.gethostname(), parent, started, os.environ["TORCHELASTIC_RUN_ID"])
