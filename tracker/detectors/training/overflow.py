"""Ranks that share an update must agree on whether to skip it, and on the loss scale."""

from collections.abc import Iterator
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.steps import number
from tracker.analysis.topology.inference import Topology
from tracker.detectors.base import TopologyDetector
from tracker.detectors.training.majority import camps, outvoted
from tracker.runners.probe.events import Event


class OverflowDisagreement(TopologyDetector):
    EVENTS = ("overflow", "step")

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._found: Finding | None = None
        self._times = 0
        # By step and rank, whether it overflowed, for steps that some rank has yet to finish.
        self._verdicts: dict[int, dict[int, bool]] = {}

    def see_event(self, process: Process, event: Event) -> None:
        verdict = event.get("found" if event["type"] == "overflow" else "overflow")
        if verdict is not None and process.rank is not None and self._found is None:
            self._verdicts.setdefault(event["step"], {})[process.rank] = verdict

    def see_step(self, step: AlignedStep) -> None:
        if not self._verdicts and self._found is None:
            return
        early = self._verdicts.pop(step.number, {})
        if not self.topology.intentions.copies_agree:
            return
        finished = {r: own.overflow for r, own in step.ranks.items() if own.overflow is not None}
        found = self._disagreement(step.number, early | finished)
        self._times += found is not None
        self._found = self._found or found or self._unequal_scales(step)

    def findings(self, now: float) -> Iterator[Finding]:
        if (found := self._found) is not None:
            if self._times > 1:
                again = f"They have disagreed at {phrases.count(self._times, 'step')} in all."
                found = replace(found, evidence=found.evidence | {"details": [again]})
            yield found
        elif self.topology.intentions.copies_agree and self._verdicts:
            step = min(self._verdicts)
            if found := self._disagreement(step, self._verdicts[step]):
                unfinished = {} if self.attempt.over else {"unfinished": True}
                yield replace(found, evidence=found.evidence | unfinished)

    def _disagreement(self, step: int, verdicts: dict[int, bool]) -> Finding | None:
        if len(set(verdicts.values())) < 2 or not self.topology.traffic.connected:
            return None
        overflowed, clean = (sorted(r for r in verdicts if verdicts[r] == v) for v in (True, False))
        summary = f"{phrases.ranks(overflowed)} overflowed at step {phrases.step(step)}"
        return Finding(
            kind=Kind.OVERFLOW_DISAGREEMENT,
            severity=Severity.ERROR,
            summary=f"{phrases.sentence(summary)}; {phrases.ranks(clean)} did not.",
            advice="All-reduce the overflow flag over every rank before deciding to skip.",
            step=step,
            ranks=tuple(overflowed),
            evidence={"overflowed": overflowed, "clean": clean},
        )

    def _unequal_scales(self, step: AlignedStep) -> Finding | None:
        scaled = {r: own.event for r, own in step.ranks.items() if "scale" in own.event}
        scales = {rank: number(event["scale"]) for rank, event in scaled.items()}
        if len(set(scales.values())) < 2 or not self.topology.traffic.connected:
            return None
        told = [f"{scale:g} on {phrases.ranks(ranks)}" for scale, ranks in camps(scales).items()]
        return Finding(
            kind=Kind.OVERFLOW_DISAGREEMENT,
            severity=Severity.ERROR,
            summary=f"The loss scale differs at step {phrases.step(step.number)}: "
            f"{phrases.listed(told)}. Gradients that pass between these ranks are unscaled by the "
            "wrong factor.",
            advice="Make, restore and update the scaler alike on every rank, and share the "
            "overflow flag before its update.",
            step=step.number,
            ranks=outvoted(scales),
            evidence={"scales": [[scale, ranks] for scale, ranks in camps(scales).items()]},
        )
