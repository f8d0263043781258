"""Replicas that get equal gradients must have equal optimizer state.

It counts only where an update finds the weights equal and the state not. State that differs because
the weights have diverged is part of `replica_desync`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.silence import is_silenced
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Ranks
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.optimizer_state import Onset, StateEvidence, StateReading
from tracker.analysis.topology.replicas import ReplicaGroup, partition
from tracker.detectors.base import FindingKind, TopologyDetector
from tracker.detectors.divergence import when_diverged, who_diverged

OPTIMIZER_DESYNC = FindingKind(
    "optimizer_desync",
    meaning="Replicas get equal gradients, but their optimizers' state differs.",
    remedy="Load, reset and clip alike on every rank, and resume from a checkpoint before it.",
    causes=("overflow_disagreement", "stale_checkpoint", "inexact_resume"),
    needs_all="steps",
)

# What compression or rounding has left over is each rank's own.
_PER_RANK = re.compile(r"err|resid|feedback|comp|kahan|local|rng|seed|noise|^ef?(_|$)", re.I)
# By `Onset.reason`: what went wrong, and the advice.
_REASONS = {
    "start": (
        "The ranks began with different state.",
        "Load the optimizer's state on every rank. Copy any master weights after the broadcast.",
    ),
    "gradients": (
        "The gradients differed at that step, and have matched since.",
        "Clip, scale and skip gradients the same way on every rank. Averaging the weights does not "
        "mend the state.",
    ),
    "outside": (
        "The gradients matched, so something other than the update changed it.",
        "Load, reset or replace the optimizer on all ranks alike. Seed any rounding in it alike.",
    ),
}


@dataclass(eq=False)
class _Track:
    """One key of the state of one replica group."""

    last_equal: int = 0
    changed_alike: bool = False  # an update has left it equal, so it is no shard
    onset: Onset | None = None  # while it differs
    sides: list[Ranks] = field(default_factory=list)
    despite_equal_weights: bool = False
    fault: "_Fault | None" = None


@dataclass(eq=False)
class _Fault:
    names: Sequence[str]  # of the parameter, or of those in a flat master
    key: str
    onset: Onset
    sides: list[Ranks]  # the largest first
    is_certain: bool
    resolved: bool = False


class OptimizerDesync(TopologyDetector):
    KINDS = (OPTIMIZER_DESYNC,)

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._evidence = StateEvidence(topology)
        self._tracks: dict[tuple[ReplicaGroup, str], _Track] = {}
        self._faults: dict[tuple[ReplicaGroup, str], _Fault] = {}  # the first of each track

    def see_step(self, step: AlignedStep) -> None:
        for reading in self._evidence.see(step):
            if not _PER_RANK.search(reading.key):
                self._compare(step, reading)

    def _compare(self, step: AlignedStep, reading: StateReading) -> None:
        if (track := self._tracks.get(place := (reading.group, reading.key))) is None:
            track = self._tracks[place] = _Track()
        if reading.is_equal:
            track.changed_alike |= reading.has_moved
            track.last_equal, track.onset, track.despite_equal_weights = step.number, None, False
            if track.fault:
                track.fault.resolved = True
            return
        if track.fault:
            track.fault.resolved = False
            return
        evidence, group = self._evidence, reading.group
        if track.onset is None:
            track.onset = evidence.onset(group, reading.key, track.last_equal)
            track.sides = self._sides(group, reading.digests)
            track.despite_equal_weights = track.onset.had_equal_weights
        if not track.despite_equal_weights:
            track.despite_equal_weights = evidence.has_equal_weights(group)
        # An optimizer that shards its work leaves the other ranks' part absent, idle or smaller.
        is_replica = track.changed_alike or (reading.is_whole and reading.has_moved)
        if is_replica and track.despite_equal_weights and evidence.is_updated_alike(group):
            parameter = self.topology.tensors[group.tensors[0]]
            names = parameter.flattens or [parameter.name]
            fault = _Fault(names, reading.key, track.onset, track.sides, track.changed_alike)
            track.fault = self._faults[place] = fault

    def _sides(self, group: ReplicaGroup, digests: NDArray[np.uint32]) -> list[Ranks]:
        ranks = self.topology.tensors.ranks
        return [tuple(ranks[t] for t in part) for part in partition(group.tensors, digests)]

    def findings(self, now: float) -> Iterator[Finding]:
        run, kind = self.attempt.run, OPTIMIZER_DESYNC.name
        faults = [
            one
            for one in self._faults.values()
            if not all(is_silenced(run, kind, name) for name in one.names)
        ]
        if faults:
            yield _finding(sorted(faults, key=lambda fault: fault.onset.step))


def _finding(faults: list[_Fault]) -> Finding:
    onset = faults[0].onset
    ranks, who = who_diverged(fault.sides for fault in faults if fault.onset.step == onset.step)
    names = tuple(dict.fromkeys(name for fault in faults for name in fault.names))
    keys = list(dict.fromkeys(fault.key for fault in faults))
    cause, advice = _REASONS[onset.reason]
    resolved = all(fault.resolved for fault in faults)
    outcome = "They have since become equal again." if resolved else "So their updates differ."
    return Finding(
        kind=OPTIMIZER_DESYNC.name,
        severity=Severity.ERROR if any(fault.is_certain for fault in faults) else Severity.WARNING,
        summary=f"The optimizers {who} {when_diverged(onset.step, onset.last_equal)}: "
        f"{phrases.listed(keys)} of {phrases.listed(names)}. {cause}",
        advice=advice,
        step=onset.step,
        ranks=ranks,
        parameters=names,
        evidence={
            "reason": onset.reason,
            "keys": keys,
            "groups": [list(side) for side in faults[0].sides[:8]],
            "details": [f"An update found their weights equal and their state not. {outcome}"],
        },
        resolved=resolved,
    )
