"""Finds replica groups: by declaration, by equal values, by tied names and by equal gradients."""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from functools import cache

import numpy as np

from tracker.analysis.majority import group_by
from tracker.analysis.silence import matches
from tracker.analysis.steps import Axis, CommonTable, Groups, Parameter, Ranks
from tracker.analysis.topology.replicas import Basis, ReplicaGroup, partition
from tracker.analysis.topology.tensors import History, Snapshot, TensorIndex, Tensors, alike
from tracker.runners.probe.checksums.gradient_marks import REAL
from tracker.runners.probe.events import RunSettings

MIN_EQUAL_UPDATES = 3
MIN_EQUAL_VALUES = 64  # an optimizer that uses signs alone moves a few values alike by chance
EQUAL_GRADIENT_STEPS = 3
LAST_GRADIENT_STEP = 32

_PER_RANK = re.compile(r"expert|moe|local|personal|private|per_?rank", re.IGNORECASE)
_EXPERT_AXIS = re.compile(r"^ep|expert", re.IGNORECASE)


@cache
def is_named_per_rank(name: str) -> bool:
    """A router sits among the experts, and is the same for all."""
    return bool(_PER_RANK.search(name)) and not re.search("router|gating", name)


def declared_groups(index: TensorIndex, settings: RunSettings) -> Iterator[ReplicaGroup]:
    """What DDP, DTensor and the user declare."""
    # Equal lists of ranks are mostly one object, and hashing a thousand ranks per tensor is slow.
    distinct: dict[Ranks, int] = {}
    lists = (ranks for table in set(index.tables.values()) for ranks in table.groups)
    numbers = {id(ranks): distinct.setdefault(ranks, len(distinct)) for ranks in lists}

    kinds = cache(lambda common: _kinds(common, settings))
    last_uses = cache(lambda common: list(dict.fromkeys(reversed(common.grouping)))[::-1])
    reasons: dict[tuple[Basis, int | None], int] = {}  # a basis and a list of ranks, numbered
    claims: list[tuple[Tensors, int]] = []  # tensors, and a reason for them to have replicas
    for rank, table in index.tables.items():
        # Of the axes with one name, the last parameter's counts.
        axes = {axis.name: axis for axis in table.axes}
        axes |= {a.name: a for n in last_uses(table.common) for a in table.groupings[n].mesh}
        model_axes = [axis for axis in axes.values() if _splits_the_model(axis)]
        for (groups, is_named, may_be_presumed), positions in kinds(table.common).items():
            declared = _replicated_over(table.groupings[groups], model_axes * may_be_presumed)
            own = [(basis, numbers[id(ranks)]) for basis, ranks in declared]
            for reason in [(Basis.USER, None), *own] if is_named else own:
                number = reasons.setdefault(reason, len(reasons))
                claims.append((positions + index.starts[rank], number))
    if not claims:
        return
    tensors = np.concatenate([own for own, _ in claims])
    order = tensors.argsort(kind="stable")
    why = np.repeat([reason for _, reason in claims], [len(own) for own, _ in claims])[order]
    tensors, bases = tensors[order], [basis for basis, _ in reasons]
    for same in alike(index.shards[tensors], why):
        yield ReplicaGroup(tuple(tensors[same].tolist()), bases[why[same[0]]])


def _kinds(table: CommonTable, settings: RunSettings) -> dict[tuple[int, bool, bool], Tensors]:
    """Positions, by their grouping, whether the user calls them copies, and whether an axis of
    the job's mesh that does not shard them may be taken to replicate them."""

    def kind(at: int) -> tuple[int, bool, bool]:
        one = table.parameters[at]
        is_per_rank = one.local or one.flat or is_named_per_rank(one.name)
        return table.grouping[at], _is_named(one, settings.copies), not is_per_rank

    kept = (at for at, one in enumerate(table.parameters) if not _is_named(one, settings.shards))
    return {key: np.array(own, np.intp) for key, own in group_by(kept, kind).items()}


def _is_named(parameter: Parameter, patterns: list[str] | None) -> bool:
    return bool(patterns and matches(parameter.name, patterns))


def _splits_the_model(axis: Axis) -> bool:
    return not axis.data_parallel and len(axis.ranks) > 1 and not _EXPERT_AXIS.search(axis.name)


def _replicated_over(groups: Groups, model_axes: list[Axis]) -> Iterator[tuple[Basis, Ranks]]:
    if groups.ddp:
        yield Basis.DDP, groups.ddp
    for axis in groups.mesh:
        if axis.placement == "replicate":
            yield Basis.MESH, axis.ranks
    # Tensor parallelism leaves norms as plain tensors, which nothing declares to be replicas.
    for axis in model_axes:
        if all(own.ranks != axis.ranks for own in groups.mesh):
            yield Basis.PRESUMED, axis.ranks


def same_shards(index: TensorIndex, tensors: Tensors) -> Iterator[list[int]]:
    """Groups of tensors that hold the same part of the same parameter."""
    groups = (tensors[same] for same in alike(index.shards[tensors]))
    return (group.tolist() for group in groups if 0 not in index.common(group[0]).shape)


def candidate_groups(index: TensorIndex, history: History, new: Tensors) -> list[ReplicaGroup]:
    """Tensors that start out equal. Only an update can confirm that they are replicas."""
    parts = (part for same in same_shards(index, new) for part in partition(same, history.first))
    return [ReplicaGroup(equal, Basis.CANDIDATE) for equal in parts if len(equal) > 1]


def is_confirmed_by_update(group: ReplicaGroup, snapshot: Snapshot, history: History) -> bool:
    """Counts a step that left a group's tensors equal, and says whether that settles it."""
    tensors = list(group.tensors)
    if not (snapshot.digests[tensors] != history.last[tensors]).all():
        return False
    marks = snapshot.marks[tensors]
    if marks.min() == marks.max() >= REAL:
        return True
    parameters = [snapshot.tensors.common(tensor) for tensor in tensors]
    # Weight decay alone proves nothing: it moves idle shards and experts alike too.
    if marks.max() >= REAL or any(parameter.optimizer is None for parameter in parameters):
        group.equal_updates += 1
    needed = max(MIN_EQUAL_UPDATES, MIN_EQUAL_VALUES / math.prod(parameters[0].shape))
    return group.equal_updates >= needed


def tied_groups(index: TensorIndex, history: History, new: Tensors) -> Iterator[ReplicaGroup]:
    """Each group is a pair, so that a rank that leaves its replicas does not break every tie."""
    row = index.common
    declared = new[index.values(lambda one: bool(one.tied), bool)[new]].tolist()
    for tied in group_by(declared, lambda tensor: frozenset(row(tensor).tied)).values():
        yield from _declared_ties(tied, index, history)
    # Stages that are built apart make their replicas equal by a broadcast or a seed.
    matrices = new[(index.values(lambda one: len(one.shape) > 1, bool) & ~history.constant)[new]]
    shapes, names = index.numbered(lambda one: one.shape), index.numbered(lambda one: one.name)
    for same in alike(history.first[matrices], shapes[matrices]):
        equal = matrices[same]
        is_first = names[equal] == names[equal[0]]
        first, second = equal[is_first], equal[~is_first]
        if len(set(names[second].tolist())) != 1 or row(first[0]).tied or row(second[0]).tied:
            continue
        if {index.ranks[t] for t in first}.isdisjoint(index.ranks[t] for t in second):
            yield from _pairs(first.tolist(), second.tolist(), Basis.CANDIDATE)


def _declared_ties(tied: list[int], index: TensorIndex, history: History) -> Iterator[ReplicaGroup]:
    row = index.common

    def by_name(key: Callable[[int], Hashable]) -> list[list[list[int]]]:
        groups = group_by(tied, key).values()
        return [list(group_by(own, lambda t: row(t).tied[0]).values()) for own in groups]

    # A tied weight may also be sharded. Then only equal shards belong together.
    paired = [names for names in by_name(history.first.item) if len(names) > 1]
    # A script that gave one of them a tensor with other values meant to untie them.
    if not paired and not any(row(t).replaced or row(t).flat for t in tied):
        paired = by_name(lambda t: (row(t).shape, index.offsets.item(t)))
    for first, *others in paired:
        for other in others:
            yield from _pairs(first, other, Basis.TIED)


def _pairs(first: list[int], second: list[int], basis: Basis) -> Iterator[ReplicaGroup]:
    for n in range(max(len(first), len(second))):
        pair = first[n % len(first)], second[n % len(second)]
        yield ReplicaGroup(tuple(sorted(pair)), basis, tie=True)


def equal_gradient_groups(snapshot: Snapshot, history: History) -> Iterator[ReplicaGroup]:
    """Notes a step's marks. Yields tensors that began unequal, yet keep getting equal gradients."""
    marks, count = history.first_marks, history.mark_count
    counted = (snapshot.marks >= REAL) & (history.first_step == 0) & (count < EQUAL_GRADIENT_STEPS)
    if not counted.any():
        return
    marks[counted] = marks[counted] << np.uint64(16) | snapshot.marks[counted]
    count += counted
    complete = np.flatnonzero(counted & (count == EQUAL_GRADIENT_STEPS))
    for same in same_shards(snapshot.tensors, complete):
        for own in (own for own in partition(same, marks) if len(own) > 1):
            if len(partition(own, history.first)) > 1 and _can_be_replicas(own, snapshot):
                yield ReplicaGroup(own, Basis.GRADIENTS)


def _can_be_replicas(tensors: tuple[int, ...], snapshot: Snapshot) -> bool:
    """Terms of a sum over ranks, such as each rank's own bias, also get equal gradients.

    Replicas that differ would give each rank another loss.
    """
    losses = [snapshot.step.ranks[snapshot.tensors.ranks[tensor]].loss for tensor in tensors]
    if None in losses:
        return len(snapshot.tensors.common(tensors[0]).shape) > 1
    return len(set(losses)) > 1
