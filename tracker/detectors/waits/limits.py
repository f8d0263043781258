"""How long a job may go without progress."""

import re
from collections.abc import Collection

from tracker.detectors.waits.chains import Chains
from tracker.detectors.waits.standing import Standing, Standings
from tracker.runners.probe.instruments.waits.heartbeat import BEAT_S

SHORTEST_S = 60.0
JOINING_S = 90.0  # a rank that has not joined has no log to show that it is working
USUAL_STEPS = 10
LONGEST_STEPS = 3
UNAWAITED = 3  # times the limit, where no rank is kept waiting
COMPUTING = 10  # times the limit, on one line that keeps a core busy

_EMPTY_LOOP = re.compile(r"(while [\w .]+: *)?(pass|continue)? *(#.*)?")


class Limit:
    def __init__(self) -> None:
        self._usual = self._longest = 0.0

    def see_step(self, seconds: float) -> None:
        self._usual += (seconds - self._usual) / 8
        self._longest = max(self._longest, seconds)

    @property
    def seconds(self) -> float:
        return max(SHORTEST_S, USUAL_STEPS * self._usual, LONGEST_STEPS * self._longest)

    def shortest(self, explicit: float | None) -> float:
        return self.seconds if explicit is None else max(explicit, BEAT_S)

    def is_passed(self, idle: float, standings: Standings, chains: Chains, now: float) -> bool:
        """The default limit, which excuses a rank that is working."""
        awaited = {rank for waits in chains.waits.values() for rank in waits[0].absent}
        limit = self.seconds if chains.waits else UNAWAITED * self.seconds
        if not awaited <= standings.keys():
            limit = max(limit, JOINING_S)
        if idle < limit:
            return False
        if any(standings[rank].silence(now) >= limit for rank in awaited & standings.keys()):
            return True
        return not any(
            _is_transferring(one, awaited) if rank in chains.waits else _is_working(one, limit, now)
            for rank, one in standings.items()
            if not one.process.ended
        )


def _is_transferring(standing: Standing, awaited: Collection[int]) -> bool:
    """Every rank has come, and gloo is busy with a large tensor."""
    on_gloo = not standing.gpu_is_behind and all(call.backend is None for call in standing.pending)
    return not awaited and standing.is_busy and on_gloo


def _is_working(standing: Standing, limit: float, now: float) -> bool:
    if silence := standing.silence(now):
        return standing.still + silence < limit
    line = standing.stack[-1].get("code") if standing.stack else None
    spins = standing.gpu_is_behind or (line and _EMPTY_LOOP.fullmatch(line))
    computes = standing.is_busy and not spins
    return standing.still < (COMPUTING * limit if computes else limit)
