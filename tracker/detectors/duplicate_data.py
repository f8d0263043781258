"""Data-parallel ranks must train on different batches, or on samples of their own from one."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.majority import ranks_by_value
from tracker.analysis.state import AlignedStep
from tracker.analysis.steps import Step
from tracker.detectors.base import FindingKind, TopologyDetector
from tracker.runners.probe.checksums.gradient_marks import REAL

DUPLICATE_DATA = FindingKind(
    "duplicate_data",
    meaning="Data-parallel ranks train on the same batches, so the extra ranks add nothing.",
    remedy="Give the DataLoader a `DistributedSampler`, or split the data by rank.",
)
MIN_BATCHES = 3  # in a row; a benchmark gives every rank one fixed batch
# Where only the losses can tell dropout from samples of each rank's own:
MIN_LOSS_STEPS, MAX_LOSS_STEPS = 8, 32
NOISE = 0.25  # the squared difference between ranks, as a share of that between batches


@dataclass
class _Streak:
    """Steps in a row at which some ranks were given the same batch."""

    first: int
    batches: set[Hashable] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)
    has_loader: bool = False
    steps: int = 0
    same_work: int = 0  # steps at which they are seen to have done the same with it
    own_work: int = 0  # and not to have
    last_loss: float | None = None
    # Sums of squared differences of the loss.
    between_ranks: float = 0.0
    between_steps: float = 0.0

    def add(self, a: Step, b: Step) -> None:
        """The steps of two such ranks."""
        self.steps += 1
        # Equal losses alone may begin a streak, and do not prove one.
        if batch := a.event.inputs or a.event.batch or a.event.own_gradient:
            self.batches.add(batch)
        self.has_loader |= a.event.batch is not None
        is_same = _is_same_work(a, b)
        self.same_work += is_same is True
        self.own_work += is_same is False
        ours, theirs = a.finite_loss, b.finite_loss
        if ours is not None and theirs is not None:
            if self.last_loss is not None:
                self.between_ranks += (ours - theirs) * (ours - theirs)
                self.between_steps += (ours - self.last_loss) * (ours - self.last_loss)
            self.last_loss = ours

    def repeats_work(self, min_steps: int) -> bool:
        if len(self.batches) < MIN_BATCHES or self.own_work:
            return False
        is_noise = 0 < self.between_ranks < NOISE * self.between_steps
        return self.same_work >= MIN_BATCHES or (is_noise and self.steps >= min_steps)


class DuplicateData(TopologyDetector):
    KINDS = (DUPLICATE_DATA,)
    _streak: _Streak | None = None
    _is_settled = False

    def see_step(self, step: AlignedStep) -> None:
        if self._is_settled or len(step.ranks) < 2:
            return
        data = {r: key for r, own in step.ranks.items() if (key := _fingerprint(own)) is not None}
        alike: list[list[int]] = []
        if len(set(data.values())) < len(data):
            for peers in self.topology.data_parallel_groups():
                sides = ranks_by_value({rank: data[rank] for rank in peers if rank in data})
                alike += [ranks for ranks in sides.values() if len(ranks) > 1]
        if not alike:
            # A step that shows nothing of its data, as a skipped one may, ends no streak.
            self._streak = None if data else self._streak
            return
        streak = self._streak = self._streak or _Streak(step.number)
        pairs = ([step.ranks[rank] for rank in ranks[:2]] for ranks in alike)
        # Of a pipeline's stages, only the last has a loss and labels.
        streak.add(*max(pairs, key=lambda pair: pair[0].loss is not None))
        streak.ranks.update(rank for ranks in alike for rank in ranks)
        if len(streak.batches) >= MIN_BATCHES:
            # As where ranks sample their own completions of shared prompts.
            is_intended = streak.own_work > 0 or streak.steps >= MAX_LOSS_STEPS
            self._is_settled = is_intended or streak.repeats_work(MIN_LOSS_STEPS)

    def findings(self, now: float) -> Iterator[Finding]:
        min_steps = MIN_LOSS_STEPS // 2 if self.attempt.over else MIN_LOSS_STEPS
        if (streak := self._streak) is None or not streak.repeats_work(min_steps):
            return
        yield Finding(
            kind=DUPLICATE_DATA.name,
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


def _is_same_work(a: Step, b: Step) -> bool | None:
    """Of two ranks that had the same batch. None where their steps do not show it."""
    gradients = a.event.own_gradient or 0, b.event.own_gradient or 0
    has_gradients = min(gradients) >= REAL
    if has_gradients and gradients[0] == gradients[1]:
        return True
    if a.event.labels is not None and b.event.labels is not None:
        return a.event.labels == b.event.labels
    if a.finite_loss and a.loss == b.loss:
        return None if has_gradients else True  # a loss may be gathered over the ranks
    return None


def _fingerprint(step: Step) -> Hashable:
    """A value that two ranks share only if they were given the same data; None if there is none."""
    event = step.event
    if event.inputs and event.batch:
        return event.inputs, event.batch
    if step.has_non_finite_loss or event.overflow:
        return None
    # A loss that is gathered over the ranks is equal on all; the rank's own gradient is not.
    gradient = REAL if event.own_gradient is None else event.own_gradient
    if gradient < REAL or not (event.loss or event.inputs):
        return None
    return event.inputs, event.batch, event.loss, gradient
