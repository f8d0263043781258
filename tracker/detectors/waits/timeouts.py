"""What the ranks were waiting for when NCCL's timeout ended one of them.

The watchdog aborts a rank that waits, not the one that it waits for. The abort also frees the
stream, so the ranks may go on for a moment: their last words say nothing, and their pauses do.
"""

import signal
from collections import defaultdict, deque
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind
from tracker.analysis.state import Attempt, Node, Process
from tracker.detectors.waits.chains import Chains
from tracker.detectors.waits.explanation import explain
from tracker.detectors.waits.failures import Failure, Origin
from tracker.detectors.waits.reasons import SEE_STATUS
from tracker.detectors.waits.standing import STEPS_AFTER_TIMEOUT, Standing, Standings
from tracker.runners.probe.events import Event

EVENTS = ("heartbeat", "stall", "group", "overflow")
MAX_PAUSES = 4


class Timeouts:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._standings = attempt, Standings(attempt)
        # By rank: how it stood at the end of each of its last pauses.
        self._pauses: dict[int, deque[Standing]] = defaultdict(lambda: deque(maxlen=MAX_PAUSES))

    def see(self, process: Process, event: Event) -> None:
        if process.rank is None:
            return
        self._standings.see(process, event)
        standing, pauses = self._standings[process.rank], self._pauses[process.rank]
        if event["type"] == "heartbeat" and standing.stall:
            if pauses and pauses[-1].progress == standing.progress:
                if pauses[-1].timeout is not None:  # what follows is the abort's doing
                    return
                pauses.pop()
            pauses.append(_kept(standing))

    def finding(self, failures: list[Failure]) -> Finding | None:
        """None unless the timeout is what ended the attempt."""
        victims = {one: pause for one in failures if (pause := self._timed_out(one.process))}
        # The launcher may end a rank that is writing its report of the timeout, but so may anyone.
        if all(failure.origin is Origin.TERMINATED for failure in victims):
            return None
        first = min(victims.values(), key=lambda pause: (pause.step, pause.process.rank))
        seconds = first.timeout or 0.0
        then = Standings(self._attempt)
        for rank, process in self._attempt.ranks.items():
            then[rank] = self._timed_out(process) or self._meanwhile(rank, process, first)
        # Once one rank has timed out, torch may abort the others too.
        others = (one for one in failures if one not in victims and one.origin is Origin.OWN)
        if any(o.code != -signal.SIGABRT or not then[o.process.rank or 0].is_known for o in others):
            return None
        chains = Chains(then, self._attempt.world_size, 0.0)
        stuck = chains.deadlocked()
        waits = {rank: chains.waits[rank] for rank in stuck or chains.waits}
        hang = explain(then, waits, bool(stuck), seconds, 0.0)
        ended = sorted(
            one.process.rank or 0 for one in victims if one.origin is not Origin.TERMINATED
        )
        summary = f"NCCL's timeout of {phrases.duration(seconds)} ended {phrases.ranks(ended)}."
        evidence = hang.evidence | {"timed_out": ended}
        # The job is gone, so nothing can be asked of `tracker status`.
        advice = hang.advice.removesuffix(f" {SEE_STATUS}")
        summary = f"{summary} {hang.summary}"
        return replace(hang, kind=Kind.CRASH, summary=summary, advice=advice, evidence=evidence)

    def _timed_out(self, process: Process) -> Standing | None:
        """The pause in which a call of this rank reached its timeout, if it never got over it."""
        pauses = self._pauses.get(process.rank, ()) if process.rank is not None else ()
        late = (pause for pause in pauses if process.steps < pause.step + STEPS_AFTER_TIMEOUT)
        return next((pause for pause in late if pause.timeout is not None), None)

    def _meanwhile(self, rank: int, process: Process, victim: Standing) -> Standing:
        """How a rank stood while another waited. Their clocks cannot be compared."""
        least = (victim.timeout or 0.0) / 4
        pauses = [pause for pause in self._pauses.get(rank, ()) if pause.idle(0.0) >= least]
        if near := [pause for pause in pauses if abs(pause.step - victim.step) <= 2]:
            return max(near, key=lambda pause: pause.idle(0.0))
        has_left = process.exit_code == 0
        return Standing(replace(_detached(process), ended=has_left), is_known=has_left)


def _kept(standing: Standing) -> Standing:
    process = _detached(standing.process)
    return replace(standing, process=process, issued=dict(standing.issued))


def _detached(process: Process) -> Process:
    """As if it had just been heard, at time 0."""
    return replace(process, node=Node(), heard_at=0.0)
