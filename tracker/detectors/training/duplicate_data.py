"""Data-parallel ranks must train on different batches."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from tracker import phrases
from tracker.detectors.state import AlignedStep, Attempt
from tracker.detectors.topology.inference import Topology, TopologyDetector
from tracker.detectors.topology.peers import data_peers
from tracker.detectors.training.majority import camps
from tracker.findings import Finding, Kind, Severity
from tracker.logs.reader import Event
from tracker.runners.probe.marks import REAL

DIFFERENT_BATCHES = 3  # in a row; a benchmark gives every rank one fixed batch


@dataclass
class _Streak:
    first: int
    batches: set[Hashable] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)
    has_loader: bool = False


class DuplicateData(TopologyDetector):
    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._streak: _Streak | None = None
        self._peers: tuple[object, list[tuple[int, ...]]] = (None, [])

    @property
    def _is_found(self) -> bool:
        return self._streak is not None and len(self._streak.batches) >= DIFFERENT_BATCHES

    def see_step(self, step: AlignedStep) -> None:
        if self._is_found or len(step.ranks) < 2:
            return
        signs = {r: sign for r, own in step.ranks.items() if (sign := _sign(own.event)) is not None}
        alike: dict[Hashable, list[int]] = {}
        if len(set(signs.values())) < len(signs):
            for peers in self._data_peers():
                for sign, ranks in camps({r: signs[r] for r in peers if r in signs}).items():
                    if len(ranks) > 1:
                        alike.setdefault(sign, []).extend(ranks)
        if not alike:
            # A step that shows nothing of its data, as a skipped one may, ends no streak.
            self._streak = None if signs else self._streak
            return
        streak = self._streak = self._streak or _Streak(step.number)
        first = step.ranks[next(iter(alike.values()))[0]].event
        # Equal losses alone may begin a streak, and do not prove one.
        if batch := first.get("inputs") or first.get("batch") or first.get("own_gradient"):
            streak.batches.add(batch)
        streak.ranks.update(rank for ranks in alike.values() for rank in ranks)
        streak.has_loader |= "batch" in first

    def _data_peers(self) -> list[tuple[int, ...]]:
        topology = self.topology
        version = topology.version, topology.traffic.version
        if self._peers[0] != version:
            self._peers = version, data_peers(topology)
        return self._peers[1]

    def findings(self, now: float) -> Iterator[Finding]:
        if (streak := self._streak) is None or not self._is_found:
            return
        yield Finding(
            kind=Kind.DUPLICATE_DATA,
            severity=Severity.WARNING,
            summary=f"Data-parallel {phrases.ranks(streak.ranks)} have trained on the same batches "
            f"since step {streak.first}, so they repeat each other's work.",
            advice="Give the DataLoader a DistributedSampler, or split its stream by rank."
            if streak.has_loader
            else "Slice each batch by rank, or seed its sampling with the data-parallel rank.",
            step=streak.first,
            ranks=tuple(sorted(streak.ranks)),
            evidence={"data_loader": streak.has_loader},
        )


def _sign(event: Event) -> Hashable:
    """A value that two ranks share only if they trained on the same data; None if there is none."""
    inputs, batch, loss = event.get("inputs"), event.get("batch"), event.get("loss")
    if inputs and batch:
        return inputs, batch
    if isinstance(loss, str) or event.get("overflow"):
        return None
    # A loss that is gathered over the ranks is equal on all; the rank's own gradient is not.
    gradient = event.get("own_gradient", REAL)
    if gradient < REAL or not (loss or inputs):
        return None
    return inputs, batch, loss, gradient
