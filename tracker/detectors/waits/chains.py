"""Who waits for whom, and which of those waits can never end."""

from collections import defaultdict
from dataclasses import dataclass

from tracker.detectors.waits.calls import Call
from tracker.detectors.waits.standing import SILENT_S, Standing, Standings
from tracker.runners.probe.instruments.waits.calls import channel_name

# A rank may get through these before every other rank has come.
_PARTIAL = {"broadcast", "reduce", "gather", "scatter", "send", "recv", "monitored_barrier"}


@dataclass(frozen=True)
class Wait:
    call: Call
    absent: frozenset[int]
    conflicting: frozenset[int] = frozenset()  # at the same position, in another call

    @property
    def awaited(self) -> frozenset[int]:
        return self.absent | self.conflicting


class Chains:
    def __init__(self, standings: Standings, world_size: int, now: float) -> None:
        self._standings, self._world, self._now = standings, tuple(range(world_size)), now
        self._pending = {
            rank: one.pending for rank, one in standings.items() if not one.silence(now)
        }
        self._known: dict[tuple[object, ...], tuple[frozenset[int], frozenset[int]]] = {}
        self.waits: dict[int, list[Wait]] = {}
        for rank, calls in self._pending.items():
            standing = standings[rank]
            if standing.is_held and (calls := calls or self._inferred(standing)):
                waits = [self._wait(rank, call) for call in calls]
                # NCCL's may be pending although answered: the calls of a batch end together, and
                # with a blocking wait no watchdog marks them complete.
                unanswered = [w for w in waits if w.awaited or w.call.backend is None]
                self.waits[rank] = unanswered or waits
        self._find_slow_gpus()

    def _find_slow_gpus(self) -> None:
        """In a collective that all have issued, GPUs that have come to it wait for the rest."""
        meetings: dict[tuple[object, ...], dict[int, Call]] = defaultdict(dict)
        for rank, (wait, *others) in self.waits.items():
            if not (wait.call.is_transfer or any(one.awaited for one in (wait, *others))):
                members = self._standings[rank].groups.get(wait.call.group or "", self._world)
                meetings[wait.call.group, members[0], wait.call.seq][rank] = wait.call
        for calls in meetings.values():
            slow = frozenset(rank for rank, call in calls.items() if not call.started)
            if 0 < len(slow) < len(calls) and all(self._standings[r].gpu_is_behind for r in slow):
                self.waits |= {rank: [Wait(call, slow)] for rank, call in calls.items()}
                for rank in slow:
                    del self.waits[rank]

    def _inferred(self, standing: Standing) -> list[Call]:
        """Without a Flight Recorder, only counters show the collectives of DDP and the like."""
        return [
            Call("a collective", standing.step, name, standing.reached(name), site=standing.site)
            for name, members in standing.groups.items()
            if any(self._lags(member, name, standing.reached(name)) for member in members)
        ]

    def _lags(self, rank: int, channel: str, seq: int) -> bool:
        return rank not in self._standings or self._standings[rank].reached(channel) < seq

    def _wait(self, rank: int, call: Call) -> Wait:
        members = call.members or self._standings[rank].groups.get(call.group or "", self._world)
        if call.is_transfer:
            peers = set(members) - {rank} if call.peer is None else {call.peer}
            return Wait(call, frozenset(p for p in peers if not self._answers(p, rank, call)))
        # A thousand ranks in one collective need it worked out once.
        key = (call.group, members[0], len(members), call.seq, call.signature)
        if key not in self._known:
            absent = frozenset(member for member in members if self._is_absent(member, call))
            others = frozenset(member for member in members if self._conflicts(member, call))
            self._known[key] = absent, others
        return Wait(call, *self._known[key])

    def _answers(self, peer: int, rank: int, call: Call) -> bool:
        if self._is_lost(peer):
            return False
        channel = channel_name(call.group or "", call.op, rank, call.peer, call.tag)
        if call.seq and not self._lags(peer, channel, call.seq):
            return True
        wanted = (call.group, call.tag, "recv" if call.op == "send" else "send")
        return any(
            (other.group, other.tag, other.op) == wanted and other.peer in (rank, None)
            for other in self._pending[peer]
        )

    def _is_lost(self, rank: int) -> bool:
        return rank not in self._pending or self._standings[rank].process.ended

    def _is_absent(self, rank: int, call: Call) -> bool:
        if rank not in self._pending:
            return True
        standing = self._standings[rank]
        if call.op == "init_process_group":
            return standing.process.ended  # a rank has a log only once it has come this far
        if call.op == "new_group":
            forming = [(other.group, other.members) for other in self._pending[rank]]
            return (call.group, call.members) not in [*forming, *standing.groups.items()]
        return self._lags(rank, call.group or "", call.seq)

    def _conflicts(self, rank: int, call: Call) -> bool:
        return bool(call.seq) and any(
            (other.group, other.seq) == (call.group, call.seq)
            and not other.is_transfer
            and other.conflicts_with(call)
            for other in self._pending.get(rank, ())
        )

    def deadlocked(self) -> set[int]:
        """The ranks whose every wait needs a rank that has left, or is deadlocked itself."""
        stuck = {rank for rank in self.waits if self._standings[rank].is_settled}
        heard = min((self._standings[rank].process.heard_at for rank in stuck), default=0.0)
        # After a failure it is the launcher's turn to end the job, and that can take a while.
        left = {
            rank
            for rank, one in self._standings.items()
            if one.process.exit_code == 0 and heard - one.process.heard_at > SILENT_S
        }
        while stuck:
            never = stuck | left
            free = {r for r in stuck if not all(_is_hopeless(w, never) for w in self.waits[r])}
            if not free:
                break
            stuck -= free
        return stuck


def _is_hopeless(wait: Wait, never: set[int]) -> bool:
    if not wait.conflicting.isdisjoint(never):
        return True
    if wait.call.op in _PARTIAL:
        return bool(wait.absent) and wait.absent <= never
    return not wait.absent.isdisjoint(never)
