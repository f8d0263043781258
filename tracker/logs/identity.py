"""Works out who wrote a log whose first line is damaged, from its name and the logs beside it."""

import contextlib
import re
import socket
from collections.abc import Iterator

from tracker.logs.folder import LogFile, RunFolder
from tracker.logs.lines import Event, intact
from tracker.runners.probe.log import host_in_name

_NAME = re.compile(r"([a-z]+)-([\w.]*)-([0-9]{1,10})-([0-9a-f]{1,16})")
_LONGEST_HEADER = 1 << 16


def inferred_header(log: LogFile) -> Event | None:
    """None where it would be a guess: steps under the wrong rank could raise a false alarm."""
    if not (name := _NAME.fullmatch(log.name)):
        return None
    role, others = name[1], dict(_headers_beside(log))
    known = [other for other in others.values() if other]
    hosts = [*(str(other.get("host")) for other in known), socket.gethostname()]
    host = next((host for host in hosts if host_in_name(host) == name[2]), name[2])
    time = int(name[4], 16) // 100_000 / 10_000
    header = {"type": "process", "time": time, "role": role, "host": host, "pid": int(name[3])}
    if any("node" in other for other in known):
        nodes = {other.get("node") for other in known if other.get("host") == host}
        if len(nodes) != 1 or None in nodes:
            return None
        header["node"] = nodes.pop()
    if role != "rank":
        return header
    ranks = [other for other_name, other in others.items() if other_name.startswith("rank-")]
    place = _only_free_place(ranks)
    return place and header | place


def _headers_beside(log: LogFile) -> Iterator[tuple[str, Event]]:
    """Empty where that one is damaged too."""
    for other in RunFolder(log.path.parent).logs():
        if other.name != log.name:
            line = b""
            with contextlib.suppress(OSError), other.open() as file:
                line = file.readline(_LONGEST_HEADER)
            yield other.name, intact(line.removesuffix(b"\n")) or {}


def _only_free_place(ranks: list[Event]) -> Event | None:
    if not ranks:
        return {"attempt": 0, "rank": 0, "world_size": 1}
    attempts: dict[tuple[int, int], set[int]] = {}
    for other in ranks:
        attempt, size, rank = (other.get(key) for key in ("attempt", "world_size", "rank"))
        if not (isinstance(attempt, int) and isinstance(size, int) and isinstance(rank, int)):
            return None
        attempts.setdefault((attempt, size), set()).add(rank)
    short = [(place, taken) for place, taken in attempts.items() if len(taken) < place[1]]
    if len(short) != 1:
        return None
    (attempt, size), taken = short[0]
    if len(taken) != size - 1:
        return None
    return {"attempt": attempt, "rank": min(set(range(size)) - taken), "world_size": size}
