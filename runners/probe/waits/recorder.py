"""Reads torch's Flight Recorder, which also sees the collectives that C++ code issues."""

from __future__ import annotations

import pickle
import re
import sys
from typing import Any

from . import frames
from .groups import Groups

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
_TRANSFER = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")


class Recorder:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    def _dumps(self, entries: bool) -> list[dict[str, Any]]:
        current = self._groups.current()
        if self._groups.c10d is None:
            return []
        home = self._groups.c10d.torch._C._distributed_c10d
        if entries and "_inductor" not in vars(self._groups.c10d.torch):
            _refuse_lazy_imports(self._groups.c10d.torch)
        names = ["_dump_fr_trace"]
        if not all(group.gloo for group, _ in current):
            names.append("_dump_nccl_trace")
        dumps = []
        for name in names:
            try:
                dump = getattr(home, name)(entries, entries, False)
            except (AttributeError, TypeError):  # an older torch, or one built without it
                continue
            dumps.append(pickle.loads(dump))
        return dumps

    def status(self) -> tuple[list[Any], bool]:
        """Counters that move when a collective completes, and whether one may be incomplete."""
        rows = [row for dump in self._dumps(False) for row in dump.get("pg_status", {}).values()]
        completed = [row["last_completed_collective"] for row in rows]
        return completed, completed != [row["last_enqueued_collective"] for row in rows]

    def entries(self) -> list[dict[str, Any]]:
        """The whole ring, oldest first. It holds the GIL for up to 25 ms."""
        found = [entry for dump in self._dumps(True) for entry in dump.get("entries", ())]
        return sorted(found, key=lambda entry: entry["time_created_ns"])

    def position(self, entry: dict[str, Any]) -> tuple[str, int]:
        name = self._groups.named(entry["process_group"][0], entry["time_created_ns"])
        return name, entry["p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id"]

    def call(self, entry: dict[str, Any]) -> dict[str, Any]:
        """An entry as the log holds it, but for its step."""
        backend, _, op = entry["profiling_name"].partition(":")
        group, seq = self.position(entry)
        call: dict[str, Any] = {"group": group, "seq": seq, "op": op.strip("_")}
        if transfer := _TRANSFER.fullmatch(op):
            members = {one.name: one.ranks for one, _ in self._groups.current()}.get(group)
            call.update(op=transfer[1], peer=members and members[int(transfer[3])])
        if len(entry["input_sizes"]) == 1:
            dtype = entry["input_dtypes"][0]
            call.update(shape=entry["input_sizes"][0], dtype=_DTYPES.get(dtype, dtype.lower()))
        if backend != "gloo":
            call["backend"] = backend
        stack = ((one["filename"], one["line"], one["name"]) for one in entry.get("frames", ()))
        call["site"] = frames.site(stack)
        return {key: value for key, value in call.items() if value is not None}


def _refuse_lazy_imports(torch: Any) -> None:
    """To name frames, a dump looks for `torch._inductor`, and torch imports it to answer.

    From our thread, that breaks a job that is itself in the middle of importing dynamo.
    """
    lazy = vars(torch).get("__getattr__")
    if lazy is None or lazy.__module__ == __name__:
        return

    def unless_dumping(name: str) -> Any:
        if name == "_inductor" and sys._getframe(1).f_code is Recorder._dumps.__code__:
            raise AttributeError(name)
        return lazy(name)

    torch.__getattr__ = unless_dumping


def is_incomplete(entry: dict[str, Any]) -> bool:
    # gloo never changes an entry's state, and NCCL retires one late.
    return not entry["retired"] and entry["state"] != "completed"
