"""Counts the collectives that go through OneFlow's Python layer, and sees where a rank waits.

Most of them only queue work, and OneFlow never says that one is complete. The rank waits later,
when it reads a tensor. So a stall lists the latest calls, and the peers' counts show which of them
is unanswered. The transfers that an operation on global tensors makes by itself cannot be seen.
"""

from __future__ import annotations

import functools
import sys
import threading
from time import time_ns
from typing import Any

from .. import stacks
from ..core import Hook, Instrument
from ..events import GroupEvent
from ..instruments.collectives.calls import Call, Calls, channel_name

WORLD = "oneflow"  # the group of all ranks
_BACKEND = "oneflow"
_QUEUED = {
    "local_all_reduce": "all_reduce",
    "local_all_gather": "all_gather",
    "local_reduce_scatter": "reduce_scatter",
    "comm_broadcast": "broadcast",
}


class OneFlowCalls(Instrument):
    name = "oneflow"

    def follow(self, flow: Any) -> None:
        self._flow, self._calls = flow, self.probe.instrument(Calls)
        self._size, self._groups = flow.env.get_world_size(), set[tuple[int, ...]]()
        for function, op in _QUEUED.items():
            self.probe.wrap_plain(self, flow._C, function, functools.partial(self._queue, op))
        self._may_wait(flow.comm, "barrier", self._barrier)
        for holder in (flow._C, flow.Tensor):
            self._may_wait(holder, "to_global", self._to_global)
        self._may_wait(flow.comm, "send", self._send)
        self._may_wait(flow.comm, "recv", self._recv)
        for read in ("to_numpy", "item"):
            self._may_wait(flow.Tensor, read, self._read)

    def _may_wait(self, holder: Any, function: str, before: Hook) -> None:
        self.probe.wrap_plain(self, holder, function, before, self._returned, self._returned)

    def _call(self, op: str, group: str, seq: int, peer: int | None = None) -> Call:
        caller, _ = stacks.caller(sys._getframe(1))
        step = self.probe.completed + 1
        return Call(time_ns(), step, group, seq, op, None, None, caller, _BACKEND, peer)

    def _count(self, op: str, group: str, peer: int | None = None) -> Call:
        channel = group if peer is None else channel_name(group, op, self.probe.log.rank, peer)
        counts = self._calls.counts
        counts[channel] = counts.get(channel, 0) + 1
        self._calls.recent.append(call := self._call(op, group, counts[channel], peer))
        return call

    def _wait_in(self, call: Call) -> None:
        self._calls.awaited[threading.get_ident()] = call

    def _returned(self, *args: Any, **kwargs: Any) -> None:
        if self._calls.awaited.pop(threading.get_ident(), None) is not None:
            self._calls.finished += 1

    def _is_eager(self) -> bool:
        return not self._flow._oneflow_internal.lazy_mode.is_enabled()

    def _queue(self, op: str, tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        # DDP broadcasts a model's buffers even if it has none, which needs no other rank.
        if self._is_eager() and not (isinstance(tensors, list) and not tensors):
            self._calls.unconfirmed.append(self._count(op, WORLD))

    def _barrier(self) -> None:
        self._wait_in(self._count("barrier", WORLD))

    def _send(self, input: Any = None, dst: Any = None, *args: Any, **kwargs: Any) -> None:
        if isinstance(dst, int):
            self._wait_in(self._count("send", WORLD, dst))

    def _recv(self, src: Any = None, *args: Any, **kwargs: Any) -> None:
        if isinstance(src, int):
            self._wait_in(self._count("recv", WORLD, src))

    def _read(self, *args: Any, **kwargs: Any) -> None:
        self._wait_in(self._call("a read of a tensor", WORLD, 0))

    def _to_global(
        self, tensor: Any, placement: Any = None, sbp: Any = None, *rest: Any, **kwargs: Any
    ) -> None:
        """Only one that needs other ranks is counted: a rank may make any other by itself."""
        flow = self._flow
        if not (self._is_eager() and isinstance(placement, (flow.placement, type(None)))):
            return  # OneFlow will refuse it, or trace it
        if tensor.is_local:
            if kwargs.get("check_meta", rest[1] if len(rest) > 1 else True):
                self._wait_in(self._count("to_global", WORLD))  # all ranks learn its shape
            return
        source, have = tensor.placement, tensor.sbp
        wanted = have if sbp is None else tuple(sbp) if isinstance(sbp, (list, tuple)) else (sbp,)
        ranks = _communicating(source, have, placement or source, wanted)
        if self.probe.log.rank in ranks:
            self._calls.unconfirmed.append(self._count("to_global", self._group(ranks)))

    def _group(self, ranks: frozenset[int]) -> str:
        if len(ranks) == self._size:
            return WORLD
        members = tuple(sorted(ranks))
        name = f"{WORLD}/{members[0]}-{members[-1]}/{hash(members) & 0xFFFFFF:x}"
        if members not in self._groups:
            self._groups.add(members)
            self.probe.emit(GroupEvent(name=name, ranks=list(members)))
        return name


@functools.lru_cache(maxsize=256)
def _communicating(source: Any, have: Any, target: Any, wanted: Any) -> frozenset[int]:
    """The ranks that a conversion between two placements, each with its sbp, needs together."""
    sbp = sys.modules["oneflow"].sbp
    before, after = (frozenset(one.ranks.ravel().tolist()) for one in (source, target))
    gathers = any(
        old != sbp.broadcast and (before != after or new not in (old, sbp.partial_sum))
        for old, new in zip(have, wanted)
    )
    return (
        before | after if len(before | after) > 1 and (gathers or after - before) else frozenset()
    )
