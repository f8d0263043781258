"""Copies of a parameter must stay equal to the bit, and so must weights that are tied."""

from collections.abc import Iterator
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.divergence import Divergence
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.silence import is_silenced
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.topology.bonds import Basis, Split
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.suspicions import Suspicion
from tracker.detectors.base import TopologyDetector
from tracker.detectors.training.drifts import Drift
from tracker.detectors.training.precursors import Precursors
from tracker.runners.probe.events import Event

_MOST_DRIFTS = 16
# By reason: what the record shows, and the advice.
_REASONS = {
    "start": (
        "They were different from the start.",
        "Build the model from one seed on every rank, or broadcast it, and load any checkpoint on "
        "every rank.",
    ),
    "outside": (
        "The weights were changed outside the optimizer.",
        "Make every load, cast, clamp and re-initialisation on every rank alike, or broadcast "
        "afterwards.",
    ),
    "skipped": (
        "Only some of them skipped the update.",
        "Skip an update on every rank or on none.",
    ),
    "gradients": (
        "Their gradients differed at the update: either not reduced, or changed afterwards.",
        "All-reduce these gradients over all their replicas before the update, and clip them alike "
        "on every rank.",
    ),
    "update": (
        "Their gradients were equal and their updates were not.",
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
    "and clip these gradients alike on every rank."
)
_NEVER_JOINED = (
    "Wrap the model in DistributedDataParallel, or broadcast its weights and all-reduce its "
    "gradients."
)
_IF_MEANT = "If they are meant to differ, say so with --shards."


class Desync(TopologyDetector):
    EVENTS = ("saved",)

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._precursors, self._version = Precursors(), topology.version
        self._replicas: list[Drift] = []
        self._ties: list[Drift] = []
        self._suspected: tuple[list[Suspicion], list[tuple[Drift, Suspicion]]] = ([], [])

    def see_event(self, process: Process, event: Event) -> None:
        if process.rank is not None:
            self._precursors.see_save(event["step"], event["path"])

    def see_step(self, step: AlignedStep) -> None:
        self._precursors.see_step(step)
        if self._version == self.topology.version:
            return
        self._version = self.topology.version
        for drift in (*self._replicas, *self._ties):
            drift.settle()
        bound = (split for split in self.topology.splits if split.basis is not Basis.CANDIDATE)
        splits = [split for split in bound if not self._is_silenced(split)]
        replicas = [split for split in splits if not split.tie]
        self._add(self._replicas, replicas)
        # A rank that leaves its replicas breaks its tie too, which is no second fault.
        left = {(copy.rank, copy.name) for split in replicas for copy in split.copies}
        ties = [split for split in splits if split.tie]
        own = [s for s in ties if left.isdisjoint((copy.rank, copy.name) for copy in s.copies)]
        self._add(self._ties, own)

    def _is_silenced(self, split: Split) -> bool:
        kind = Kind.TIED_WEIGHT_DESYNC if split.tie else Kind.REPLICA_DESYNC
        return all(is_silenced(self.attempt.run, kind, equal[0].name) for equal in split.classes)

    def _add(self, drifts: list[Drift], splits: list[Split]) -> None:
        """A split is part of an earlier drift unless it shows that other ranks have left."""
        new = []
        for split in splits:
            ranks = split.ranks
            earlier = (d for d in drifts if d.step <= split.step and not ranks.isdisjoint(d.ranks))
            if drift := next(earlier, drifts[-1] if len(drifts) >= _MOST_DRIFTS else None):
                drift.add(split)
            else:
                new.append(split)
        for step in sorted({split.step for split in new}):
            together = [split for split in new if split.step == step]
            involved = {copy.rank for split in together for copy in split.copies}
            exact = step and all(split.exact for split in together)
            deeds = self._precursors.recent(involved) if exact else {}
            drifts.append(Drift(together, deeds, self._precursors.last_save(together[0].after)))

    def findings(self, now: float) -> Iterator[Finding]:
        replicas, ties = list(self._replicas), list(self._ties)
        for drift, suspicion in self._suspected_drifts():
            known = ties if suspicion.split.tie else replicas
            # A doubt adds no second finding to a certain drift that began no later.
            for index, other in enumerate(known):
                if other.step <= drift.step and other.severity is not drift.severity:
                    known[index] = other.including(drift)
                    break
            else:
                yield self._suspected_finding(drift, suspicion)
        yield from map(self._replica_finding, replicas)
        yield from map(self._tie_finding, ties)
        if not self._replicas:
            yield from self._unseen()

    def _suspected_drifts(self) -> list[tuple[Drift, Suspicion]]:
        upheld = self.topology.suspicions.upheld()
        if upheld != self._suspected[0]:
            drifts, heard = [], [one for one in upheld if not self._is_silenced(one.split)]
            for tie in (False, True):
                if own := [suspicion for suspicion in heard if suspicion.split.tie == tie]:
                    splits = [suspicion.split for suspicion in own]
                    drift = Drift([split for split in splits if split.step == splits[0].step])
                    for split in splits:
                        if split.step != drift.step:
                            drift.add(split)
                    drifts.append((drift, own[0]))
            self._suspected = upheld, drifts
        return self._suspected[1]

    def _suspected_finding(self, drift: Drift, suspicion: Suspicion) -> Finding:
        found = self._tie_finding(drift) if suspicion.split.tie else self._replica_finding(drift)
        summary, advice = f"{found.summary} {suspicion.reason}", found.advice
        if drift.basis is Basis.SAME_MODEL:
            steps = phrases.count(self.topology.step, "step")
            summary = (
                f"{suspicion.reason}, but have exchanged no weights or gradients in {steps}. They "
                "began with different weights, and each trains a model of its own."
            )
            advice = _NEVER_JOINED
        return replace(found, summary=summary, advice=f"{advice} {_IF_MEANT}", key="suspected")

    def _replica_finding(self, drift: Drift) -> Finding:
        names, (reason, advice) = phrases.listed(drift.parameters), _REASONS[drift.reason]
        if drift.reason == "gradients" and drift.basis is Basis.DDP:
            advice = _GRADIENTS_UNDER_DDP
        who = f"{phrases.ranks(drift.culprits or drift.involved)} diverged"
        if drift.culprits:
            who += f" from {phrases.ranks(drift.involved - drift.culprits)}"
        severity = drift.severity
        if drift.involved <= self.topology.intentions.averaging and drift.reason == "gradients":
            severity = Severity.INFO
            reason = "The script makes their weights equal between steps, as local SGD does."
            advice = f"Nothing, if that is meant. Otherwise: {advice}"
        summary = f"{phrases.sentence(who)} {drift.when}, in {names}. {reason}".strip()
        return self._finding(Kind.REPLICA_DESYNC, severity, drift, summary, advice)

    def _tie_finding(self, drift: Drift) -> Finding:
        return self._finding(Kind.TIED_WEIGHT_DESYNC, drift.severity, drift, *_tie_text(drift))

    def _finding(
        self, kind: Kind, severity: Severity, drift: Drift, summary: str, advice: str
    ) -> Finding:
        return Finding(
            kind=kind,
            severity=severity,
            summary=summary,
            advice=advice,
            step=drift.step,
            ranks=drift.ranks,
            parameters=(*drift.parameters, *drift.later),
            evidence=drift.evidence(self.topology.frames),
            key=str(drift.step),
            resolved=drift.resolved,
        )

    def _unseen(self) -> Iterator[Finding]:
        """Whole digests have parted, and no step since has had each parameter's."""
        bonds = self.topology.bonds.values()
        if self.topology.parted_unseen and all(bond.is_certain for bond in bonds):
            ranks, (_, step) = min(self.topology.parted_unseen.items(), key=lambda item: item[1][1])
            yield Finding(
                kind=Kind.REPLICA_DESYNC,
                severity=Severity.ERROR,
                summary=f"{phrases.sentence(phrases.ranks(ranks))} diverged by step "
                f"{phrases.step(step)}. A budget has thinned the record, so the parameters are "
                "not yet known.",
                advice=_REASONS["unknown"][1],
                step=step,
                ranks=ranks,
                evidence={"differing": [vars(Divergence(list(ranks), "", [], step, None))]},
                key=str(step),
            )


def _tie_text(drift: Drift) -> tuple[str, str]:
    """The summary and the advice."""
    holders: dict[str, set[int]] = {}
    for copy in (copy for split in drift.splits for copy in split.copies):
        holders.setdefault(copy.name, set()).add(copy.rank)
    places = phrases.listed([f"{name} on {phrases.ranks(on)}" for name, on in holders.items()], 4)
    was = "were one tensor" if drift.splits[0].basis is Basis.TIED else "were equal"
    reason = " Each got a gradient of its own." if drift.reason == "gradients" else ""
    if len(drift.involved) > 1 and len({frozenset(ranks) for ranks in holders.values()}) > 1:
        advice = (
            "Give the copies the same values, and all-reduce their gradients before each update."
        )
    else:
        advice = "Tie them again after the model has been moved, loaded or wrapped."
    return f"{places} {was}, and diverged {drift.when}.{reason}", advice
