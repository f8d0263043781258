"""Works out this process's rank, and opens its log when the first event is written."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import socket
import sys
import time
from types import FrameType
from typing import Any, Callable, TypeVar

from . import variables
from .attempts import claim
from .durable_log import DurableLog
from .events import Event, HandoverEvent, ProcessEvent
from .log import SUFFIX, host_in_name

E = TypeVar("E", bound=Event)


def launcher_rank() -> tuple[int, int] | None:
    """The rank and world size that a launcher gave this process, not inherited from a rank."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not (rank.isdigit() and size.isdigit()):
        return None
    owner, _, taken = os.environ.get(variables.RANK_TAKEN, "").partition(":")
    if taken == _launcher_variables() and owner != str(os.getpid()):
        return None
    return int(rank), int(size)


def _launcher_variables() -> str:
    """A launcher that was given a RANK itself may give the same number to one of its own."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_RUN_ID")
    return ":".join(os.environ.get(name, "") for name in names)


def give_up_launcher_rank() -> None:
    """This process starts the ranks. Its own RANK, as Kubeflow sets it, only numbers its node."""
    if launcher_rank() is not None:
        os.environ[variables.RANK_TAKEN] = f"launcher:{_launcher_variables()}"


def group_rank() -> tuple[int, int] | None:
    """The rank and world size in torch's default process group."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and hasattr(dist, "is_initialized") and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def spawn_frame() -> FrameType | None:
    """In a process of `mp.spawn`, which learns its rank only when it joins a group."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.multiprocessing.spawn":
        frame = frame.f_back
    return frame


def parse(kind: type[E], line: bytes) -> E:
    """An event without nested records. Inside a job, tracker's own decoder is not installed."""
    event = kind.__new__(kind)
    vars(event).update(json.loads(line))
    return event


def _rank_logs(folder: str, pid: int | None = None) -> list[str]:
    """Those of this host, or of one process on it."""
    start = f"rank-{host_in_name(socket.gethostname())}-" + (f"{pid}-" if pid is not None else "")
    with contextlib.suppress(OSError):
        return [name for name in os.listdir(folder) if name.startswith(start)]
    return []


def has_ranks(folder: str | None) -> bool:
    """Whether any process may have taken a rank in the run."""
    with contextlib.suppress(OSError):
        return folder is not None and any(name.startswith("rank-") for name in os.listdir(folder))
    return True


def parents_of_ranks(folder: str) -> set[int]:
    """The processes of this host that have started the run's ranks."""
    parents = set()
    for name in _rank_logs(folder):
        if name.endswith(SUFFIX):
            with contextlib.suppress(OSError, ValueError), open(f"{folder}/{name}", "rb") as log:
                parents.add(parse(ProcessEvent, log.readline()).parent or 0)
    return parents


def _serves_a_rank(folder: str) -> bool:
    """Whether this is a DataLoader's worker, or a rank among several has started it."""
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if worker_info is not None and worker_info() is not None:
        return True
    is_among_several = os.environ.get("WORLD_SIZE", "1") != "1" and not group_rank()
    return is_among_several and bool(_rank_logs(folder, os.getppid()))


class ProcessLog:
    """This process's log: a driver's until the process takes a rank."""

    def __init__(self, folder: str) -> None:
        self.folder: str | None = folder  # None while no run is being recorded
        self.rank: int | None = None
        self.world_size = 1
        self._file: DurableLog | None = None
        self._is_helper = False  # a rank's child, and no rank unless it joins a group itself
        self._was_intercepted = False
        # Its process group is an inference engine's own, and gives it no rank in the job.
        self.is_engine = False
        self._born = time.time()
        # While the trial is not known, these return True to keep back an event, and a rank's log.
        self.intercepts: Callable[[Event], bool] | None = None
        self.delays_rank: Callable[[], bool] | None = None
        if launcher_rank() is not None:  # hide it from the children
            os.environ[variables.RANK_TAKEN] = f"{os.getpid()}:{_launcher_variables()}"

    @property
    def is_open(self) -> bool:
        return self._file is not None or self.rank is not None or self._was_intercepted

    @property
    def path(self) -> str | None:
        return self._file.path if self._file else None

    def may_train(self) -> bool:
        """Whether this process's steps are the run's."""
        if self.rank is not None or self.folder is None:
            return self.rank is not None
        self._is_helper = self._is_helper or _serves_a_rank(self.folder)
        return not self._is_helper

    def write(self, event: Event) -> None:
        if (intercepts := self.intercepts) is not None and intercepts(event):
            self._was_intercepted = True
            return
        if self._file is None:
            self._open()
        if self._file is not None:
            self._file.write(event)

    def write_logged(self, form: bytes, step: int, train_step: int, values: dict[str, Any]) -> bool:
        """As `Log.write_logged`."""
        file = self._file
        if file is None or self.intercepts is not None:
            return False
        return file.write_logged(form, step, train_step, values)

    def take_rank(self, place: tuple[int, int] | None = None) -> bool:
        """Become a rank, in a new log. False if this process is that rank already."""
        if self.folder is None or (place is None and not self.may_train()):
            return False
        if self.is_engine and place is not None:
            return False
        place = place or group_rank()
        if self.rank is not None and place in (None, (self.rank, self.world_size)):
            return False
        self.rank, self.world_size = place or launcher_rank() or (0, 1)
        self._hand_over()
        if not (self.delays_rank and self.delays_rank()) and self._file is None:
            self._open()
        return True

    def continue_in(self, folder: str) -> None:
        """Go on in another run, with the same role and rank."""
        if folder != self.folder:
            self._hand_over()
            self.folder = folder
        if self._file is None and self.rank is not None:
            self._open()

    def _hand_over(self) -> None:
        log, self._file = self._file, None
        if log is not None:
            log.write(HandoverEvent())
            log.close()

    def _open(self) -> None:
        if self.folder is None:
            return
        writer = ProcessEvent(role="driver" if self.rank is None else "rank", parent=os.getppid())
        if self.rank is not None:
            is_alone = self.world_size == 1 and not (group_rank() or launcher_rank())
            born = self._born if is_alone else None
            writer.attempt, writer.rank = claim(self.folder, self.rank, self.world_size, born)
            writer.world_size, writer.worker = self.world_size, writer.rank != self.rank
        torch_version = getattr(sys.modules.get("torch"), "__version__", None)
        writer.torch = str(torch_version) if torch_version else None
        writer.python = platform.python_version()
        writer.node = os.environ.get(variables.NODE)
        self._file = DurableLog(self.folder, writer)

    def forked(self, has_trained: bool) -> None:
        """The log, the rank and the process group are the parent's."""
        self._is_helper |= has_trained or self.world_size > 1
        self._born, self._was_intercepted = time.time(), False
        self.forget()

    def move_to(self, folder: str | None) -> None:
        """A run that a rank's child starts for itself is its own."""
        self.forget()
        self.folder, self._is_helper = folder, False

    def forget(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self.rank, self.world_size = None, None, 1
