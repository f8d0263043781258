"""What the ranks were waiting for when NCCL's timeout ended one of them.

The watchdog aborts a rank that waits, not the one that it waits for. The abort also frees the
stream, so the ranks may go on for a moment: their last events mislead, and their stalls do not.
"""

import signal
from collections import defaultdict, deque
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.analysis.rank_state import STEPS_AFTER_TIMEOUT, RankState, RankStates
from tracker.analysis.rank_status import SEE_STATUS
from tracker.analysis.state import Attempt, Node, Process
from tracker.analysis.wait_graph import WaitGraph
from tracker.detectors.crash.failures import Failure, Origin
from tracker.detectors.hang.explanation import explain
from tracker.runners.probe.events import (
    Event,
    GroupEvent,
    HeartbeatEvent,
    OverflowEvent,
    StallEvent,
)

MAX_STALLS = 4


class NcclTimeout:
    EVENTS = (HeartbeatEvent, StallEvent, GroupEvent, OverflowEvent)

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._states = attempt, RankStates(attempt)
        # By rank: its state at the end of each of its last stalls.
        self._stalls: dict[int, deque[RankState]] = defaultdict(lambda: deque(maxlen=MAX_STALLS))

    def see(self, process: Process, event: Event) -> None:
        if process.rank is None:
            return
        self._states.see(process, event)
        state, stalls = self._states[process.rank], self._stalls[process.rank]
        if isinstance(event, HeartbeatEvent) and state.is_stalled:
            if stalls and stalls[-1].progress == state.progress:
                if stalls[-1].timeout is not None:  # what follows is the abort's doing
                    return
                stalls.pop()
            stalls.append(replace(state, process=_snapshot(process), issued=dict(state.issued)))

    def finding(self, failures: list[Failure]) -> Finding | None:
        """The hang that the timeout ended, if that is how the attempt ended."""
        victims = {one: state for one in failures if (state := self._at_timeout(one.process))}
        # The launcher may end a rank that is writing its report of the timeout, but so may anyone.
        ended = sorted(one.rank for one in victims if one.origin is not Origin.TERMINATED)
        if not ended:
            return None
        first = min(victims.values(), key=lambda state: (state.step, state.process.rank))
        seconds = first.timeout or 0.0
        states = RankStates(self._attempt)
        for rank, process in self._attempt.ranks.items():
            states[rank] = self._at_timeout(process) or self._meanwhile(rank, process, first)
        # Once one rank has timed out, torch may abort the others too.
        others = (one for one in failures if one not in victims and one.origin is Origin.OWN)
        if any(one.code != -signal.SIGABRT or not states[one.rank].is_known for one in others):
            return None
        hang = explain(WaitGraph(states, now=0.0), seconds)
        return replace(
            hang,
            summary=f"NCCL's timeout of {phrases.duration(seconds)} ended {phrases.ranks(ended)}. "
            + hang.summary,
            advice=hang.advice.removesuffix(SEE_STATUS),  # the job is gone
            evidence=hang.evidence | {"timed_out": ended},
        )

    def _at_timeout(self, process: Process) -> RankState | None:
        """The stall in which a call of this rank reached its timeout, if it never recovered."""
        stalls = self._stalls.get(process.rank or 0, ())
        late = (state for state in stalls if process.steps < state.step + STEPS_AFTER_TIMEOUT)
        return next((state for state in late if state.timeout is not None), None)

    def _meanwhile(self, rank: int, process: Process, victim: RankState) -> RankState:
        """A rank's state while another waited. Their clocks cannot be compared."""
        shortest = (victim.timeout or 0.0) / 4
        stalls = [state for state in self._stalls.get(rank, ()) if state.idle(0.0) >= shortest]
        if near := [state for state in stalls if abs(state.step - victim.step) <= 2]:
            return max(near, key=lambda state: state.idle(0.0))
        has_exited = process.exit_code == 0
        return RankState(replace(_snapshot(process), ended=has_exited), is_known=has_exited)


def _snapshot(process: Process) -> Process:
    """As if it had just been heard from, at time 0."""
    return replace(process, node=Node(), heard_at=0.0)
