"""Keeps an attempt's replica groups, compares their digests at each step, and records splits."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.majority import ranks_by_value
from tracker.analysis.silence import matches
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.steps import Parameter, Ranks
from tracker.analysis.topology import discovery
from tracker.analysis.topology.clues import FirstSteps, IntendedDivergence, Traffic
from tracker.analysis.topology.replicas import (
    Basis,
    GroupArrays,
    ModelSplit,
    Replica,
    ReplicaGroup,
    Split,
    partition,
    split_at_start,
)
from tracker.analysis.topology.tensors import NEVER, History, Snapshot, TensorIndex
from tracker.runners.probe import events
from tracker.runners.probe.checksums.gradient_marks import REAL

# While the ranks' model digests show that all replicas match, the per-parameter arrays are decoded
# for this many steps after the parameters have changed, and then only now and then.
DECODE_FIRST = 64
DECODE_EVERY = 16
_MAX_SNAPSHOTS = 4
_MAX_RANGES = 64  # for one set of ranks; beyond that, the oldest are joined


class ReplicaChecker:
    EVENTS: tuple[type[events.Event], ...] = (
        events.GroupEvent,
        events.CollectivesEvent,
        events.CallEvent,
        events.InstrumentFailedEvent,
        events.SwitchedOffEvent,
    )

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.tensors, self.history = TensorIndex({}), History()
        self.traffic, self.first, self.intended = Traffic(), FirstSteps(), IntendedDivergence()
        self.groups: dict[tuple[int, ...], ReplicaGroup] = {}  # by their tensors
        self.version = 0  # grows whenever the tensors or the groups change
        self.unconfirmed_splits: list[Split] = []  # of groups that were only candidates
        # The last step with detail. Once ranks are missing from it, also the last that had them.
        self.snapshots: deque[Snapshot] = deque(maxlen=_MAX_SNAPSHOTS)
        self.compared: dict[frozenset[int], list[range]] = defaultdict(list)  # steps, by ranks
        self.steps_with_groups = self.steps_with_detail = 0
        self.diverged_without_detail: dict[Ranks, ModelSplit] = {}  # until the next detail

        # Of the latest step only.
        self.step = 0
        self.snapshot: Snapshot | None = None  # if it was decoded
        self.old_numbers: NDArray[np.intp] | None = None  # if it changed the tensors
        self.splits: list[Split] = []

        self._models_equal_at: dict[Ranks, int] = {}
        self._models_equal_until: dict[Ranks, int] = {}  # the same, once they have diverged
        # Frozen parameters are not read at every step, so a change is logged late: by rank and
        # position, the step that logged it, and the change.
        self._frozen_changes: dict[tuple[int, int], tuple[int, events.FrozenChange]] = {}
        self._last_detailed_step = -1
        self._decode_until = self._steps_undecoded = 0
        self._cached_arrays: GroupArrays | None = None

    @property
    def replicas_should_match(self) -> bool:
        """Whether equal step numbers are the same iteration, with the same weights."""
        return self.intended.reason is None

    def is_named_shard(self, tensor: int) -> bool:
        return self._is_named_shard(self.tensors.common(tensor))

    def _is_named_shard(self, parameter: Parameter) -> bool:
        patterns = self.attempt.run.settings.shards
        return patterns is not None and matches(parameter.name, patterns)

    def see_event(self, process: Process, event: events.Event) -> None:
        if process.rank is not None:
            self.traffic.see(process.rank, event)

    def see_step(self, step: AlignedStep) -> None:
        self.step, self.snapshot, self.old_numbers, self.splits = step.number, None, None, []
        self.intended.see(step)
        self._update_tensors(step)
        for rank, own in step.ranks.items():
            for change in own.event.changed:
                self._frozen_changes[rank, change.position] = step.number, change
        if step.number <= DECODE_FIRST:
            self.first.see(step)
        snapshot = Snapshot(self.tensors, step)
        has_detail = bool(snapshot.detailed_ranks)
        if has_detail and len(snapshot.detailed_ranks) < len(step.ranks):
            has_detail = not self._needs_all_ranks(step, snapshot)
        all_match = not self.replicas_should_match or self._compare_models(step, has_detail)
        if not has_detail or not len(self.tensors):
            return
        self._steps_undecoded += 1
        is_due = step.number <= self._decode_until or self._steps_undecoded >= DECODE_EVERY
        if is_due or not all_match:
            self._decode(snapshot)
        if self.replicas_should_match:
            self._keep(snapshot)
        self._last_detailed_step = step.number
        self.diverged_without_detail.clear()

    def _needs_all_ranks(self, step: AlignedStep, snapshot: Snapshot) -> bool:
        """Ranks notice an alarm some steps apart, and only some would misplace a divergence."""
        thinned = {rank for rank, own in step.ranks.items() if own.event.digest is not None}
        thinned.difference_update(snapshot.detailed_ranks)
        for ranks in (*self._models_equal_at, *self.diverged_without_detail):
            digests = {step.ranks[rank].event.digest for rank in ranks if rank in step.ranks}
            if len(digests - {None}) > 1 and not thinned.isdisjoint(ranks):
                return True
        return False

    def _keep(self, snapshot: Snapshot) -> None:
        self.steps_with_groups += bool(self.step and self.groups)
        self.steps_with_detail += bool(self.step)
        self._note_compared(self.arrays().comparable(snapshot.detailed_ranks))
        candidates = (split for split in self.splits if split.basis is Basis.CANDIDATE)
        self.unconfirmed_splits += (replace(split, basis=Basis.SUSPECTED) for split in candidates)
        ranks = set(snapshot.detailed_ranks)
        while self.snapshots and ranks.issuperset(self.snapshots[-1].detailed_ranks):
            self.snapshots.pop()
        self.snapshots.append(snapshot)

    def _note_compared(self, ranks: frozenset[int]) -> None:
        if not ranks:
            return
        step, ranges = self.step, self.compared[ranks]
        last = ranges[-1] if ranges else None
        if last and step > last[-1] and (len(last) == 1 or step == last[-1] + last.step):
            ranges[-1] = range(last[0], step + 1, step - last[-1])
            return
        ranges.append(range(step, step + 1))
        if len(ranges) > _MAX_RANGES:
            first, second = ranges[:2]
            ranges[:2] = [range(first[0], second[-1] + 1, max(first.step, second.step))]

    def _update_tensors(self, step: AlignedStep) -> None:
        known = self.tensors.tables
        changed = {r: own.table for r, own in step.ranks.items() if own.table is not known.get(r)}
        if all(r in known and own.has_skeleton_of(known[r]) for r, own in changed.items()):
            known.update(changed)
            return
        earlier, self.tensors = self.tensors, TensorIndex(known | changed)
        self.old_numbers = self.tensors.numbers_in(earlier)
        self.history.renumber(self.old_numbers)
        new, kept = np.full(len(earlier), -1), np.flatnonzero(self.old_numbers >= 0)
        new[self.old_numbers[kept]] = kept
        groups, self.groups = self.groups.values(), {}
        for group in groups:
            tensors = np.sort(new[list(group.tensors)])
            group.tensors = tuple(tensors[tensors >= 0].tolist())
        self._add([*groups, *discovery.declared_groups(self.tensors, self.attempt.run.settings)])
        self._decode_until = step.number + DECODE_FIRST
        self._invalidate()

    def _add(self, groups: Iterable[ReplicaGroup]) -> list[ReplicaGroup]:
        """Returns those that are new. A set of tensors has one group, with the strongest basis."""
        added, weakness = [], list(Basis).index
        for group in groups:
            if len(group.tensors) < 2:
                continue
            known = self.groups.setdefault(group.tensors, group)
            if known is group:
                added.append(group)
            elif weakness(group.basis) < weakness(known.basis):
                known.basis = group.basis
            else:
                continue
            self._invalidate()
        return added

    def _invalidate(self) -> None:
        self._cached_arrays = None
        self.version += 1

    def arrays(self) -> GroupArrays:
        if self._cached_arrays is None:
            self._cached_arrays = GroupArrays(list(self.groups.values()), self.tensors)
        return self._cached_arrays

    def _compare_models(self, step: AlignedStep, has_detail: bool) -> bool:
        """Whether the digests of the ranks' whole models are enough to show that all is well."""
        arrays, digests = self.arrays(), {r: own.event.digest for r, own in step.ranks.items()}
        all_match, equal_at, compared = not arrays.has_ties, self._models_equal_at, set[int]()
        for ranks in arrays.rank_sets:
            distinct = set(map(digests.get, ranks)) - {None}
            if len(distinct) == 1:
                equal_at[ranks] = step.number
                if ranks in self.diverged_without_detail and all(map(digests.get, ranks)):
                    self.diverged_without_detail.pop(ranks).equal_again_at = step.number
                if not has_detail and len(seen := [r for r in ranks if digests.get(r)]) > 1:
                    compared.update(seen)
            elif distinct:
                all_match = False
                if ranks in equal_at:
                    last = self._models_equal_until[ranks] = equal_at.pop(ranks)
                    if not has_detail:
                        known = {rank: own for rank in ranks if (own := digests.get(rank))}
                        sides = list(ranks_by_value(known).values())
                        self.diverged_without_detail[ranks] = ModelSplit(step.number, last, sides)
        if not has_detail and equal_at.keys() == arrays.rank_sets and any(digests.values()):
            self.steps_with_groups += bool(equal_at)
        self._note_compared(frozenset(compared))
        return all_match and not arrays.diverged.any()

    def _decode(self, snapshot: Snapshot) -> None:
        self.snapshot, self._steps_undecoded, history = snapshot, 0, self.history
        if (history.first_step == NEVER).any():
            new = history.add_new(snapshot)
            new = new[~self.tensors.values(self._is_named_shard, bool)[new]]
            self._add(discovery.candidate_groups(self.tensors, history, new))
            self._add(discovery.tied_groups(self.tensors, history, new))
        if self.replicas_should_match:
            self._compare_tensors(snapshot, self.arrays())
            if 0 < self.step <= discovery.LAST_GRADIENT_STEP:
                found = discovery.equal_gradient_groups(snapshot, history)
                for group in self._add(g for g in found if not self.is_named_shard(g.tensors[0])):
                    group.split = split_at_start(self.tensors, history, group.tensors, group.basis)
                    self.splits.append(group.split)
        history.update(snapshot)

    def _compare_tensors(self, snapshot: Snapshot, arrays: GroupArrays) -> None:
        if not arrays.groups:
            return
        lowest, highest = arrays.bounds(snapshot.digests, snapshot.present)
        unequal = lowest < highest
        if arrays.uncertain.any():
            self._confirm(snapshot, arrays, unequal)
        for n in np.flatnonzero(unequal & ~arrays.diverged):
            self._split(arrays.groups[n], snapshot)
        if arrays.diverged.any():
            for n in np.flatnonzero(arrays.diverged & ~unequal & arrays.all(snapshot.present)):
                group = arrays.groups[n]
                assert group.split is not None
                group.split.resolved, group.split = group.split.gap(self.snapshots), None
                self._invalidate()

    def _confirm(self, snapshot: Snapshot, arrays: GroupArrays, unequal: NDArray[np.bool_]) -> None:
        """Marks the uncertain groups that this step shows to be replicas."""
        moved = arrays.all(snapshot.present & (snapshot.digests != self.history.last))
        lowest, highest = arrays.bounds(snapshot.marks, snapshot.present)
        same_gradient = (lowest == highest) & (lowest >= REAL)
        for n in np.flatnonzero(arrays.uncertain & ~arrays.diverged & (moved | unequal)):
            group = arrays.groups[n]
            if unequal[n]:
                is_confirmed = same_gradient[n] and not self._is_sweep(group, snapshot.step)
            else:
                is_confirmed = same_gradient[n] or discovery.is_confirmed_by_update(
                    group, snapshot, self.history
                )
            if is_confirmed:
                group.basis = Basis.OBSERVED
                self._invalidate()

    def _is_sweep(self, group: ReplicaGroup, step: AlignedStep) -> bool:
        """Ranks that run one job each get equal gradients without reducing any."""
        ranks = {self.tensors.ranks[tensor] for tensor in group.tensors} & step.ranks.keys()
        jobs = {(self.first.digests.get(rank), step.ranks[rank].loss) for rank in ranks}
        return len(ranks) > 1 and len(jobs) == 1

    def _split(self, group: ReplicaGroup, snapshot: Snapshot) -> None:
        present = [tensor for tensor in group.tensors if snapshot.present[tensor]]
        # NaNs need not have the same bits, and `non_finite` reports them.
        if not np.isfinite(snapshot.norms[present]).any() or self._lags(group, present, snapshot):
            return
        last_equal, step = self._date_split(group, present)
        parts = partition(present, snapshot.digests)
        index, norm, mark = self.tensors, snapshot.norms.item, snapshot.marks.item
        sides = [[Replica(index.ranks[t], index[t], norm(t), mark(t)) for t in p] for p in parts]
        group.split = Split(step, last_equal, group.basis, group.tie, sides, self.step)
        self.splits.append(group.split)
        if group.basis is Basis.CANDIDATE:
            del self.groups[group.tensors]
        # Those that are still equal stay a group, so that a second rank's divergence is seen too.
        for rest in self._add(ReplicaGroup(part, group.basis, group.tie) for part in parts):
            if not rest.basis.is_certain and discovery.is_confirmed_by_update(
                rest, snapshot, self.history
            ):
                rest.basis = Basis.OBSERVED
        self._invalidate()

    def _date_split(self, group: ReplicaGroup, present: list[int]) -> tuple[int, int]:
        """The last step at which the tensors were equal, and the first at which they differed."""
        index, last_equal, step = self.tensors, self._last_detailed_step, self.step
        if group.lagged_at == last_equal and (self.history.changed_at[present] == NEVER).any():
            last_equal, step = last_equal - 1, last_equal
        ranks = tuple(index.ranks[tensor] for tensor in group.tensors)
        if (whole := self.diverged_without_detail.get(ranks)) is not None:
            last_equal, step = whole.last_equal_step, whole.step
        else:
            last_equal = max(last_equal, min(step - 1, self._models_equal_until.get(ranks, -1)))
        positions = ((index.ranks[t], t - index.starts[index.ranks[t]]) for t in present)
        logged = filter(None, map(self._frozen_changes.get, positions))
        if changes := [change for at, change in logged if last_equal < at <= step]:
            return min(c.first_step for c in changes) - 1, max(c.last_step for c in changes)
        return last_equal, step

    def _lags(self, group: ReplicaGroup, present: list[int], snapshot: Snapshot) -> bool:
        """Where one rank updates a parameter and then broadcasts it, the rest are a step behind."""
        held = [tensor for tensor in present if self.tensors[tensor].optimizer is not None]
        if self.intended.splits_updates:
            held = [tensor for tensor in held if snapshot.marks[tensor]]
        if group.tie or not 0 < len(held) < len(present):
            return False
        updated, waiting = snapshot.digests[held], snapshot.digests[sorted({*present} - {*held})]
        if (updated != updated[0]).any() or (waiting != waiting[0]).any():
            return False
        if self._last_detailed_step == self.step - 1 and waiting[0] != self.history.last[held[0]]:
            return False
        group.lagged_at = self.step if group.lagged_at is None else group.lagged_at
        return True
