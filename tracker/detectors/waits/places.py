"""Where every rank of an attempt stands at one moment."""

from dataclasses import dataclass, field
from typing import Any

from tracker.analysis.state import Attempt
from tracker.detectors.waits import reasons, wording
from tracker.detectors.waits.chains import Chains
from tracker.detectors.waits.standing import Standing, Standings


@dataclass(frozen=True)
class Place:
    rank: int
    state: str  # "training", "working", "waiting", "stalled", "silent", "ended" or "absent"
    doing: str
    host: str | None = None
    pid: int | None = None
    steps: int = 0  # completed
    idle: float | None = None  # seconds without progress
    site: str | None = None
    waits_for: list[int] = field(default_factory=list)
    stack: list[dict[str, Any]] = field(default_factory=list)


def places(attempt: Attempt, standings: Standings, now: float) -> list[Place]:
    if not standings:
        return []
    chains = Chains(standings, attempt.world_size, now)
    return [
        _place(rank, standings[rank], chains, attempt.run.over, now)
        if rank in standings
        else Place(rank, "absent", "has not joined")
        for rank in range(attempt.world_size)
    ]


def _place(rank: int, standing: Standing, chains: Chains, over: bool, now: float) -> Place:
    process = standing.process
    who = (process.host, process.pid, process.steps)
    if process.ended or over:
        return Place(rank, "ended", wording.ending(process.exit_code), *who)
    needed: list[int] = []
    if waits := chains.waits.get(rank):
        needed = sorted(frozenset[int]().union(*(wait.awaited for wait in waits)))
        state, doing = "waiting", f"waits in {waits[0].call.where}"
    elif standing.silence(now) or standing.idle(now):
        stalled = "working" if standing.is_moving else "stalled"
        state = "silent" if standing.silence(now) else stalled
        doing = reasons.whereabouts(standing, now).clause
    else:
        state, doing = "training", "is making progress"
    idle = round(standing.idle(now), 1)
    return Place(rank, state, doing, *who, idle, standing.site, needed, standing.stack)
