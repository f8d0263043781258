"""Reads torch's Flight Recorder, which also sees the collectives that C++ code issues."""

from __future__ import annotations

import pickle
import re
import sys
from typing import Any

from ... import stacks
from ...events import Collective
from .groups import Groups

Entry = dict[str, Any]  # as torch dumps it

_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
}
_P2P = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
# The recorder's names for the forms of one collective, as `calls` names it.
_OP_NAMES = {
    "all_reduce_barrier": "barrier",
    "allreduce_coalesced": "all_reduce",
    "ALLGATHER_coalesced": "all_gather",
    "REDUCE_SCATTER_coalesced": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "all_gather_base": "all_gather",
    "all_gather_single": "all_gather",
    "all_gather_into_tensor_coalesced": "all_gather",
    "reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
}


class FlightRecorder:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    def _dumps(self, entries: bool) -> list[dict[str, Any]]:
        self._groups.current()
        if self._groups.c10d is None:
            return []
        torch = self._groups.c10d.torch
        if entries and "_inductor" not in vars(torch):
            _refuse_lazy_imports(torch)
        sources: list[tuple[str, dict[str, str]]] = [("_dump_fr_trace", {})]
        for backend in sorted(self._groups.nccl_backends):
            if backend != "nccl":  # from torch 2.15, each backend has a recorder of its own
                sources.append(("_dump_fr_trace", {"backend": backend}))
            elif not torch.version.hip:  # there it also asks each communicator, which can hang
                sources.append(("_dump_nccl_trace", {}))
        dumps = []
        for name, options in sources:
            try:
                dump = getattr(torch._C._distributed_c10d, name)(entries, entries, False, **options)
            except (AttributeError, TypeError):  # an older torch, or one built without it
                continue
            dumps.append(pickle.loads(dump))
        return dumps

    def status(self) -> tuple[list[Any], bool]:
        """Counters that move when a collective completes, and whether one may be incomplete."""
        rows = [row for dump in self._dumps(False) for row in dump.get("pg_status", {}).values()]
        completed = [row["last_completed_collective"] for row in rows]
        return completed, completed != [row["last_enqueued_collective"] for row in rows]

    def entries(self) -> list[Entry]:
        """The whole ring, oldest first. It holds the GIL for up to 25 ms, and asks CUDA."""
        found = [entry for dump in self._dumps(True) for entry in dump.get("entries", ())]
        if self._groups.with_gloo_half and self._groups.recorder_counts_calls:
            # It numbers both backends of a group in one row, which gloo's own count is not.
            found = [entry for entry in found if not self.position(entry)[0].endswith("/gloo")]
        return _mark_completed(sorted(found, key=lambda entry: entry["time_created_ns"]))

    def position(self, entry: Entry) -> tuple[str, int]:
        name = self._groups.unique_name(entry["process_group"][0], entry["time_created_ns"])
        if name in self._groups.with_gloo_half and not is_on_nccl(entry):
            name += "/gloo"
        return name, entry["p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id"]

    def call(self, entry: Entry, step: int) -> Collective:
        backend, _, op = entry["profiling_name"].partition(":")
        group, seq = self.position(entry)
        backend, name = "nccl" if is_on_nccl(entry) else backend, op.strip("_")
        call = Collective(step=step, group=group, seq=seq, op=_OP_NAMES.get(name, name))
        if p2p := _P2P.fullmatch(op):
            members = {one.name: one.ranks for one, _ in self._groups.current()}.get(group)
            # Its number counts all of the group's sends and receives, so no peer has the same.
            call.op, call.seq, call.peer = p2p[1], 0, members[int(p2p[3])] if members else None
        is_uneven = len(set(map(tuple, entry["output_sizes"]))) > 1
        if len(entry["input_sizes"]) == 1 and not is_uneven:
            dtype = entry["input_dtypes"][0]
            call.shape, call.dtype = entry["input_sizes"][0], _DTYPES.get(dtype, dtype.lower())
        call.backend = None if backend == "gloo" else backend
        stack = ((one["filename"], one["line"], one["name"]) for one in entry.get("frames", ()))
        call.site = stacks.site(stack)
        return call


def is_on_nccl(entry: Entry) -> bool:
    return bool(entry["profiling_name"].startswith("nccl"))


def _mark_completed(entries: list[Entry]) -> list[Entry]:
    """With NCCL's calls marked complete where a later entry shows that they are.

    The calls of a batch are never marked; one more entry, which ends the batch, is. And a group
    runs its collectives in order.
    """
    kept: list[Entry] = []
    ends: dict[tuple[int, int, int], Entry] = {}
    passed: set[int] = set()  # groups
    for entry in reversed(entries):
        if not is_on_nccl(entry):
            kept.append(entry)
            continue
        batch = entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]
        if (end := ends.get(batch)) is not None:
            if end["profiling_name"] != "nccl:coalesced":  # the parts of one uneven collective
                continue
            end["has_calls"] = True
            entry = {**entry, "retired": end["retired"], "state": end["state"]}
        elif entry["profiling_name"].endswith("coalesced") and not entry["input_sizes"]:
            ends[batch] = entry
            kept.append(entry)
            continue
        if not entry["is_p2p"] and entry["pg_id"] in passed:
            entry = {**entry, "retired": True}
        elif not (entry["is_p2p"] or is_incomplete(entry)):
            passed.add(entry["pg_id"])
        kept.append(entry)
    return [entry for entry in reversed(kept) if "has_calls" not in entry]


def _refuse_lazy_imports(torch: Any) -> None:
    """To name frames, a dump looks for `torch._inductor`, and torch imports it to answer.

    From our thread, that breaks a job that is itself in the middle of importing dynamo.
    """
    lazy = vars(torch).get("__getattr__")
    if lazy is None or lazy.__module__ == __name__:
        return

    def unless_dumping(name: str) -> Any:
        if name == "_inductor" and sys._getframe(1).f_code is FlightRecorder._dumps.__code__:
            raise AttributeError(name)
        return lazy(name)

    torch.__getattr__ = unless_dumping


def is_incomplete(entry: Entry) -> bool:
    # gloo never changes an entry's state, and NCCL retires one late.
    return not entry["retired"] and entry["state"] != "completed"
