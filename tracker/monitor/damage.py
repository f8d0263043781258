"""Keeps damage to a log from raising an alarm: what is missing can look like a fault."""

import math
from dataclasses import dataclass, replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import Process

# The first rest on all of a rank's calls or saves, and the others on an unbroken row of steps.
_OF_EVENTS = (Kind.COLLECTIVE_MISMATCH, Kind.STALE_CHECKPOINT, Kind.INCOMPLETE_CHECKPOINT)
_OF_STEPS = (Kind.REPLICA_DESYNC, Kind.TIED_WEIGHT_DESYNC, Kind.FROZEN_PARAMETERS)


@dataclass
class _Hole:
    rank: int
    after: int  # the last step before it, or -1
    before: float = math.inf  # the first one after it

    def could_cause(self, finding: Finding) -> bool:
        if finding.kind in _OF_EVENTS:
            return finding.step is None or self.after <= finding.step
        if finding.kind not in _OF_STEPS or self.before == self.after + 1:
            return False
        is_suspicion = finding.severity is Severity.WARNING
        return is_suspicion or self.after < (finding.step or 0) <= self.before


class Damage:
    """Where the logs of one attempt's ranks are damaged."""

    def __init__(self) -> None:
        self._holes: list[_Hole] = []
        self.open: dict[int, _Hole] = {}  # by rank: those that no step has followed yet

    def see(self, process: Process) -> None:
        if process.rank is not None and process.rank not in self.open:
            hole = _Hole(process.rank, process.steps if process.last_step else -1)
            self.open[process.rank] = hole
            self._holes.append(hole)

    def close(self, rank: int, step: int) -> None:
        if hole := self.open.pop(rank, None):
            hole.before = step

    def weighed(self, finding: Finding) -> Finding:
        hole = next((hole for hole in self._holes if hole.could_cause(finding)), None)
        if hole is None or not finding.is_alarm:
            return finding
        where = f"after step {phrases.step(hole.after)}" if hole.after > 0 else "near its start"
        doubt = f"This is not certain: the log of rank {hole.rank} is damaged {where}."
        return replace(finding, severity=Severity.INFO, summary=f"{finding.summary} {doubt}")
