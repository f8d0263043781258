"""Decides whether tensors that nothing declares, and no update has confirmed, were replicas.

Some were equal at the start, and diverged at their first update. Replicas whose gradients are not
reduced look like that. So do shards that start as one constant, and experts that share a seed.
What else two ranks have in common tells most of them apart.

Others were never equal, on ranks that each train a model of their own. Independent trials do that
on purpose. Ranks that split one data set between them do not.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.majority import group_by
from tracker.analysis.steps import Parameter, Table
from tracker.analysis.topology.checker import ReplicaChecker
from tracker.analysis.topology.discovery import is_named_per_rank, same_shards
from tracker.analysis.topology.replicas import Basis, Split, split_at_start

_MAX_PAIRS = 4  # of ranks, tried for one parameter
_GRACE_STEPS = 100  # for the first averaging under hand-written local SGD, and for collectives
_MIN_STEPS = 3  # by then, ranks that share their work have been seen to


class Suspects:
    def __init__(self, checker: ReplicaChecker) -> None:
        self._checker = checker
        self._version: object = None
        self._found: dict[Split, str] = {}
        self._isolated: frozenset[int] = frozenset()

    def found(self) -> dict[Split, str]:
        """Tensors that differ, the earliest first, each with why they seem to be replicas."""
        self._refresh()
        return self._found

    def isolated_ranks(self) -> frozenset[int]:
        """The ranks that each train a model of their own."""
        self._refresh()
        return self._isolated if self._checker.step >= _MIN_STEPS else frozenset()

    def _refresh(self) -> None:
        checker, splits = self._checker, self._checker.unconfirmed_splits
        began = splits[0].step if splits else 0
        in_grace = checker.step < began + _GRACE_STEPS and not checker.attempt.over
        seen = checker.intended.averaged_ranks, checker.first.losses, checker.first.data_shards
        version = checker.version, checker.traffic.version, *map(len, seen)
        version += in_grace, min(checker.step, _MIN_STEPS)
        if self._version == version:
            return
        self._version = version
        self._isolated = _isolated(checker) if len(checker.tensors.tables) > 1 else frozenset()
        is_due = not in_grace and checker.step >= _MIN_STEPS
        self._found = self._never_synchronised() if is_due else {}
        if splits:
            self._found |= {s: why for s, why in self._judge(in_grace) if s not in self._found}

    def _never_synchronised(self) -> dict[Split, str]:
        """Ranks that were neither seeded alike nor wrapped in DDP."""
        splits = list(_unequal_starts(self._checker, self._isolated))
        ranks = {replica.rank for split in splits for replica in split.replicas}
        later = self._checker.unconfirmed_splits
        splits += (split for split in later if not split.tie and split.sides[0][0].rank in ranks)
        reason = (
            f"{phrases.sentence(phrases.ranks(ranks))} have the same model and split one data set "
            "with a DistributedSampler"
        )
        return dict.fromkeys(splits, reason)

    def _judge(self, in_grace: bool) -> Iterator[tuple[Split, str]]:
        checker, pairs = self._checker, {}
        certain: dict[int, list[frozenset[int]]] = defaultdict(list)
        ranks = {split.sides[0][0].rank for split in checker.unconfirmed_splits}
        for group in checker.groups.values():
            if group.basis.is_certain and not group.tie:
                tensors = frozenset(group.tensors)
                for rank in ranks.intersection(map(checker.tensors.ranks.__getitem__, tensors)):
                    certain[rank].append(tensors)
        for split in checker.unconfirmed_splits:
            first = split.sides[0][0]
            if in_grace and first.rank not in checker.traffic.recorded:
                continue
            for other, *_ in split.sides[1 : 1 + _MAX_PAIRS]:
                key = first.rank, other.rank
                if key not in pairs:
                    isolated = self._isolated.issuperset(key)
                    pairs[key] = _RankPair(checker, *key, certain[first.rank], in_grace, isolated)
                if suspect := pairs[key].judge(split, first.name, other.name):
                    yield suspect
                    break


@dataclass
class _RankPair:
    checker: ReplicaChecker
    rank: int
    other: int
    certain_groups: list[frozenset[int]]  # the first rank's
    in_grace: bool
    is_isolated: bool

    def __post_init__(self) -> None:
        index, first = self.checker.tensors, self.checker.history.first
        self._own = {parameter.name: t for t, parameter in index.of_rank(self.rank)}
        self._others = {parameter.name: t for t, parameter in index.of_rank(self.other)}
        # The other rank's tensor of the same name, for each of this rank's.
        common = {t: self._others[name] for name, t in self._own.items() if name in self._others}
        in_pipeline = self.other in self.checker.traffic.pipeline(self.rank)
        self._are_stages = in_pipeline or len(common) < len(self._own)
        groups = self.certain_groups
        self._replicas = {index[t] for g in groups for t in g & common.keys() if common[t] in g}
        differing = (index[t] for t, other in common.items() if first[t] != first[other])
        self._shards = [parameter for parameter in differing if parameter not in self._replicas]

    def judge(self, split: Split, name: str, other_name: str) -> tuple[Split, str] | None:
        index, own, others = self.checker.tensors, self._own.get(name), self._others.get(other_name)
        if own is None or others is None or self.rank not in self.checker.traffic.connected:
            return None
        is_constant = bool(self.checker.history.constant[own])
        if self._are_stages:
            if is_constant or not any("Embedding" in index[t].module for t in (own, others)):
                return None
            reason = "An embedding that two pipeline stages hold is usually tied."
            return replace(split, tie=True), reason
        if name == other_name and (why := self._why_replicas(index[own], is_constant)):
            return split, why
        return None

    def _why_replicas(self, parameter: Parameter, is_constant: bool) -> str | None:
        checker, rank, other = self.checker, self.rank, self.other
        if parameter.flat or parameter.local or is_named_per_rank(parameter.name):
            return None
        if rank in checker.traffic.uses_all_to_all or rank in checker.intended.averaged_ranks:
            return None
        settings = checker.first.hyperparameters
        if self.is_isolated and (self._shards or settings.get(rank) != settings.get(other)):
            return None  # trials, each with a seed or settings of its own
        if self._shards:
            if _module(parameter.name) in {_module(shard.name) for shard in self._shards}:
                return None
            if is_constant and not self._has_full_width(parameter):
                return None
            return "These ranks shard other layers, but this one looks replicated."
        loss, other_loss = map(checker.first.losses.get, (rank, other))
        if loss is None or other_loss is None or loss == other_loss:
            return None  # shards that were all made from one seed
        if self._replicas:
            return "These ranks keep their other parameters identical."
        if self.in_grace:
            return None
        return "These ranks began with the same model, and nothing has synchronised them since."

    def _has_full_width(self, parameter: Parameter) -> bool:
        """Whether a vector is as wide as the model, and cannot be as wide as a shard."""
        matrices = [shard.shape for shard in self._shards if len(shard.shape) == 2]
        if len(parameter.shape) != 1 or not matrices or matrices[0][0] == matrices[0][1]:
            return False
        # The first sharded layer splits its outputs, and takes the whole width as its input.
        widths = {size for replica in self._replicas for size in replica.shape} or {matrices[0][1]}
        return parameter.shape[0] in widths and parameter.shape[0] != matrices[0][0]


def _module(name: str) -> str:
    return name.rpartition(".")[0] or name


def _isolated(checker: ReplicaChecker) -> frozenset[int]:
    """The ranks that show no sign of working on one model with another rank."""
    index = checker.tensors
    sizes = {table: _sizes(table) for table in set(index.tables.values()) if _is_plain(table)}
    ranks = {
        rank
        for rank, table in index.tables.items()
        if table in sizes and not checker.traffic.shares_work(rank, sizes[table])
    }
    ranks -= checker.intended.averaged_ranks
    for group in checker.groups.values() if ranks else ():
        if group.basis.is_certain and len(holders := {index.ranks[t] for t in group.tensors}) > 1:
            ranks -= holders
    # Different weights give one loss only as shards of one model.
    losses, digests = checker.first.losses, checker.first.digests
    same_loss = group_by(losses, losses.get).values()
    sharded = (own for own in same_loss if len(set(map(digests.get, own))) > 1)
    return frozenset(ranks.difference(*sharded))


def _is_plain(table: Table) -> bool:
    is_grouped = any(len(groups.ddp) > 1 or groups.mesh for groups in table.groupings)
    return not (is_grouped or any(p.flat or p.local for p in table.common.parameters))


def _sizes(table: Table) -> set[int]:
    """The numbers of values with which weights or gradients would be sent: each, or all."""
    sizes = [math.prod(parameter.shape) for parameter in table.common.parameters]
    trained = (size for size, p in zip(sizes, table.common.parameters, strict=True) if p.trainable)
    return {*sizes, sum(sizes), sum(trained)} - {0, 1}


def _unequal_starts(checker: ReplicaChecker, isolated: frozenset[int]) -> Iterator[Split]:
    """Parameters that were never equal, on isolated ranks that are set up as data-parallel."""
    index, history, first = checker.tensors, checker.history, checker.first
    alike: dict[object, list[int]] = defaultdict(list)
    for rank in sorted(isolated & first.data_shards.keys() & checker.traffic.connected):
        model = tuple((p.model, p.name, p.shape) for p in index.tables[rank].parameters)
        alike[model, first.hyperparameters.get(rank)].append(rank)
    for ranks in alike.values():
        if len({first.data_shards[rank] for rank in ranks}) < 2:
            continue
        initial = (t for r in ranks for t, _ in index.of_rank(r) if history.first_step[t] == 0)
        for same in same_shards(index, np.fromiter(initial, np.intp)):
            if len(set(history.first[same])) > 1 and not checker.is_named_shard(same[0]):
                yield split_at_start(index, history, same, Basis.SAME_MODEL)
