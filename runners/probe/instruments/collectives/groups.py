"""Takes the rank before the rendezvous can block, and knows the process groups."""

from __future__ import annotations

import bisect
import os
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlparse

from ...core import Instrument, Probe
from ...device.tensors import torch_version
from ...events import Collective, GroupEvent
from ...process_log import launcher_rank
from ...stacks import Location, site, within_torch

FLIGHT_RECORDER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


@dataclass
class Group:
    name: str
    ranks: list[int]
    backend: str  # "gloo", one of torch's names for NCCL, or empty for any other
    device: Any = None  # whose backend counts its calls, where the group has several
    # A group with gloo beside NCCL numbers the calls of each apart, so it is logged as two.
    gloo_half: Group | None = None
    # What gloo has counted beside collectives: ranks make different numbers of sends and receives.
    extra_count: int = 0

    def __post_init__(self) -> None:
        self.gloo, self.nccl = self.backend == "gloo", self.backend.startswith("nccl")
        # Whether `issued` is the same on every rank. Older torch counts NCCL's sends too.
        self.is_counted = self.gloo or (self.nccl and torch_version() >= (2, 6))
        # Names the count of `issued`. On NCCL, the Flight Recorder may keep another.
        self.channel = f"{self.name}/nccl" if self.nccl else self.name

    def issued(self, handle: Any) -> int:
        """How many collectives this rank has issued in it, those made in C++ included."""
        counter = handle if self.device is None else handle._get_backend(self.device)
        return int(counter._get_sequence_number_for_group()) - self.extra_count


class Groups(Instrument):
    name = "groups"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self.c10d: Any = None
        self._known: dict[int, Group] = {}  # by id: a reference would keep its sockets open
        self._started_ns: list[int] = []  # each default group; torch then reuses all names
        self._forming: tuple[str | None, list[int] | None] = (None, None)  # its name and ranks
        self.nccl_backends: set[str] = set()  # their recorders outlive the groups
        self.with_gloo_half: set[str] = set()

    def attach(self) -> None:
        self.probe.when_imported(self, "torch", self._hook)

    def _hook(self, torch: Any) -> None:
        if not torch.distributed.is_available():
            return
        # These are looked up at each call, however the script imported the public functions.
        c10d = self.c10d = torch.distributed.distributed_c10d
        self.probe.wrap(self, c10d, "rendezvous", before=self._rendezvous)
        self.probe.wrap(self, c10d, "_new_process_group_helper", self._creating, self._created)
        if torch.distributed.is_initialized():
            self._started_ns.append(0)

    @property
    def recorder_counts_calls(self) -> bool:
        """Newer torch feeds the Flight Recorder the calls that are made on a group, but for
        `monitored_barrier`, in place of what gloo makes of them."""
        return "gloo" not in getattr(self.c10d, "_FR_SELF_RECORDING_BACKENDS", ["gloo"])

    def _rendezvous(self, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> None:
        given = {key: values[0] for key, values in parse_qs(urlparse(url).query).items()}
        launched = launcher_rank() or (-1, -1)
        place = [
            int(given[key]) if given.get(key, "").isdigit() else value if value >= 0 else inherited
            for key, value, inherited in zip(("rank", "world_size"), (rank, world_size), launched)
        ]
        if 0 <= place[0] < place[1]:
            self.probe.take_rank((place[0], place[1]))

    def _creating(
        self, size: int, rank: int | None, ranks: list[int], *args: Any, **kwargs: Any
    ) -> None:
        name = kwargs.get("group_name", args[2] if len(args) > 2 else "")
        if str(kwargs.get("backend", args[0] if args else "")) != "gloo":
            _turn_flight_recorder_on(self.c10d.torch)
        if not ranks:
            self._started_ns.append(time.time_ns())
            if rank is not None and 0 <= rank < size:
                self.probe.take_rank((rank, size))
        self._forming = self.unique_name(name, time.time_ns()), list(ranks)
        alive = set(map(id, self.c10d._world.pg_group_ranks))
        self._known = {key: group for key, group in self._known.copy().items() if key in alive}

    def _created(self, result: Any, size: int, rank: Any, ranks: Any, *_: Any, **__: Any) -> None:
        handle = result[0]
        if isinstance(handle, self.c10d.ProcessGroup):
            if not ranks:
                self.probe.take_rank((handle.rank(), handle.size()))
            self._learn(handle, list(ranks or range(handle.size())))

    def on_rank(self) -> None:
        for group in self._known.copy().values():
            if self.c10d.is_initialized():
                self._log(group)

    def _log(self, group: Group, description: str | None = None) -> None:
        for part in filter(None, (group, group.gloo_half)):
            self.probe.emit(GroupEvent(name=part.name, ranks=part.ranks, description=description))

    def on_fork(self) -> None:
        self._known = {}

    def unique_name(self, name: str, at_ns: int) -> str:
        """torch's name for a group, made unique over several calls of `init_process_group`."""
        start = bisect.bisect(self._started_ns, at_ns)
        return f"{name}/{start}" if start > 1 else str(name)

    def of(self, handle: Any) -> Group | None:
        """None for a group that torch does not list, or while nothing is being recorded."""
        if self.probe.log.rank is None:
            return None
        group = self._known.get(id(handle))
        if group is None and (places := self.c10d._world.pg_group_ranks.get(handle)):
            return self._learn(handle, sorted(places, key=places.get))
        return group

    def _learn(self, handle: Any, ranks: list[int]) -> Group:
        name = self.unique_name(self.c10d._world.pg_names.get(handle, ""), time.time_ns())
        group = self._known[id(handle)] = self._describe(handle, name, ranks)
        if self.probe.log.rank is not None:
            self._log(group, getattr(handle, "group_desc", None))
        return group

    def _describe(self, handle: Any, name: str, ranks: list[int]) -> Group:
        if type(handle) is not self.c10d.ProcessGroup:
            return Group(name, ranks, "")
        devices = getattr(handle, "_device_types", None)
        if devices is None:
            backends = str(self.c10d._world.pg_backend_config.get(handle, "")).split(",")
            return Group(name, ranks, "gloo" if all("gloo" in one for one in backends) else "")
        found = {device.type: (handle._get_backend(device).name(), device) for device in devices}
        if {backend for backend, _ in found.values()} == {"gloo"}:
            return Group(name, ranks, "gloo")
        on_gpu, on_cpu = found.get("cuda", ("", None)), found.get("cpu", ("", None))
        if not on_gpu[0].startswith("nccl"):
            return Group(name, ranks, "")
        half = Group(f"{name}/gloo", ranks, *on_cpu) if on_cpu[0] == "gloo" else None
        self.nccl_backends.add(on_gpu[0])
        self.with_gloo_half.update([name] if half else [])
        return Group(name, ranks, *on_gpu, half)

    def current(self) -> list[tuple[Group, Any]]:
        """The groups that this rank is in, each with torch's object."""
        handles = list(self.c10d._world.pg_group_ranks) if self.c10d else []
        real = (handle for handle in handles if isinstance(handle, self.c10d.ProcessGroup))
        found = [(group, handle) for handle in real if (group := self.of(handle)) is not None]
        return found + [(group.gloo_half, handle) for group, handle in found if group.gloo_half]

    def issued(self) -> dict[str, int]:
        counted = ((group, handle) for group, handle in self.current() if group.is_counted)
        return {group.channel: group.issued(handle) for group, handle in counted}

    def joining(self, stack: list[Location], step: int) -> Collective | None:
        """The call in which a thread with this stack waits for a group to form."""
        inside = {name for file, _, name in stack if within_torch(file).endswith("_c10d.py")}
        if "init_process_group" in inside:
            return Collective(step=step, site=site(stack), op="init_process_group")
        if "_new_process_group_helper" in inside:
            line, (name, ranks) = site(stack), self._forming
            return Collective(step=step, site=line, op="new_group", group=name, members=ranks)
        return None


def _turn_flight_recorder_on(torch: Any) -> None:
    """As torch itself does from 2.11. It reads the size once, for its first group."""
    is_chosen = any(name in os.environ for name in FLIGHT_RECORDER_SIZES)
    if torch.version.cuda and torch_version() < (2, 11) and not is_chosen:
        os.environ[FLIGHT_RECORDER_SIZES[torch_version() < (2, 8)]] = "2000"
