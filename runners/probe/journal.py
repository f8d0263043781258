"""Decides who this process is, and opens its log no sooner than it has something to say."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import socket
import sys
import time
from typing import Any, Callable

from . import variables
from .attempts import claim_alone, claim_attempt
from .durable_log import DurableLog
from .events import Event, HandoverEvent, ProcessEvent, untyped
from .log import SUFFIX, host_in_name


def launched_place() -> tuple[int, int] | None:
    """The rank and world size that a launcher gave this process, not inherited from a rank."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not (rank.isdigit() and size.isdigit()):
        return None
    owner, _, taken = os.environ.get(variables.RANK_TAKEN, "").partition(":")
    if taken == _given_place() and owner != str(os.getpid()):
        return None
    return int(rank), int(size)


def _given_place() -> str:
    """A launcher that was given a RANK itself may give the same number to one of its own."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_RUN_ID")
    return ":".join(os.environ.get(name, "") for name in names)


def give_up_launched_place() -> None:
    """This process starts the ranks. Its own RANK, as Kubeflow sets it, only numbers its node."""
    if launched_place() is not None:
        os.environ[variables.RANK_TAKEN] = f"launcher:{_given_place()}"


def joined_place() -> tuple[int, int] | None:
    """The rank and world size in torch's default process group."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and hasattr(dist, "is_initialized") and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def parents_of_ranks(folder: str) -> set[int]:
    """The processes of this host that have started the run's ranks."""
    parents, prefix = set(), f"rank-{host_in_name(socket.gethostname())}-"
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(prefix) and name.endswith(SUFFIX):
                with contextlib.suppress(ValueError), open(os.path.join(folder, name), "rb") as log:
                    parents.add(json.loads(log.readline()).get("parent"))
    return parents


def _serves_a_rank(folder: str) -> bool:
    """Whether this is a DataLoader's worker, or a rank among several has started it."""
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if worker_info is not None and worker_info() is not None:
        return True
    if os.environ.get("WORLD_SIZE", "1") == "1" or joined_place():
        return False
    parents = f"rank-{host_in_name(socket.gethostname())}-{os.getppid()}-"
    try:
        return any(name.startswith(parents) for name in os.listdir(folder))
    except OSError:
        return False


class Journal:
    """This process's log: a driver's until the process takes a rank."""

    def __init__(self, folder: str) -> None:
        self.folder: str | None = folder  # None while no run is being recorded
        self.rank: int | None = None
        self.world_size = 1
        self._log: DurableLog | None = None
        self._is_bystander = False  # a rank's child, and no rank unless it joins a group itself
        self._has_withheld = False
        self._born = time.time()
        # While it is unclear to which trial they belong, these keep back an event and a rank's log.
        self.withholds: Callable[[str, dict[str, Any]], bool] | None = None
        self.is_undecided: Callable[[], bool] | None = None
        self._hide_rank_from_children()

    @property
    def is_open(self) -> bool:
        return self._log is not None or self.rank is not None or self._has_withheld

    @property
    def has_log(self) -> bool:
        return self._log is not None

    @property
    def path(self) -> str | None:
        return self._log.path if self._log else None

    def may_train(self) -> bool:
        """Whether this process's steps are the run's."""
        if self.rank is not None or self.folder is None:
            return self.rank is not None
        self._is_bystander = self._is_bystander or _serves_a_rank(self.folder)
        return not self._is_bystander

    def write(self, event: Event, fields: None = None) -> None:
        event = untyped(event, fields)  # TRANSITION
        if (withholds := self.withholds) is not None and withholds(event.TYPE, event.as_dict()):
            self._has_withheld = True
            return
        if self._log is None:
            self._begin()
        if self._log is not None:
            self._log.write(event)

    def take_rank(self, place: tuple[int, int] | None = None) -> bool:
        """Become a rank, in a new log. False if this process is that rank already."""
        if self.folder is None or (place is None and not self.may_train()):
            return False
        place = place or joined_place()
        if self.rank is not None and place in (None, (self.rank, self.world_size)):
            return False
        self.rank, self.world_size = place or launched_place() or (0, 1)
        self._hand_over()
        if not (self.is_undecided and self.is_undecided()) and self._log is None:
            self._begin()
        return True

    def go_on_in(self, folder: str) -> None:
        """As what it is now, in another run."""
        if folder != self.folder:
            self._hand_over()
            self.folder = folder
        if self._log is None and self.rank is not None:
            self._begin()

    def _hand_over(self) -> None:
        log, self._log = self._log, None
        if log is not None:
            log.write(HandoverEvent())
            log.close()

    def _begin(self) -> None:
        if self.folder is None:
            return
        writer = ProcessEvent(role="driver" if self.rank is None else "rank", parent=os.getppid())
        if self.rank is not None:
            writer.world_size = self.world_size
            if self.world_size == 1 and not (joined_place() or launched_place()):
                writer.attempt, writer.rank = claim_alone(self.folder, self._born)
                writer.worker = writer.rank > 0
            else:
                writer.attempt = claim_attempt(self.folder, self.rank, self.world_size)
                writer.rank = self.rank
        torch_version = getattr(sys.modules.get("torch"), "__version__", None)
        writer.python, writer.torch = (
            platform.python_version(),
            torch_version and str(torch_version),
        )
        writer.node = os.environ.get(variables.NODE)
        self._log = DurableLog(self.folder, writer)

    def forked(self, has_trained: bool) -> None:
        """The log, the rank and the process group are the parent's."""
        self._is_bystander |= has_trained or self.world_size > 1
        self._born, self._has_withheld = time.time(), False
        self.forget()

    def move_to(self, folder: str | None) -> None:
        """A run that a rank's child starts for itself is its own."""
        self.forget()
        self.folder, self._is_bystander = folder, False

    def forget(self) -> None:
        if self._log is not None:
            self._log.close()
        self._log, self.rank, self.world_size = None, None, 1

    def _hide_rank_from_children(self) -> None:
        if launched_place() is not None:
            os.environ[variables.RANK_TAKEN] = f"{os.getpid()}:{_given_place()}"
