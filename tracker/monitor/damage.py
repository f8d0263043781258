"""Keeps damage to a log from raising an alarm: what is missing can look like a fault."""

import math
from dataclasses import dataclass, replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import Process
from tracker.analysis.steps import Step
from tracker.detectors.catalogue import KINDS


@dataclass
class _Hole:
    rank: int
    after: int  # the last step before it, or -1
    before: float = math.inf  # the first one after it

    def could_cause(self, finding: Finding) -> bool:
        needs_all = KINDS[finding.kind].needs_all
        if needs_all == "events":
            return finding.step is None or self.after <= finding.step
        if needs_all is None or self.before == self.after + 1:
            return False
        is_uncertain = finding.severity is Severity.WARNING
        return is_uncertain or self.after < (finding.step or 0) <= self.before


class Damage:
    """Where the logs of one attempt's ranks are damaged."""

    def __init__(self) -> None:
        self._holes: list[_Hole] = []
        self._open: dict[int, _Hole] = {}  # by rank: those that no step has followed yet

    def see(self, process: Process) -> None:
        if process.rank is not None and process.rank not in self._open:
            hole = _Hole(process.rank, process.steps if process.last_step else -1)
            self._open[process.rank] = hole
            self._holes.append(hole)

    def see_step(self, step: Step) -> None:
        if self._open and (hole := self._open.pop(step.rank, None)):
            hole.before = step.number

    def downgrade(self, finding: Finding) -> Finding:
        """Makes it an `info` if the damage could have caused it."""
        hole = next((hole for hole in self._holes if hole.could_cause(finding)), None)
        if hole is None or not finding.is_alarm:
            return finding
        where = f"after step {phrases.step(hole.after)}" if hole.after > 0 else "near its start"
        doubt = f"This is not certain: the log of rank {hole.rank} is damaged {where}."
        return replace(finding, severity=Severity.INFO, summary=f"{finding.summary} {doubt}")
