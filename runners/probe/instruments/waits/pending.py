"""Says which of a stalled rank's NCCL calls it waits in, and which only stand behind those.

The host issues calls long before the device comes to them. For its peers, a call that the device
has not come to is one that the rank has not made.
"""

from __future__ import annotations

import math
from typing import Any

from .calls import channel_name
from .timeline import Position

UNKNOWN = Position(0, math.inf, "")


def sort_out(
    calls: list[tuple[int, dict[str, Any]]], position: Position, rank: int | None
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """Of incomplete calls with their times, in order: those that may be running, and for each
    channel the first that cannot be."""
    running: list[dict[str, Any]] = []
    queued: dict[str, int] = {}
    groups: set[str] = set()  # a group runs its collectives one at a time
    holds_the_stream = False
    for time_ns, call in calls:
        channel, is_transfer = call["group"], "peer" in call or call["op"] in ("send", "recv")
        has_started = time_ns < position.passed_ns
        is_queued = time_ns > position.next_ns
        if is_transfer:
            channel = channel_name(channel, call["op"], rank, call.get("peer"))
        else:
            # With no mark between two collectives, take the order that NCCL asks ranks to keep.
            is_queued |= not has_started and (holds_the_stream or channel in groups)
            holds_the_stream |= not has_started
            groups.add(channel)
        if is_queued:
            queued.setdefault(channel, call["seq"])
        else:
            running.append({**call, "started": True} if has_started else call)
    return running, queued
