"""Says which ranks' tensors make up each parameter, and which ranks' batches make up a step's."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tracker.analysis import phrases
from tracker.analysis.assessment import Placement, Whole
from tracker.analysis.majority import group_by
from tracker.analysis.steps import Parameter, Ranks
from tracker.analysis.topology.inference import Topology, merged
from tracker.analysis.topology.replicas import Basis
from tracker.analysis.topology.tensors import TensorIndex, Tensors


def wholes(topology: Topology, placements: Iterable[Placement]) -> Iterator[Whole]:
    """In the model's order. Of replicas the lowest rank counts, since only that one logs norms."""
    index, rows = topology.tensors, group_by(placements, lambda row: (row.model, row.parameter))
    of_rank, sizes = _stages(topology), [table.size for table in index.tables.values()]
    stages = np.array([of_rank[rank] for rank in index.tables], np.intp).repeat(sizes)
    is_repeated, has_diverged = np.zeros((2, len(index)), bool)
    is_repeated[list(_repeated_by_ties(topology))] = has_diverged[list(_diverged(topology))] = True
    is_trained = index.values(lambda p: p.trainable and p.optimizer is not None, bool)
    partitions = index.values(lambda p: -1 if p.partition is None else p.partition, np.intp)
    for name, tensors in index.holders().items():
        own = tensors[~is_repeated[tensors]]
        own_stages = sorted(set(stages[own].tolist()))
        for stage in own_stages:
            held = own[stages[own] == stage]
            shards, doubt = _shards(index, held, rows[name])
            if doubt is None and has_diverged[held].any():
                doubt = "Its replicas have diverged"
            ranks = index.ranks_of(shards)
            yield Whole(
                topology.attempt.number,
                *name,
                stage=stage if len(own_stages) > 1 else None,
                ranks=ranks,
                updating_ranks=_updating(index, shards, partitions),
                trainable=bool(is_trained[held].any()),
                note=doubt and f"{doubt}; this is of {phrases.ranks(ranks)}.",
            )


def _shards(
    index: TensorIndex, held: Tensors, rows: Sequence[Placement]
) -> tuple[Tensors, str | None]:
    """One tensor for each shard, and why their sum may not be the whole story."""
    for row in rows:
        if row.role in ("unknown", "copy") and not row.groups and len(held) > 1:
            return held[:1], f"It differs between ranks ({row.reason})"
    if not (groups := [ranks for row in rows if row.role == "copy" for ranks in row.groups]):
        return held, None
    holders = index.rank_array[held]
    on = dict(zip(holders.tolist(), held.tolist(), strict=True))
    within = filter(None, (tuple(filter(on.__contains__, ranks)) for ranks in groups))
    replicas = merged(ranks for ranks in within if not _are_shards(ranks, index[on[ranks[0]]]))
    return held[~np.isin(holders, [rank for ranks in replicas for rank in ranks[1:]])], None


def _are_shards(ranks: Ranks, first: Parameter) -> bool:
    """Declared shards can be equal, as those of a frozen norm's ones are."""
    axes = (axis for axis in first.mesh if axis.placement != "replicate")
    return any(not set(ranks[1:]).isdisjoint(axis.ranks) for axis in axes)


def _updating(index: TensorIndex, tensors: Tensors, partitions: NDArray[np.intp]) -> list[int]:
    """Under ZeRO, ranks that hold replicas of the weights each update a part of them."""
    ranks, numbers = index.rank_array[tensors], partitions[tensors]
    if not (is_part := numbers >= 0).any():
        return index.ranks_of(tensors)
    parts = zip(ranks[is_part].tolist(), numbers[is_part].tolist(), strict=True)
    groups = {id(own): own for own in (index.tables[rank].groups[n] for rank, n in parts)}
    return sorted(set(ranks[~is_part].tolist()).union(*groups.values()))


def _repeated_by_ties(topology: Topology) -> set[int]:
    """A later stage's tensors of a tied weight, unless the tie has broken."""
    ties = [g for g in topology.groups.values() if g.tie and g.basis.is_certain and not g.split]
    return {tensor for tie in ties for tensor in tie.tensors[1:]}


def _diverged(topology: Topology) -> set[int]:
    groups = (g for g in topology.groups.values() if g.split and not g.tie)
    suspected = (split.tensors_in(topology.tensors) for split in topology.suspects.found())
    return set[int]().union(*(group.tensors for group in groups), *suspected)


def _stages(topology: Topology) -> dict[int, int]:
    """Each rank's pipeline stage. Ranks that share parameters are of one, whatever they send."""
    index = topology.tensors
    declared = {id(ranks): ranks for table in index.tables.values() for ranks in table.groups}
    sharing = {*filter(None, declared.values())} | {
        tuple(map(index.ranks.__getitem__, group.tensors))
        for group in topology.groups.values()
        if not group.tie and (group.basis.is_certain or group.basis is Basis.PRESUMED)
    }
    first = {rank: ranks[0] for ranks in merged(sharing) for rank in ranks}
    stages: dict[int, int] = {}
    for rank in index.tables:
        if rank not in stages:
            linked = topology.traffic.pipeline(rank)
            order = sorted({first.get(one, one) for one in linked})
            stages |= {one: order.index(first.get(one, one)) for one in linked}
    return stages


def data_ranks(topology: Topology) -> list[int]:
    """One rank for each part of a step's data: tensor- and pipeline-parallel ranks share theirs."""
    first, stages = topology.first, _stages(topology)
    loading = sorted(first.batches.keys() & stages.keys())
    if not loading:
        return []
    declared = merged(topology.declared_data_parallel())
    peers = next((ranks for ranks in declared if loading[0] in ranks), None)
    own = topology.tensors.tables[loading[0]].common.names, stages[loading[0]]
    candidates = [
        rank
        for rank in loading
        if (peers is None or rank in peers)
        and (topology.tensors.tables[rank].common.names, stages[rank]) == own
    ]
    steps = min(len(first.batches[rank]) for rank in candidates)
    parts = group_by(candidates, lambda r: (first.data_shards.get(r), *first.batches[r][:steps]))
    return sorted(ranks[0] for ranks in parts.values())
