"""Says which ranks' tensors make up each parameter, and which ranks' batches make up a step's."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tracker.analysis import phrases
from tracker.analysis.assessment import Placement, Whole
from tracker.analysis.majority import group_by
from tracker.analysis.steps import Parameter, Ranks
from tracker.analysis.topology.inference import Topology, merged
from tracker.analysis.topology.replicas import Basis

Name = tuple[str, str]  # of a model, and of a parameter in it


def wholes(topology: Topology, placements: Iterable[Placement]) -> Iterator[Whole]:
    """In the model's order. Of replicas the lowest rank counts, since only that one logs norms."""
    index, stages = topology.tensors, _stages(topology)
    rows = group_by(placements, lambda row: (row.model, row.parameter))
    holders: dict[Name, list[int]] = defaultdict(list)
    for rank, table in index.tables.items():
        for name, position in table.positions.items():
            holders[name].append(index.starts[rank] + position)
    repeated, diverged = _repeated_by_ties(topology), _diverged(topology)
    for name, tensors in holders.items():
        own = [tensor for tensor in tensors if tensor not in repeated]
        by_stage = group_by(own, lambda tensor: stages[index.ranks[tensor]])
        for stage, held in sorted(by_stage.items()):
            parameters = {index.ranks[tensor]: index[tensor] for tensor in held}
            ranks, doubt = _shards(parameters, rows[name])
            if doubt is None and not diverged.isdisjoint(held):
                doubt = "Its replicas have diverged"
            # Under ZeRO, ranks that hold replicas of the weights each update a part of them.
            updating = {one for rank in ranks for one in _partition(topology, rank, parameters)}
            yield Whole(
                topology.attempt.number,
                *name,
                stage=stage if len(by_stage) > 1 else None,
                ranks=ranks,
                updating_ranks=sorted(updating),
                trainable=any(p.trainable and p.optimizer is not None for p in parameters.values()),
                note=doubt and f"{doubt}; this is of {phrases.ranks(ranks)}.",
            )


def _shards(held: dict[int, Parameter], rows: Sequence[Placement]) -> tuple[list[int], str | None]:
    """One rank for each shard, and why their sum may not be the whole story."""
    for row in rows:
        if row.role in ("unknown", "copy") and not row.groups and len(held) > 1:
            return [min(held)], f"It differs between ranks ({row.reason})"
    groups = (ranks for row in rows if row.role == "copy" for ranks in row.groups)
    within = (tuple(rank for rank in ranks if rank in held) for ranks in groups)
    replicas = merged(ranks for ranks in within if ranks and not _are_shards(ranks, held))
    return sorted(held.keys() - {rank for ranks in replicas for rank in ranks[1:]}), None


def _are_shards(ranks: Ranks, held: dict[int, Parameter]) -> bool:
    """Declared shards can be equal, as those of a frozen norm's ones are."""
    axes = (axis for axis in held[ranks[0]].mesh if axis.placement != "replicate")
    return any(not set(ranks[1:]).isdisjoint(axis.ranks) for axis in axes)


def _partition(topology: Topology, rank: int, held: dict[int, Parameter]) -> Ranks:
    partition = held[rank].partition
    return (rank,) if partition is None else topology.tensors.tables[rank].groups[partition]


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
    sharing = {
        *(ranks for table in set(index.tables.values()) for ranks in table.groups if ranks),
        *(
            tuple(index.ranks[tensor] for tensor in group.tensors)
            for group in topology.groups.values()
            if not group.tie and (group.basis.is_certain or group.basis is Basis.PRESUMED)
        ),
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
    own = topology.tensors.tables[loading[0]].positions.keys(), stages[loading[0]]
    candidates = [
        rank
        for rank in loading
        if (peers is None or rank in peers)
        and (topology.tensors.tables[rank].positions.keys(), stages[rank]) == own
    ]
    steps = min(len(first.batches[rank]) for rank in candidates)
    parts = group_by(candidates, lambda r: (first.data_shards.get(r), *first.batches[r][:steps]))
    return sorted(ranks[0] for ranks in parts.values())
