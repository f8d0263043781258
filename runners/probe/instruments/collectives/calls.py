"""Follows the collectives, sends and receives that Python code issues, and its waits for them.

The Flight Recorder sees no send or receive on gloo, and dies with its process. So a call that
breaks the pattern so far is logged before it starts: gloo aborts a rank on a mismatch of sizes.
So is a call on gloo from a line whose size changes between steps, where no pattern predicts it.
"""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections import deque
from numbers import Integral
from time import time_ns
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

from ... import stacks
from ...core import Hook, Instrument, Probe
from ...device.tensors import tensors_in
from ...events import CallEvent, Collective
from ..timing.phases import Phases
from .groups import Group, Groups

R = TypeVar("R", bound=Collective)

MAX_KEPT = 2000
MAX_PATTERNS = 400
MAX_VARYING = 8  # calls in a step that are logged because their line's sizes vary
MAX_CHANNELS = 256
MAX_UNFINISHED = 1024
MAX_PENDING = 16
MAX_SPLITS = 64  # ranks, whose uneven splits are listed

# The method, its name in the log, and the argument whose size must be equal on every rank.
_COLLECTIVES = (
    ("allreduce", "all_reduce", 0),
    ("broadcast", "broadcast", 0),
    ("reduce", "reduce", 0),
    ("allgather", "all_gather", 1),
    ("_allgather_base", "all_gather", 1),
    ("all_gather_single", "all_gather", 1),
    ("reduce_scatter", "reduce_scatter", None),
    ("_reduce_scatter_base", "reduce_scatter", 1),
    ("reduce_scatter_single", "reduce_scatter", 1),
    ("gather", "gather", 1),
    ("scatter", "scatter", 0),
    ("alltoall", "all_to_all", None),
    ("alltoall_base", "all_to_all", None),
    ("all_to_all_single", "all_to_all", None),
    ("barrier", "barrier", None),
    ("monitored_barrier", "monitored_barrier", None),
)


class Call(NamedTuple):
    """As it is noted when it is made. Few are ever logged, so only those pay for `record`."""

    time_ns: int  # on the Flight Recorder's clock
    step: int
    group: str
    seq: int
    op: str
    shape: Any
    dtype: Any
    caller: stacks.Location | None
    backend: str | None  # None for gloo
    peer: int | None = None
    tag: int = 0

    def record(self) -> Collective:
        return self.fill(Collective(step=self.step, op=self.op))

    def fill(self, record: R) -> R:
        record.group, record.seq, record.backend = self.group, self.seq, self.backend
        record.peer, record.tag = self.peer, self.tag or None
        if self.shape is not None:
            record.shape, record.dtype = list(self.shape), str(self.dtype).rpartition(".")[2]
        record.site = stacks.site([self.caller]) if self.caller else None
        return record

    @property
    def line(self) -> tuple[Any, ...]:
        return self.group, self.op, self.caller

    @property
    def is_p2p(self) -> bool:
        return self.op in ("send", "recv")


class Splits(NamedTuple):
    """How many values a call sends to each rank and expects from each; one number if all equal."""

    tensor: Any  # one of its inputs
    sends: int | list[int]
    receives: int | list[int]


def channel_name(group: str, op: str, rank: int | None, peer: int | None, tag: int = 0) -> str:
    """The same for a sender and its receiver, who therefore count their calls alike."""
    other = "any" if peer is None else peer
    return f"{group}:{rank}>{other}:{tag}" if op == "send" else f"{group}:{other}>{rank}:{tag}"


class Calls(Instrument):
    name = "calls"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self.finished = 0
        self._has_optimizer = False
        self.on_made_equal: Hook | None = None  # is given each tensor of an all-reduce or broadcast
        self.on_fork()

    def attach(self) -> None:
        self._groups, self._phases = self.probe.instrument(Groups), self.probe.instrument(Phases)
        self.probe.when_imported(self, "torch", self._hook)

    def on_rank(self) -> None:
        self.recent: deque[Call] = deque(maxlen=MAX_KEPT)
        self._patterns: set[Any] = set()
        self._split_patterns: set[Any] = set()  # kept apart: splits may change at every call
        self._first_sizes: dict[Any, tuple[int, set[Any]]] = {}  # by line: its first step's
        self._varying: set[Any] = set()  # lines that have had another size since
        self._varying_logged = 0, 0  # a step, and how many of its calls
        self._previous: dict[str, tuple[int, Any]] = {}  # by channel: a `seq` and its signature

    def on_fork(self) -> None:
        self.on_rank()
        self._p2p_counts: dict[str, int] = {}  # by channel
        # Of OneFlow: its calls on each channel, and the latest that it may not have completed.
        self.counts: dict[str, int] = {}
        self.unconfirmed: deque[Call] = deque(maxlen=MAX_PENDING - 1)
        self._unfinished: dict[int, Call] = {}  # by the id of its work, until someone has waited
        self.awaited: dict[int, Call] = {}  # by thread
        self._starting: dict[int, tuple[Call, Group, int]] = {}

    def _hook(self, torch: Any) -> None:
        if self._groups.c10d is None:
            return
        self.probe.wrap(self, torch.optim.Optimizer, "__init__", after=self._optimizer_made)
        home = torch._C._distributed_c10d
        hooks = {name: functools.partial(self._collective, *rest) for name, *rest in _COLLECTIVES}
        for name in ("send", "recv", "recv_anysource"):
            hooks[name] = functools.partial(self._p2p, name)
        for name, before in hooks.items():
            if hasattr(home.ProcessGroup, name):
                self.probe.wrap_method(self, home.ProcessGroup, name, before, self._started)
        self.probe.wrap_method(self, home.Work, "wait", self._waiting, self._waited)

    def issued(self) -> dict[str, int]:
        """How many calls this rank has issued on each channel. Any thread may ask."""
        collectives = self.probe.guard.run(Groups.name, self.probe.instrument(Groups).issued)
        return {**(collectives or {}), **self._p2p_counts, **self.counts}

    def _optimizer_made(self, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True

    def _collective(self, op: str, sized: int | None, handle: Any, args: Any, kwargs: Any) -> None:
        given = () if op == "monitored_barrier" else (*args, *kwargs.values())
        group = self._group_for(handle, given)
        if group is None or not group.is_counted or len(group.ranks) < 2:
            return
        seq = group.issued(handle) + 1
        tensor = _only_tensor(args[sized]) if sized is not None and len(args) > sized else None
        if group.nccl and op == "all_gather" and args and _is_uneven(args[0]):
            tensor = None
        if not group.gloo and op in ("gather", "scatter"):  # only gloo needs their sizes equal
            tensor = None
        if self.on_made_equal and tensor is not None and op in ("all_reduce", "broadcast"):
            self.on_made_equal(tensor)
        call, direct = self._begin(group, seq, op, tensor)
        self._starting[threading.get_ident()] = (call, group, seq)
        # torch's own algorithms may answer one rank's call from C++ on another.
        if direct and op != "monitored_barrier":
            splits = _splits(op, args, len(group.ranks)) if group.gloo and sized is None else None
            options = _options(op, args[-1], group) if args else None
            self._log_if_new(group.channel, call, options, splits)
        if group.nccl or op == "monitored_barrier":
            self._may_block(call)

    def _may_block(self, call: Call) -> None:
        """In the call itself. NCCL's holds up the stream, and the host while it connects."""
        self.awaited[threading.get_ident()] = call
        self._phases.begin_wait()

    def _group_for(self, handle: Any, args: Any) -> Group | None:
        """Of a group with two backends, the one that takes this call."""
        group = self._groups.of(handle)
        if group is None or group.gloo_half is None:
            return group
        # A barrier has no tensor, and its options name the device.
        device = getattr(next(tensors_in(args), args and args[0]), "device", None)
        return group.gloo_half if getattr(device, "type", "cpu") == "cpu" else group

    def _p2p(self, method: str, handle: Any, args: Any, _: Any) -> None:
        if (group := self._group_for(handle, args)) is None:
            return
        op, peer, tag = method[:4], None, 0
        if len(args) == 3 and 0 <= args[1] < len(group.ranks):
            peer, tag = group.ranks[args[1]], 0 if group.nccl else int(args[2])  # NCCL has no tags
        channel, seq = channel_name(group.name, op, self.probe.log.rank, peer, tag), 0
        if channel in self._p2p_counts or len(self._p2p_counts) < MAX_CHANNELS:
            seq = self._p2p_counts.get(channel, 0) + 1
        call, _ = self._begin(group, seq, op, _only_tensor(args[0]) if args else None, peer, tag)
        if seq:
            self._log_if_new(channel, call, None)
            self._p2p_counts[channel] = seq
        if group.gloo:
            self._starting[threading.get_ident()] = (call, group, group.issued(handle))
        elif group.nccl:
            self._starting[threading.get_ident()] = (call, group, 0)
            self._may_block(call)

    def _begin(
        self, group: Group, seq: int, op: str, tensor: Any, *route: Any
    ) -> tuple[Call, bool]:
        caller, direct = stacks.caller(sys._getframe(2))
        shape, dtype = (None, None) if tensor is None else (tensor.shape, tensor.dtype)
        step, backend = self.probe.completed + 1, "nccl" if group.nccl else None
        call = Call(time_ns(), step, group.name, seq, op, shape, dtype, caller, backend, *route)
        self.recent.append(call)
        return call, direct

    def _log_if_new(
        self, channel: str, call: Call, options: str | None, splits: Splits | None = None
    ) -> None:
        """Log a call unless one like it has followed one like the last before."""
        size = None if call.shape is None else call.shape.numel()
        signature = ("" if call.is_p2p else call.op, size, call.dtype, options)
        seq, previous = self._previous.get(channel, (None, None))
        if seq == call.seq:  # NCCL counts calls that are coalesced as one
            return
        pattern = (channel, previous, signature)
        self._previous[channel] = call.seq, signature
        key = splits and (pattern, splits.tensor.dtype, str(splits.sends), str(splits.receives))
        if key in self._split_patterns:
            return
        is_last = False
        if splits and len(self._split_patterns) < MAX_PATTERNS:
            self._split_patterns.add(key)
            call = call._replace(shape=splits.tensor.shape, dtype=splits.tensor.dtype)
        elif pattern not in self._patterns and len(self._patterns) < MAX_PATTERNS:
            # Without its splits, it stands for any that this rank may give it from now on.
            self._patterns.add(pattern)
            self._note_size(call, size)
            splits, is_last = None, len(self._patterns) == MAX_PATTERNS
        elif not (self._varying and not splits and self._is_varying(call)):
            return
        event = CallEvent(
            step=call.step,
            op=call.op,
            channel=channel,
            after=crc32(repr(previous).encode()),
            options=options,
            sends=splits.sends if splits else None,
            receives=splits.receives if splits else None,
            no_optimizer=not (self._has_optimizer or self.probe.completed),
            last=is_last,
        )
        self.probe.emit(call.fill(event))

    def _note_size(self, call: Call, size: int | None) -> None:
        if call.backend is None and size is not None:
            step, sizes = self._first_sizes.setdefault(call.line, (call.step, set()))
            if step == call.step:
                sizes.add(size)
            elif size not in sizes:
                self._varying.add(call.line)

    def _is_varying(self, call: Call) -> bool:
        if call.line not in self._varying:
            return False
        step, count = self._varying_logged
        self._varying_logged = call.step, count + 1 if step == call.step else 1
        return self._varying_logged[1] <= MAX_VARYING

    def _started(self, handle: Any, work: Any) -> None:
        call, group, seq = self._starting.pop(threading.get_ident(), (None, None, 0))
        if call is None or group is None:
            return
        if group.nccl:
            self._waited(None, None)
            self.finished += 1  # with a blocking wait, the Flight Recorder counts nothing
        elif call.is_p2p:
            group.extra_count += group.issued(handle) - seq
        elif call.op == "monitored_barrier":  # two collectives, made of sends and receives
            last = seq - 1 if self._groups.recorder_counts_calls else seq + 1
            group.extra_count += group.issued(handle) - last
            self._waited(None, None)
        elif call.op == "reduce_scatter" and self._groups.recorder_counts_calls:
            group.extra_count += group.issued(handle) - seq  # gloo makes one call of each part
        if work is not None:
            if len(self._unfinished) >= MAX_UNFINISHED:
                self._unfinished.pop(next(iter(self._unfinished.copy())), None)
            self._unfinished[id(work)] = call

    def _waiting(self, work: Any, *_: Any) -> None:
        if (call := self._unfinished.get(id(work))) is not None:
            self.awaited[threading.get_ident()] = call
        self._phases.begin_wait()

    def _waited(self, work: Any, succeeded: Any) -> None:
        self._phases.end_wait()
        self.awaited.pop(threading.get_ident(), None)
        if succeeded and self._unfinished.pop(id(work), None) is not None:
            self.finished += 1


def _only_tensor(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        value = value[0] if len(value) == 1 else None
    return value if type(value) in _plain_types() and not value.is_nested else None


def _is_uneven(outputs: Any) -> bool:
    """NCCL gathers tensors of different sizes into a list that has those sizes."""
    lists = outputs if isinstance(outputs, (list, tuple)) else ()
    inner = lists[0] if lists and isinstance(lists[0], (list, tuple)) else lists
    return len({tensor.shape for tensor in inner}) > 1


@functools.cache
def _plain_types() -> tuple[type, ...]:
    torch = sys.modules["torch"]
    return torch.Tensor, torch.nn.Parameter


def _options(op: str, options: Any, group: Group) -> str | None:
    """What else the ranks must agree on, and the Flight Recorder does not keep."""
    if op == "all_reduce" and hasattr(options, "reduceOp"):
        return _reduction(options.reduceOp.op)
    if op in ("broadcast", "reduce", "gather", "scatter") and hasattr(options, "rootRank"):
        root = options.rootRank
        return f"root {group.ranks[root] if 0 <= root < len(group.ranks) else root}"
    return None


@functools.cache
def _reduction(kind: Any) -> str:
    return str(kind.name).lower()  # pybind11 searches for the name each time


def _splits(op: str, args: Any, size: int) -> Splits | None:
    """None for other calls, and where torch will refuse this one."""
    if op not in ("all_to_all", "reduce_scatter") or len(args) < 2:
        return None
    outputs, inputs = args[:2]
    if op == "reduce_scatter":
        if not (_is_list(inputs, 1) and _is_list(inputs[0], size) and _is_list(outputs, 1)):
            return None
        inputs, outputs = inputs[0], list(outputs) * size
    if _is_list(inputs, size) and _is_list(outputs, size):
        tensor = inputs[0]
        sends, receives = (_compact([one.numel() for one in side]) for side in (inputs, outputs))
    elif len(args) > 3 and hasattr(inputs, "shape") and hasattr(outputs, "shape"):
        tensor = inputs
        sends, receives = _split_sizes(inputs, args[3], size), _split_sizes(outputs, args[2], size)
    else:
        return None
    return None if sends is None or receives is None else Splits(tensor, sends, receives)


def _is_list(value: Any, length: int) -> bool:
    return isinstance(value, (list, tuple)) and len(value) == length


def _split_sizes(tensor: Any, rows: Any, size: int) -> int | list[int] | None:
    if _is_list(rows, 0):
        return int(tensor.numel()) // size
    # Reading a tensor's value could wait for its device.
    if not _is_list(rows, size) or not all(isinstance(n, Integral) for n in rows):
        return None
    width = math.prod(tensor.shape[1:])
    return _compact([int(n) * width for n in rows])


def _compact(counts: list[int]) -> int | list[int] | None:
    if len(set(counts)) == 1:
        return counts[0]
    return counts if len(counts) <= MAX_SPLITS else None
