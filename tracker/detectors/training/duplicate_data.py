"""Data-parallel ranks must train on different batches, or on samples of their own from one."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.peers import data_peers
from tracker.detectors.base import TopologyDetector
from tracker.detectors.training.majority import camps
from tracker.runners.probe.events import Event
from tracker.runners.probe.gradient_marks import REAL

DIFFERENT_BATCHES = 3  # in a row; a benchmark gives every rank one fixed batch
# Where only the losses can tell dropout from samples of each rank's own:
TELLING_STEPS, MAX_TELLING_STEPS = 8, 32
NOISE = 0.25  # the squared difference between ranks, as a share of that between batches


@dataclass
class _Streak:
    """Steps in a row at which some ranks were given the same batch."""

    first: int
    batches: set[Hashable] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)
    has_loader: bool = False
    steps: int = 0
    same: int = 0  # steps at which they are seen to have done the same with it
    own: int = 0  # and not to have
    last_loss: float | None = None
    # Sums of squared differences of the loss.
    between_ranks: float = 0.0
    between_steps: float = 0.0

    def add(self, a: Event, b: Event) -> None:
        """The steps of two such ranks."""
        self.steps += 1
        # Equal losses alone may begin a streak, and do not prove one.
        if batch := a.get("inputs") or a.get("batch") or a.get("own_gradient"):
            self.batches.add(batch)
        self.has_loader |= "batch" in a
        same = _is_same_work(a, b)
        self.same, self.own = self.same + (same is True), self.own + (same is False)
        ours, theirs = a.get("loss"), b.get("loss")
        if isinstance(ours, float) and isinstance(theirs, float):
            if self.last_loss is not None:
                self.between_ranks += (ours - theirs) * (ours - theirs)
                self.between_steps += (ours - self.last_loss) * (ours - self.last_loss)
            self.last_loss = ours

    def repeats_work(self, fewest_steps: int) -> bool:
        if len(self.batches) < DIFFERENT_BATCHES or self.own:
            return False
        is_noise = 0 < self.between_ranks < NOISE * self.between_steps
        return self.same >= DIFFERENT_BATCHES or (is_noise and self.steps >= fewest_steps)


class DuplicateData(TopologyDetector):
    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._streak: _Streak | None = None
        self._peers: tuple[object, list[tuple[int, ...]]] = (None, [])
        self._is_found = False
        self._is_meant = False  # as where ranks sample their own completions of shared prompts

    def see_step(self, step: AlignedStep) -> None:
        if self._is_found or self._is_meant or len(step.ranks) < 2:
            return
        signs = {r: sign for r, own in step.ranks.items() if (sign := _sign(own.event)) is not None}
        alike: list[list[int]] = []
        if len(set(signs.values())) < len(signs):
            for peers in self._data_peers():
                sides = camps({rank: signs[rank] for rank in peers if rank in signs}).values()
                alike += [ranks for ranks in sides if len(ranks) > 1]
        if not alike:
            # A step that shows nothing of its data, as a skipped one may, ends no streak.
            self._streak = None if signs else self._streak
            return
        streak = self._streak = self._streak or _Streak(step.number)
        pairs = ([step.ranks[rank].event for rank in ranks[:2]] for ranks in alike)
        # Of a pipeline's stages, only the last has a loss and labels.
        streak.add(*max(pairs, key=lambda pair: "loss" in pair[0]))
        streak.ranks.update(rank for ranks in alike for rank in ranks)
        self._is_found = streak.repeats_work(TELLING_STEPS)
        if not self._is_found and len(streak.batches) >= DIFFERENT_BATCHES:
            self._is_meant = bool(streak.own) or streak.steps >= MAX_TELLING_STEPS

    def _data_peers(self) -> list[tuple[int, ...]]:
        topology = self.topology
        version = topology.version, topology.traffic.version
        if self._peers[0] != version:
            self._peers = version, data_peers(topology)
        return self._peers[1]

    def findings(self, now: float) -> Iterator[Finding]:
        if (streak := self._streak) is None or self._is_meant:
            return
        if not (self._is_found or (self.attempt.over and streak.repeats_work(TELLING_STEPS // 2))):
            return
        yield Finding(
            kind=Kind.DUPLICATE_DATA,
            severity=Severity.WARNING,
            summary=f"Data-parallel {phrases.ranks(streak.ranks)} have trained on the same batches "
            f"since step {phrases.step(streak.first)}, so they repeat each other's work.",
            advice="Give the DataLoader a DistributedSampler, or split its stream by rank."
            if streak.has_loader
            else "Slice each batch by rank, or seed its sampling with the data-parallel rank.",
            step=streak.first,
            ranks=tuple(sorted(streak.ranks)),
            evidence={"data_loader": streak.has_loader},
        )


def _is_same_work(a: Event, b: Event) -> bool | None:
    """Of two ranks that had the same batch. None where their steps do not show it."""
    gradients = a.get("own_gradient", 0), b.get("own_gradient", 0)
    has_gradients = min(gradients) >= REAL
    if has_gradients and gradients[0] == gradients[1]:
        return True
    if "labels" in a and "labels" in b:
        return bool(a["labels"] == b["labels"])
    if isinstance(a.get("loss"), float) and a["loss"] and a["loss"] == b.get("loss"):
        return None if has_gradients else True  # a loss may be gathered over the ranks
    return None


def _sign(event: Event) -> Hashable:
    """A value that two ranks share only if they were given the same data; None if there is none."""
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
