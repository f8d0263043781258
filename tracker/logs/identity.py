"""Works out who wrote a log whose first line is damaged, from its name and the logs beside it."""

import contextlib
import re
import socket
from collections.abc import Iterator

from tracker.logs.decoder import intact
from tracker.logs.folder import LogFile, RunFolder
from tracker.runners.probe.events import ProcessEvent
from tracker.runners.probe.log import host_in_name

_NAME = re.compile(r"([a-z]+)-([\w.]*)-([0-9]{1,10})-([0-9a-f]{1,16})")
_LONGEST_HEADER = 1 << 16


def inferred_header(log: LogFile) -> ProcessEvent | None:
    """None where it would be a guess: steps under the wrong rank could raise a false alarm."""
    if not (name := _NAME.fullmatch(log.name)):
        return None
    others = dict(_headers_beside(log))
    known = [other for other in others.values() if other]
    hosts = [*(other.host for other in known), socket.gethostname()]
    host = next((host for host in hosts if host_in_name(host) == name[2]), name[2])
    time = int(name[4], 16) // 100_000 / 10_000
    header = ProcessEvent(time=time, role=name[1], host=host, pid=int(name[3]))
    if any(other.node is not None for other in known):
        nodes = {other.node for other in known if other.host == host}
        if len(nodes) != 1 or None in nodes:
            return None
        header.node = nodes.pop()
    if header.role == "rank":
        ranks = [other for other_name, other in others.items() if other_name.startswith("rank-")]
        if (place := _only_free_place(ranks)) is None:
            return None
        header.attempt, header.rank, header.world_size = place
    return header


def _headers_beside(log: LogFile) -> Iterator[tuple[str, ProcessEvent | None]]:
    """None where that one is damaged too."""
    for other in RunFolder(log.path.parent).logs():
        if other.name != log.name:
            line = b""
            with contextlib.suppress(OSError), other.open() as file:
                line = file.readline(_LONGEST_HEADER)
            first = intact(line.removesuffix(b"\n"))
            yield other.name, first if isinstance(first, ProcessEvent) else None


def _only_free_place(ranks: list[ProcessEvent | None]) -> tuple[int, int, int] | None:
    """The attempt, rank and world size that no other log has."""
    if not ranks:
        return 0, 0, 1
    attempts: dict[tuple[int, int], set[int]] = {}
    for other in ranks:
        if not other or other.attempt is None or other.world_size is None or other.rank is None:
            return None
        attempts.setdefault((other.attempt, other.world_size), set()).add(other.rank)
    short = [(place, taken) for place, taken in attempts.items() if len(taken) < place[1]]
    if len(short) != 1:
        return None
    (attempt, size), taken = short[0]
    if len(taken) != size - 1:
        return None
    return attempt, min(set(range(size)) - taken), size
