"""Ranks that share an update must agree on whether to skip it, and on the loss scale."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.majority import outliers, ranks_by_value
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.topology.inference import Topology
from tracker.detectors.base import FindingKind, TopologyDetector
from tracker.runners.probe.events import Event, OverflowEvent, StepEvent

OVERFLOW_DISAGREEMENT = FindingKind(
    "overflow_disagreement",
    meaning="Some ranks skipped an update for a gradient overflow and others did not, or their "
    "loss scales differ.",
    remedy="All-reduce the overflow flag over every rank before deciding to skip.",
)


class OverflowDisagreement(TopologyDetector):
    KINDS = (OVERFLOW_DISAGREEMENT,)
    EVENTS = (OverflowEvent, StepEvent)

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._found: Finding | None = None
        self._times = 0
        # By step and rank, whether it overflowed, for steps that some rank has yet to finish.
        self._flags: dict[int, dict[int, bool]] = {}

    def see_event(self, process: Process, event: Event) -> None:
        assert isinstance(event, (OverflowEvent, StepEvent))
        overflowed = event.found if isinstance(event, OverflowEvent) else event.overflow
        if overflowed is not None and process.rank is not None and self._found is None:
            self._flags.setdefault(event.step, {})[process.rank] = overflowed

    def see_step(self, step: AlignedStep) -> None:
        if not self._flags and self._found is None:
            return
        early = self._flags.pop(step.number, {})
        if not self.topology.replicas_should_match:
            return
        finished = {r: own.overflow for r, own in step.ranks.items() if own.overflow is not None}
        found = self._disagreement(step.number, early | finished)
        self._times += found is not None
        self._found = self._found or found or self._unequal_scales(step)

    def findings(self, now: float) -> Iterator[Finding]:
        if (found := self._found) is not None:
            if self._times > 1:
                again = f"They have disagreed at {phrases.count(self._times, 'step')} so far."
                found = replace(found, evidence=found.evidence | {"details": [again]})
            yield found
        elif self.topology.replicas_should_match and self._flags:
            step = min(self._flags)
            if found := self._disagreement(step, self._flags[step]):
                unfinished = {} if self.attempt.over else {"unfinished": True}
                yield replace(found, evidence=found.evidence | unfinished)

    def _disagreement(self, step: int, flags: dict[int, bool]) -> Finding | None:
        if len(set(flags.values())) < 2 or not self.topology.traffic.connected:
            return None
        overflowed, clean = (sorted(r for r in flags if flags[r] == v) for v in (True, False))
        summary = f"{phrases.ranks(overflowed)} overflowed at step {phrases.step(step)}"
        return Finding(
            kind=OVERFLOW_DISAGREEMENT.name,
            severity=Severity.ERROR,
            summary=f"{phrases.sentence(summary)}; {phrases.ranks(clean)} did not.",
            advice=OVERFLOW_DISAGREEMENT.remedy,
            step=step,
            ranks=tuple(overflowed),
            evidence={"overflowed": overflowed, "clean": clean},
        )

    def _unequal_scales(self, step: AlignedStep) -> Finding | None:
        # NaN is unequal to itself, so it groups only as one object.
        scales = {
            rank: math.nan if math.isnan(scale) else scale
            for rank, own in step.ranks.items()
            if (scale := own.event.scale) is not None
        }
        if len(set(scales.values())) < 2 or not self.topology.traffic.connected:
            return None
        groups = ranks_by_value(scales).items()
        values = phrases.listed([f"{scale:g} on {phrases.ranks(ranks)}" for scale, ranks in groups])
        return Finding(
            kind=OVERFLOW_DISAGREEMENT.name,
            severity=Severity.ERROR,
            summary=f"The loss scale differs between ranks at step {phrases.step(step.number)}: "
            f"{values}. Gradients that pass between them are unscaled by the wrong factor.",
            advice="Create, restore and update the scaler the same way on every rank, and "
            "all-reduce the overflow flag before its update.",
            step=step.number,
            ranks=outliers(scales),
            evidence={"scales": [[scale, ranks] for scale, ranks in groups]},
        )
