"""Weights that are tied, such as an embedding and the output layer, must stay equal."""

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.analysis.topology.replicas import Basis, Split
from tracker.detectors.base import FindingKind
from tracker.detectors.drift import CAUSES, Drift, DriftDetector

TIED_WEIGHT_DESYNC = FindingKind(
    "tied_weight_desync",
    meaning="Two parameters that were tied are now trained separately.",
    remedy="Tie them again after moving, loading or wrapping the model. Across pipeline stages, "
    "all-reduce their gradients.",
    causes=(*CAUSES, "replica_desync"),
    needs_all="steps",
)


class TiedWeightDesync(DriftDetector):
    KINDS = (TIED_WEIGHT_DESYNC,)
    OF_TIES = True

    def select(self, splits: list[Split]) -> list[Split]:
        # A rank that diverges from its replicas breaks its tie too, which is no second fault.
        known = {(one.rank, one.name) for s in splits if not s.tie for one in s.replicas}
        ties = super().select(splits)
        return [s for s in ties if known.isdisjoint((one.rank, one.name) for one in s.replicas)]

    def describe(self, drift: Drift, suspicion: str = "") -> Finding:
        holders: dict[str, set[int]] = {}
        for replica in (replica for split in drift.splits for replica in split.replicas):
            holders.setdefault(replica.name, set()).add(replica.rank)
        names = [f"{name} on {phrases.ranks(ranks)}" for name, ranks in holders.items()]
        was = "were one tensor" if drift.basis is Basis.TIED else "were equal"
        summary = f"{phrases.listed(names, 4)} {was}, but diverged {drift.when}."
        if drift.reason == "gradients":
            summary += " Each got its own gradient."
        if suspicion:
            summary += f" {suspicion}"
        advice = "Tie them again after the model has been moved, loaded or wrapped."
        if len({frozenset(ranks) for ranks in holders.values()}) > 1:
            advice = "Give them the same values, and all-reduce their gradients before each update."
        return self.finding(drift, summary, advice)
