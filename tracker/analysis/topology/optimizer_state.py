"""Lines up the optimizer state of replicas, and keeps what dates a difference in it.

All of the state is read only now and then. In between, the gradients' marks and a digest of a few
parameters' state show the step at which it can have diverged.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.state import AlignedStep
from tracker.analysis.steps import CommonTable, Ranks
from tracker.analysis.topology.checker import ReplicaChecker
from tracker.analysis.topology.replicas import ReplicaGroup, Split
from tracker.analysis.topology.tensors import Snapshot, renumbered
from tracker.logs.arrays import unpack
from tracker.runners.probe.checksums.gradient_marks import REAL
from tracker.runners.probe.instruments.replicas.readings import FINITE, NON_FINITE, SAMPLED_STEPS

EQUAL_GRADIENT_STEPS = 3  # in a row. Under local SGD there are none.
# State that follows from the gradients alone, unless weight decay is added to those.
_OF_GRADIENTS = {"step", "exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum"}


class StateReading(NamedTuple):
    """One key of one replica group's state."""

    group: ReplicaGroup
    key: str
    is_equal: bool
    has_moved: bool  # on every rank, since the reading before
    is_whole: bool  # every rank has it in its parameter's shape
    digests: NDArray[np.uint32]  # by tensor


class Onset(NamedTuple):
    step: int
    last_equal: int
    reason: str  # `start`, `gradients` or `outside`
    had_equal_weights: bool = False


class _Difference(NamedTuple):
    """In the sample of some ranks."""

    step: int
    last_equal: int
    edits: frozenset[tuple[str | None, bool]]  # what each rank did to its weights just before


class StateEvidence:
    def __init__(self, topology: ReplicaChecker) -> None:
        self._topology = topology
        self._step = AlignedStep(0, {})
        self._digests: dict[str, NDArray[np.uint32]] = {}  # by key, at the last reading
        self._samples_equal_at: dict[Ranks, int] = {}
        self._samples: dict[Ranks, _Difference] = {}
        self._steps_with_gradients = 0
        self._unequal_at: dict[ReplicaGroup, int] = {}  # by that count: the gradients, last
        self._unequal_since: dict[ReplicaGroup, int] = {}  # the first step since the last reading

    def see(self, step: AlignedStep) -> Iterator[StateReading]:
        topology, self._step = self._topology, step
        if (old := topology.old_numbers) is not None:
            self._digests = {key: renumbered(own, old) for key, own in self._digests.items()}
        has_readings = any(own.event.state_digests for own in step.ranks.values())
        if not (self._digests or has_readings) or not topology.replicas_should_match:
            return
        self._compare_samples()
        unequal = self._with_unequal_gradients()
        self._unequal_at.update(dict.fromkeys(unequal, self._steps_with_gradients))
        if has_readings and topology.groups:
            yield from self._read()
        for group in unequal:
            self._unequal_since.setdefault(group, step.number)

    def _compare_samples(self) -> None:
        steps, number = self._step.ranks, self._step.number
        for ranks in self._topology.arrays().rank_sets:
            samples = {steps[rank].event.state_sample if rank in steps else None for rank in ranks}
            if None in samples:
                continue
            if len(samples) == 1:
                self._samples_equal_at[ranks] = number
                self._samples.pop(ranks, None)
            elif ranks not in self._samples:
                last_equal = self._samples_equal_at.get(ranks, 0)
                self._samples[ranks] = _Difference(number, last_equal, self._edits(ranks))

    def _edits(self, ranks: Ranks) -> frozenset[tuple[str | None, bool]]:
        events = (self._step.ranks[rank].event for rank in ranks)
        return frozenset((event.edited, event.restored) for event in events)

    def _with_unequal_gradients(self) -> list[ReplicaGroup]:
        topology, step = self._topology, self._step
        events = [own.event for own in step.ranks.values()]
        is_detailed = all(event.digests is not None for event in events)
        # Gradients that are all zero or all NaN are equal by no one's doing.
        norms = (event.grad_norm for event in events)
        is_known = all(e.digests is not None or e.gradients_digest is not None for e in events)
        if not is_known or all(n is not None and not 0 < n < math.inf for n in norms):
            return []
        self._steps_with_gradients += 1
        if not is_detailed:
            unequal = set(filter(step.have_unequal_gradients, topology.arrays().rank_sets))
            groups = topology.groups.values() if unequal else ()
            return [group for group in groups if self._ranks(group) in unequal]
        if len({event.gradients for event in events}) == 1 or not topology.groups:
            return []
        arrays, snapshot = topology.arrays(), topology.snapshot or Snapshot(topology.tensors, step)
        lowest, highest = arrays.bounds(snapshot.marks, snapshot.present)
        return [arrays.groups[n] for n in np.flatnonzero(lowest < highest)]

    def _read(self) -> Iterator[StateReading]:
        arrays, (was_read, digests, whole) = self._topology.arrays(), self._gather()
        comparable = arrays.all(was_read) & ~arrays.uncertain
        for key in sorted(digests.keys() | self._digests.keys()):
            before = self._digests.get(key, blank := np.zeros(len(was_read), np.uint32))
            now = digests.get(key, blank)
            self._digests[key] = np.where(was_read, now, before)
            lowest, highest = arrays.bounds(now, was_read)
            moved = arrays.all((now != before) & (now >= FINITE) & (before >= FINITE))
            is_whole = arrays.all(whole.get(key, blank > 0))
            has_state = (highest >= FINITE) & arrays.all(now != NON_FINITE)
            for n in np.flatnonzero(comparable & has_state).tolist():
                if not (group := arrays.groups[n]).tie:
                    is_equal = lowest[n] == highest[n]
                    yield StateReading(group, key, is_equal, moved[n], is_whole[n], now)
        for n in np.flatnonzero(comparable).tolist() if self._unequal_since else ():
            self._unequal_since.pop(arrays.groups[n], None)

    def _gather(
        self,
    ) -> tuple[NDArray[np.bool_], dict[str, NDArray[np.uint32]], dict[str, NDArray[np.bool_]]]:
        """By tensor: whether its optimizer was read; and for each key, its digest and form."""
        index = self._topology.tensors
        was_read = np.zeros(len(index), bool)
        digests: dict[str, NDArray[np.uint32]] = {}
        whole: dict[str, NDArray[np.bool_]] = {}

        @cache  # replicas log the same text
        def decoded(packed: str) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
            return (values := unpack(packed, "<u4")), values > 0

        for rank, own in self._step.ranks.items():
            span = index.span(rank)
            for optimizer, columns in (own.event.state_digests or {}).items():
                was_read[span] |= _optimizers(own.table.common) == optimizer
                for key, is_whole, packed in columns:
                    if key not in digests:
                        digests[key] = np.zeros(len(index), np.uint32)
                        whole[key] = np.zeros(len(index), bool)
                    values, has_state = decoded(packed)
                    if len(values) != own.table.size:
                        was_read[span] = False  # the table has changed within the step
                        continue
                    digests[key][span] |= values
                    if is_whole:
                        whole[key][span] |= has_state
        return was_read, digests, whole

    def _ranks(self, group: ReplicaGroup) -> Ranks:
        return tuple(map(self._topology.tensors.ranks.__getitem__, group.tensors))

    def onset(self, group: ReplicaGroup, key: str, last_equal: int) -> Onset:
        """Of a difference that this step's reading is the first to show."""
        number, sample = self._step.number, self._samples.get(self._ranks(group))
        if number == 1:
            return Onset(0, -1, "start")
        # Once the sample is taken at full readings alone, it adds nothing to them.
        if sample is None or sample.step <= last_equal or sample.last_equal >= SAMPLED_STEPS:
            sample, found = None, Onset(number, last_equal, "outside")
        else:
            found = Onset(sample.step, max(sample.last_equal, last_equal), "outside")
        if (unequal := self._unequal_since.get(group, number)) < found.step:
            found = Onset(unequal, unequal - 1, "gradients")
        elif sample is None and (split := self._split_by(group, key, last_equal)):
            return Onset(split.step, split.step - 1, "outside", had_equal_weights=True)
        is_equal = sample is not None and self._are_equal(group, sample.step, sample.edits)
        return found._replace(had_equal_weights=is_equal)

    def _split_by(self, group: ReplicaGroup, key: str, last_equal: int) -> Split | None:
        """Weights that diverged on equal gradients, if they cannot have changed this state."""
        split, index = group.split, self._topology.tensors
        if split is None or split.last_equal_step < max(last_equal, split.step - 1):
            return None
        parameter, own = index[group.tensors[0]], self._step.ranks[index.ranks[group.tensors[0]]]
        groups = own.settings.get(parameter.optimizer or 0, [])[parameter.group or 0 :]
        if not groups or key not in _OF_GRADIENTS or len({one.mark for one in split.replicas}) > 1:
            return None
        is_coupled = groups[0].get("weight_decay") and not groups[0].get("decoupled_weight_decay")
        return None if is_coupled else split

    def has_equal_weights(self, group: ReplicaGroup) -> bool:
        """As this step's update found them."""
        return self._are_equal(group, self._step.number, self._edits(self._ranks(group)))

    def _are_equal(
        self, group: ReplicaGroup, step: int, edits: frozenset[tuple[str | None, bool]]
    ) -> bool:
        """Whether the weights were equal as a step began: they had stayed so, or were made so."""
        if len(edits) > 1:
            return False
        ((edited, _),) = edits
        split = group.split or self._topology.diverged_without_detail.get(self._ranks(group))
        return edited is not None or split is None or split.step >= step

    def is_updated_alike(self, group: ReplicaGroup) -> bool:
        """Whether its replicas now have the same settings, and get the same gradients."""
        if self._steps_with_gradients - self._unequal_at.get(group, 0) < EQUAL_GRADIENT_STEPS:
            return False
        index, steps = self._topology.tensors, self._step.ranks
        first, *others = (steps[rank] for rank in self._ranks(group))
        if any([*one.settings.values()] != [*first.settings.values()] for one in others):
            return False
        marks = first.gradients  # an engine may show none
        return marks is None or marks[group.tensors[0] - index.starts[first.rank]] >= REAL


@lru_cache(maxsize=64)
def _optimizers(table: CommonTable) -> NDArray[np.int64]:
    return np.array([-1 if one.optimizer is None else one.optimizer for one in table.parameters])
