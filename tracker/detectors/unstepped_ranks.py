"""A rank that has an optimizer and computes gradients is meant to take steps."""

from collections.abc import Iterator

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import Attempt, Process
from tracker.detectors.base import Detector
from tracker.detectors.frozen_parameters import FROZEN_PARAMETERS, GRACE_STEPS, HELD_STEPS
from tracker.runners.probe.events import Event, UnsteppedEvent

MIN_PASSES = 32  # of a job in which no rank has stepped: a trial may end within one accumulation


class UnsteppedRanks(Detector):
    """It waits for others' steps or the job's end, since any number of passes may accumulate."""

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
        if not stuck:
            return
        if stepping := [rank for rank, process in ranks.items() if process.steps]:
            steps = max(ranks[rank].steps for rank in stepping)
            is_due = steps >= (HELD_STEPS if self.attempt.over else GRACE_STEPS)
            what = (
                f"The optimizer of {phrases.ranks(stuck)} has never stepped, while that of "
                f"{phrases.ranks(stepping)} has."
            )
            advice = "Call the optimizer's step on every rank, not only where the loss is computed."
        else:
            passes = max(last.passes for last in stuck.values())
            is_due = passes >= MIN_PASSES and self._has_finished()
            what = (
                f"The job ran at least {passes:,} backward passes, and no optimizer ever stepped."
            )
            advice = "Call the optimizer's step, and check the condition that it stands under."
        if not is_due:
            return
        names = tuple(dict.fromkeys(name for last in stuck.values() for name in last.parameters))
        yield Finding(
            kind=FROZEN_PARAMETERS.name,
            severity=Severity.ERROR if stepping else Severity.WARNING,
            summary=f"{what} So {phrases.listed(names)} {'gets' if len(names) == 1 else 'get'} "
            f"gradients{' there' if stepping else ''}, to no effect.",
            advice=advice,
            step=1,
            ranks=tuple(stuck),
            parameters=names,
            evidence={"reason": "rank_unstepped"},
            key="rank_unstepped",
        )

    def _has_finished(self) -> bool:
        return self.attempt.over and not any(one.exit_code for one in self.attempt.ranks.values())
