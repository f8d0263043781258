"""Finds replica groups: by declaration, by equal values, by tied names and by equal gradients."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache

import numpy as np

from tracker.analysis.majority import group_by
from tracker.analysis.silence import matches
from tracker.analysis.steps import Axis, Parameter, Ranks
from tracker.analysis.topology.replicas import Basis, ReplicaGroup, partition
from tracker.analysis.topology.tensors import History, Snapshot, TensorIndex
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

    found: dict[tuple[Basis, object], list[int]] = defaultdict(list)
    for rank, table in index.tables.items():
        axes = {axis.name: axis for p in table.parameters for axis in p.mesh}.values()
        model_axes = [axis for axis in axes if _splits_the_model(axis)]
        for tensor, parameter in index.of_rank(rank):
            if settings.shards and matches(parameter.name, settings.shards):
                continue
            shard = _shard(parameter)
            if settings.copies and matches(parameter.name, settings.copies):
                found[Basis.USER, shard].append(tensor)
            for basis, ranks in _replicated_over(parameter, model_axes):
                found[basis, (shard, numbers[id(ranks)])].append(tensor)
    return (ReplicaGroup(tuple(own), basis) for (basis, _), own in found.items() if len(own) > 1)


def _shard(parameter: Parameter) -> Hashable:
    """Which part of which parameter it is."""
    return parameter.model, parameter.name, parameter.shape, parameter.offset


def _splits_the_model(axis: Axis) -> bool:
    return not axis.data_parallel and len(axis.ranks) > 1 and not _EXPERT_AXIS.search(axis.name)


def _replicated_over(parameter: Parameter, model_axes: list[Axis]) -> Iterator[tuple[Basis, Ranks]]:
    if parameter.ddp:
        yield Basis.DDP, parameter.ddp
    for axis in parameter.mesh:
        if axis.placement == "replicate":
            yield Basis.MESH, axis.ranks
    if not model_axes or parameter.local or parameter.flat or is_named_per_rank(parameter.name):
        return
    # Tensor parallelism leaves norms as plain tensors, which nothing declares to be replicas.
    for axis in model_axes:
        if all(own.ranks != axis.ranks for own in parameter.mesh):
            yield Basis.PRESUMED, axis.ranks


def same_shards(index: TensorIndex, tensors: Iterable[int]) -> list[list[int]]:
    """Groups of tensors that hold the same part of the same parameter."""
    groups = group_by(tensors, lambda tensor: _shard(index[tensor])).values()
    return [group for group in groups if len(group) > 1 and 0 not in index[group[0]].shape]


def candidate_groups(index: TensorIndex, history: History, new: list[int]) -> list[ReplicaGroup]:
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
    parameters = [snapshot.tensors[tensor] for tensor in tensors]
    # Weight decay alone proves nothing: it moves idle shards and experts alike too.
    if marks.max() >= REAL or any(parameter.optimizer is None for parameter in parameters):
        group.equal_updates += 1
    needed = max(MIN_EQUAL_UPDATES, MIN_EQUAL_VALUES / math.prod(parameters[0].shape))
    return group.equal_updates >= needed


def tied_groups(index: TensorIndex, history: History, new: list[int]) -> Iterator[ReplicaGroup]:
    """Each group is a pair, so that a rank that leaves its replicas does not break every tie."""
    declared = (tensor for tensor in new if index[tensor].tied)
    for tied in group_by(declared, lambda tensor: frozenset(index[tensor].tied)).values():
        yield from _declared_ties(tied, index, history)
    # Stages that are built apart make their replicas equal by a broadcast or a seed.
    matrices = (t for t in new if len(index[t].shape) > 1 and not history.constant[t])
    for equal in group_by(matrices, lambda t: (history.first.item(t), index[t].shape)).values():
        by_name = group_by(equal, lambda tensor: index[tensor].name).values()
        if len(by_name) == 2 and not any(index[own[0]].tied for own in by_name):
            first, second = by_name
            if {index.ranks[t] for t in first}.isdisjoint(index.ranks[t] for t in second):
                yield from _pairs(first, second, Basis.CANDIDATE)


def _declared_ties(tied: list[int], index: TensorIndex, history: History) -> Iterator[ReplicaGroup]:
    def by_name(key: Callable[[int], Hashable]) -> list[list[list[int]]]:
        alike = group_by(tied, key).values()
        return [list(group_by(own, lambda t: index[t].tied[0]).values()) for own in alike]

    # A tied weight may also be sharded. Then only equal shards belong together.
    paired = [names for names in by_name(history.first.item) if len(names) > 1]
    # A script that gave one of them a tensor with other values meant to untie them.
    if not paired and not any(index[t].replaced or index[t].flat for t in tied):
        paired = by_name(lambda t: (index[t].shape, index[t].offset))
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
    marks[counted] = marks[counted] << np.uint64(16) | snapshot.marks[counted]
    count += counted
    complete = np.flatnonzero(counted & (count == EQUAL_GRADIENT_STEPS)).tolist()
    for same in same_shards(snapshot.tensors, complete):
        for alike in partition(same, marks):
            if len(partition(alike, history.first)) > 1 and _can_be_replicas(alike, snapshot):
                yield ReplicaGroup(alike, Basis.GRADIENTS)


def _can_be_replicas(tensors: tuple[int, ...], snapshot: Snapshot) -> bool:
    """Terms of a sum over ranks, such as each rank's own bias, also get equal gradients.

    Replicas that differ would give each rank another loss.
    """
    losses = [snapshot.step.ranks[snapshot.tensors.ranks[tensor]].loss for tensor in tensors]
    if None in losses:
        return len(snapshot.tensors[tensors[0]].shape) > 1
    return len(set(losses)) > 1
