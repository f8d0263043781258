"""Replicas of a parameter must stay equal to the bit."""

from collections.abc import Iterator
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.findings import Divergence, Finding, Severity
from tracker.analysis.majority import group_by
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Ranks
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.replicas import Basis, ModelSplit
from tracker.detectors.base import FindingKind
from tracker.detectors.divergence import when_diverged, who_diverged
from tracker.detectors.drift import CAUSES, MAX_DRIFTS, Drift, DriftDetector

REPLICA_DESYNC = FindingKind(
    "replica_desync",
    meaning="Weights that should be identical on several ranks are not.",
    remedy="Find what only some ranks did at that step, and resume from a checkpoint before it.",
    causes=CAUSES,
    needs_all="steps",
)

_WHY_EQUAL = {
    Basis.USER: "--copies says that they should be identical.",
    Basis.DDP: "DDP should keep them identical.",
    Basis.MESH: "They are replicated on the device mesh, so they should be identical.",
    Basis.TIED: "They were one tensor when the model was built.",
    Basis.OBSERVED: "Earlier updates kept them identical.",
    Basis.GRADIENTS: "They get identical gradients, so they are replicas.",
    Basis.PRESUMED: "They are not sharded on the device mesh, so they are probably replicas.",
}
# By `Drift.reason`: what went wrong, and the advice.
_REASONS = {
    "start": (
        "They were different from the start.",
        "Build the model from the same seed on every rank, or broadcast it. Load any checkpoint on "
        "every rank.",
    ),
    "outside": (
        "Something other than the optimizer changed them.",
        "Do every load, cast, clamp and re-initialisation on all ranks, or broadcast the weights "
        "afterwards.",
    ),
    "skipped": (
        "Only some of these ranks skipped the update.",
        "Skip an update on every rank or on none.",
    ),
    "gradients": (
        "The gradients differed, so they were not all-reduced, or were changed afterwards.",
        "All-reduce these gradients over all their replicas before the update, and clip them the "
        "same way on every rank.",
    ),
    "update": (
        "The gradients matched, so the optimizer step differs {where}.",
        "Compare the optimizer's settings and state between the ranks, and look for code that "
        "writes to the weights on some ranks only. If there is none, test that rank's hardware.",
    ),
    "unknown": (
        "",
        "Look for code that changes these weights, or their gradients, on some ranks only.",
    ),
}
_GRADIENTS_UNDER_DDP = (
    "Call the DDP wrapper rather than its module, leave no_sync before the last backward pass, "
    "and clip these gradients the same way on every rank."
)
_MASTERS_COPIED_EARLY = (
    "Copy the master weights after the model has been loaded and broadcast, as DDP does when it "
    "wraps it."
)
_NEVER_SYNCHRONISED = (
    "Wrap the model in DistributedDataParallel, or broadcast its weights and all-reduce its "
    "gradients."
)


class ReplicaDesync(DriftDetector):
    KINDS = (REPLICA_DESYNC,)
    OF_TIES = False

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._unnamed: list[ModelSplit] = []  # that no step with detail has shown

    def see_step(self, step: AlignedStep) -> None:
        super().see_step(step)
        waiting = self.topology.diverged_without_detail
        if not (waiting or self._unnamed):
            return
        self._unnamed = [
            one for one in self._unnamed if one.equal_again_at or one in waiting.values()
        ]
        for ranks, split in waiting.items():
            if split.step == step.number and self._is_news(ranks, split):
                self._unnamed.append(split)

    def _is_news(self, ranks: Ranks, split: ModelSplit) -> bool:
        """As for a `Split`: it takes other ranks than an earlier one, and replicas beyond doubt."""
        earlier = {rank for drift in self.drifts for rank in drift.ranks}
        earlier.update(rank for one in self._unnamed if one.equal_again_at for rank in one.ranks)
        if len(self._unnamed) >= MAX_DRIFTS or not earlier.isdisjoint(split.ranks):
            return False
        rank_of = self.topology.tensors.ranks.__getitem__
        doubtful = (one for one in self.topology.groups.values() if not one.basis.is_certain)
        return all(tuple(map(rank_of, group.tensors)) != ranks for group in doubtful)

    def findings(self, now: float) -> Iterator[Finding]:
        yield from super().findings(now)
        taken = {drift.step for drift in self.drifts}
        for step, splits in group_by(self._unnamed, lambda split: split.step).items():
            if step not in taken:
                yield self._without_detail(step, splits)

    def describe(self, drift: Drift, suspicion: str = "") -> Finding:
        severity, (cause, advice) = drift.severity, _REASONS[drift.reason]
        if drift.reason == "gradients" and drift.basis is Basis.DDP:
            advice = _GRADIENTS_UNDER_DDP
        if drift.reason == "start" and drift.is_of_masters:
            advice = _MASTERS_COPIED_EARLY
        if drift.reason == "gradients" and drift.involved <= self.topology.intended.averaged_ranks:
            severity, advice = Severity.INFO, f"Nothing, if that is intended. Otherwise: {advice}"
            cause = "The script makes them equal again between steps, as local SGD does."
        where = f"on {phrases.ranks(drift.culprits)}" if drift.culprits else "between the ranks"
        sentences = (
            f"{_who_diverged(drift)} {drift.when}: {phrases.listed(drift.parameters)}.",
            suspicion or _WHY_EQUAL[drift.basis],
            cause.format(where=where),
        )
        summary = " ".join(filter(None, sentences))
        if drift.basis is Basis.SAME_MODEL:
            steps, advice = phrases.count(self.topology.step, "step"), _NEVER_SYNCHRONISED
            summary = (
                f"{suspicion}, but have exchanged no weights or gradients in {steps}. They "
                "began with different weights, and each trains a model of its own."
            )
        return replace(self.finding(drift, summary, advice), severity=severity)

    def _without_detail(self, step: int, splits: list[ModelSplit]) -> Finding:
        """The models' digests have diverged, and no step has had each parameter's meanwhile."""
        involved = {rank for split in splits for side in split.sides for rank in side}
        ranks, who = who_diverged(split.sides for split in splits)
        ends = [split.equal_again_at for split in splits if split.equal_again_at]
        end = max(ends) if len(ends) == len(splits) else None
        summary = (
            f"The weights on {phrases.ranks(involved)} diverged by step {phrases.step(step)}. "
            "Under the budget only some steps record each parameter, so it is not yet known which."
        )
        if end is not None:
            summary = (
                f"The weights {who} {when_diverged(step, splits[0].last_equal_step)}, and were "
                f"equal again at step {phrases.step(end)}. No step in between recorded each "
                "parameter."
            )
        is_averaged = involved <= self.topology.intended.averaged_ranks
        differing = Divergence(list(ranks), "", [], step, end and end - 1)
        return Finding(
            kind=REPLICA_DESYNC.name,
            severity=Severity.INFO if is_averaged else Severity.ERROR,
            summary=summary,
            advice=_REASONS["unknown"][1],
            step=step,
            ranks=ranks,
            evidence={"differing": [vars(differing)], "awaits_detail": end is None},
            key=str(step),
            resolved=end is not None,
        )


def _who_diverged(drift: Drift) -> str:
    weights = "master weights" if drift.is_of_masters else "weights"
    if not drift.culprits:
        return f"The {weights} on {phrases.ranks(drift.involved)} diverged from each other"
    who, rest = phrases.ranks(drift.culprits), phrases.ranks(drift.involved - drift.culprits)
    whose = f"{who}'s {weights}" if len(drift.culprits) == 1 else f"the {weights} on {who}"
    return f"{phrases.sentence(whose)} diverged from {rest}"
