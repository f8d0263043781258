"""A rank that has an optimizer and computes gradients is meant to take steps."""

from collections.abc import Iterator

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import Attempt, Process
from tracker.detectors.base import Detector
from tracker.detectors.frozen_parameters import FROZEN_PARAMETERS, GRACE_STEPS, HELD_STEPS
from tracker.runners.probe.events import Event, UnsteppedEvent


class UnsteppedRanks(Detector):
    """It goes by the other ranks' steps, since any number of passes may be accumulated."""

    KINDS = (FROZEN_PARAMETERS,)
    EVENTS = (UnsteppedEvent,)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._events: dict[int, tuple[UnsteppedEvent, UnsteppedEvent]] = {}  # the first and last

    def see_event(self, process: Process, event: Event) -> None:
        if isinstance(event, UnsteppedEvent) and process.rank is not None:
            self._events[process.rank] = self._events.get(process.rank, [event])[0], event

    def findings(self, now: float) -> Iterator[Finding]:
        ranks = self.attempt.ranks
        self._events = {rank: own for rank, own in self._events.items() if not ranks[rank].steps}
        stuck = {
            rank: last
            for rank, (first, last) in sorted(self._events.items())
            if last is not first and last.digest == first.digest and last.parameters
        }
        steps = max(process.steps for process in ranks.values()) if stuck else 0
        if steps < (HELD_STEPS if self.attempt.over else GRACE_STEPS):
            return
        names = tuple(dict.fromkeys(name for last in stuck.values() for name in last.parameters))
        stepping = [rank for rank, process in ranks.items() if process.steps]
        yield Finding(
            kind=FROZEN_PARAMETERS.name,
            severity=Severity.ERROR,
            summary=f"The optimizer of {phrases.ranks(stuck)} has never stepped, while that of "
            f"{phrases.ranks(stepping)} has. So {phrases.listed(names)} "
            f"{'gets' if len(names) == 1 else 'get'} gradients there, to no effect.",
            advice="Call the optimizer's step on every rank, not only where the loss is computed.",
            step=1,
            ranks=tuple(stuck),
            parameters=names,
            evidence={"reason": "rank_unstepped"},
            key="rank_unstepped",
        )
