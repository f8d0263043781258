"""Compares and describes the collectives, sends and receives that ranks have logged."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from tracker.analysis.findings import Finding
from tracker.analysis.state import Attempt
from tracker.runners.probe.events import CallEvent, Collective

# Every rank must give these the same number of values, of the same dtype.
_SIZED = {"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "send", "recv"}
# And these, but only a `call` event gives the same tensor for the root and for the others.
_ROOTED = {"gather", "scatter"}


class Signature(NamedTuple):
    """What must be equal on all ranks of a call. None is unknown, or free to differ."""

    op: str
    size: object
    dtype: str | None
    options: str | None


def is_p2p(call: Collective) -> bool:
    return call.op in ("send", "recv")


def has_splits(call: Collective) -> bool:
    """Whether it says how much it sends to each rank, as an `all_to_all` on gloo does."""
    return isinstance(call, CallEvent) and call.sends is not None


def has_uneven_splits(call: Collective) -> bool:
    return isinstance(call, CallEvent) and list in (type(call.sends), type(call.receives))


def signature(call: Collective) -> Signature:
    op = "p2p" if is_p2p(call) else call.op
    options = call.options if isinstance(call, CallEvent) else None
    is_sized = call.op in _SIZED or (call.op in _ROOTED and isinstance(call, CallEvent))
    if not is_sized or call.shape is None or has_splits(call):
        return Signature(op, None, None, options)
    return Signature(op, math.prod(call.shape), call.dtype, options)


def signatures_conflict(one: Collective, other: Collective) -> bool:
    pairs = zip(signature(one), signature(other), strict=True)
    return any(a != b and a is not None and b is not None for a, b in pairs)


def located(call: Collective) -> str:
    """`all_reduce at train.py:12`."""
    return f"{call.op} at {call.site}" if call.site else call.op


def call_json(call: Collective) -> dict[str, Any]:
    """A call as a finding's evidence holds it."""
    fields = {
        "op": call.op,
        "step": call.step,
        "group": call.group,
        "seq": call.seq or 0,
        "shape": call.shape,
        "dtype": call.dtype,
        "peer": call.peer,
        "tag": call.tag or None,
        "site": call.site,
        "backend": call.backend,
        "members": call.members,
    }
    if isinstance(call, CallEvent):
        fields |= {"options": call.options, "sends": call.sends, "receives": call.receives}
    return {key: value for key, value in fields.items() if value is not None}


def with_valid_step(finding: Finding, attempt: Attempt, latest: Collection[CallEvent]) -> Finding:
    """A job that made its latest calls without an optimizer, as to evaluate, has no step."""
    has_stepped = any(process.last_step for process in attempt.ranks.values())
    may_step = not latest or not all(call.no_optimizer for call in latest)
    return finding if has_stepped or may_step else replace(finding, step=None)
