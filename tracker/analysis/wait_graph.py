"""Who waits for whom, and which of those waits can never end."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tracker.analysis.collectives import is_p2p, signature, signatures_conflict
from tracker.analysis.rank_state import SILENT_S, RankState, RankStates
from tracker.runners.probe.events import Collective
from tracker.runners.probe.instruments.collectives.calls import channel_name

# A rank may get through these before every other rank has arrived.
_PARTIAL = {"broadcast", "reduce", "gather", "scatter", "send", "recv", "monitored_barrier"}


@dataclass(frozen=True)
class Wait:
    call: Collective
    absent: frozenset[int]
    conflicting: frozenset[int] = frozenset()  # at the same position, in another call

    @property
    def awaited(self) -> frozenset[int]:
        return self.absent | self.conflicting

    def is_hopeless(self, never_coming: set[int]) -> bool:
        if not self.conflicting.isdisjoint(never_coming):
            return True
        if self.call.op in _PARTIAL:
            return bool(self.absent) and self.absent <= never_coming
        return not self.absent.isdisjoint(never_coming)


class WaitGraph:
    def __init__(self, states: RankStates, now: float) -> None:
        self.states, self.now = states, now
        self._pending = {r: one.stall.pending for r, one in states.items() if not one.silence(now)}
        self._cache: dict[tuple[object, ...], tuple[frozenset[int], frozenset[int]]] = {}
        self.waits: dict[int, list[Wait]] = {}  # by rank
        for rank, calls in self._pending.items():
            if states[rank].is_blocked and (calls := calls or self._inferred(states[rank])):
                waits = [self._wait(rank, call) for call in calls]
                # NCCL's may be pending although answered: the calls of a batch end together, and
                # with a blocking wait no watchdog marks them complete.
                unanswered = [wait for wait in waits if wait.awaited or not wait.call.backend]
                self.waits[rank] = unanswered or waits
        self._find_slow_gpus()

    @cached_property
    def deadlocked(self) -> set[int]:
        """The ranks whose every wait needs a rank that has exited, or is deadlocked itself."""
        stuck = {rank for rank in self.waits if self.states[rank].stall_is_confirmed}
        heard = min((self.states[rank].process.heard_at for rank in stuck), default=0.0)
        # After a failure it is the launcher's turn to end the job, and that can take a while.
        ended = ((r, one.process) for r, one in self.states.items() if one.process.exit_code == 0)
        exited = {rank for rank, process in ended if heard - process.heard_at > SILENT_S}
        while True:
            never = stuck | exited
            still = {r for r in stuck if all(wait.is_hopeless(never) for wait in self.waits[r])}
            if still == stuck:
                return stuck
            stuck = still

    def _members(self, rank: int, call: Collective) -> Sequence[int]:
        world = range(self.states.attempt.world_size)
        return call.members or self.states[rank].groups.get(call.group or "", world)

    def _find_slow_gpus(self) -> None:
        """In a collective that all have issued, the GPUs that have started it wait for the rest."""
        issued_by_all: dict[tuple[object, ...], dict[int, Collective]] = defaultdict(dict)
        for rank, waits in self.waits.items():
            call = waits[0].call
            if not (is_p2p(call) or any(wait.awaited for wait in waits)):
                issued_by_all[call.group, self._members(rank, call)[0], call.seq][rank] = call
        for calls in issued_by_all.values():
            slow = frozenset(rank for rank, call in calls.items() if not call.started)
            if 0 < len(slow) < len(calls) and all(self.states[r].gpu_is_behind for r in slow):
                self.waits |= {rank: [Wait(call, slow)] for rank, call in calls.items()}
                for rank in slow:
                    del self.waits[rank]

    def _inferred(self, state: RankState) -> list[Collective]:
        """Without a Flight Recorder, only counters show the collectives of DDP and the like."""
        reached = {group: state.reached(group) for group in state.groups}
        return [
            Collective(op="a collective", step=state.step, group=group, seq=n, site=state.beat.site)
            for group, n in reached.items()
            if any(self._lags(member, group, n) for member in state.groups[group])
        ]

    def _lags(self, rank: int, channel: str, seq: int) -> bool:
        return rank not in self.states or self.states[rank].reached(channel) < seq

    def _wait(self, rank: int, call: Collective) -> Wait:
        members = self._members(rank, call)
        if is_p2p(call):
            peers = set(members) - {rank} if call.peer is None else {call.peer}
            return Wait(call, frozenset(p for p in peers if not self._answers(p, rank, call)))
        # A thousand ranks in one collective need it worked out once.
        key = (call.group, members[0], len(members), call.seq, signature(call))
        if key not in self._cache:
            absent = frozenset(member for member in members if self._is_absent(member, call))
            others = frozenset(member for member in members if self._conflicts(member, call))
            self._cache[key] = absent, others
        return Wait(call, *self._cache[key])

    def _answers(self, peer: int, rank: int, call: Collective) -> bool:
        if peer not in self._pending or self.states[peer].process.ended:
            return False
        channel = channel_name(call.group or "", call.op, rank, call.peer, call.tag or 0)
        if call.seq and not self._lags(peer, channel, call.seq):
            return True
        wanted = (call.group, call.tag or 0, "recv" if call.op == "send" else "send")
        return any(
            (other.group, other.tag or 0, other.op) == wanted and other.peer in (rank, None)
            for other in self._pending[peer]
        )

    def _is_absent(self, rank: int, call: Collective) -> bool:
        if rank not in self._pending:
            return True
        state = self.states[rank]
        if call.op == "init_process_group":
            return state.process.ended  # a rank has a log only once it has come this far
        if call.op == "new_group":
            forming = [(other.group, other.members) for other in self._pending[rank]]
            formed = [(name, list(members)) for name, members in state.groups.items()]
            return (call.group, call.members) not in forming + formed
        return self._lags(rank, call.group or "", call.seq or 0)

    def _conflicts(self, rank: int, call: Collective) -> bool:
        pending = (one for one in self._pending.get(rank, ()) if call.seq and not is_p2p(one))
        same_place = (one for one in pending if (one.group, one.seq) == (call.group, call.seq))
        return any(signatures_conflict(one, call) for one in same_place)
