"""Which ranks are data-parallel peers: they hold the same part of the model and split the data."""

from collections import defaultdict
from collections.abc import Iterable

from tracker.analysis.steps import Table
from tracker.analysis.topology.inference import Topology


def data_peers(topology: Topology) -> list[tuple[int, ...]]:
    """By DDP and FSDP where they say. Otherwise, ranks that began with the same weights."""
    tables = {id(table): table for table in topology.slots.tables.values()}.values()
    if declared := {ranks for table in tables for ranks in _declared(table)}:
        return _joined(declared)
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, digest in sorted(topology.first_digests.items()):
        if rank in topology.traffic.connected:
            alike[digest].append(rank)
    pipeline = topology.traffic.pipeline
    return [
        tuple(ranks)
        for ranks in alike.values()
        if len(ranks) > 1 and ranks[1] not in pipeline(ranks[0])
    ]


def _declared(table: Table) -> list[tuple[int, ...]]:
    groups = [parameter.ddp for parameter in table.parameters]
    groups += [axis.ranks for p in table.parameters for axis in p.mesh if axis.data_parallel]
    return [ranks for ranks in {id(ranks): ranks for ranks in groups}.values() if len(ranks) > 1]


def _joined(groups: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Groups that overlap, as the two axes of HSDP do, become one."""
    of_rank: dict[int, frozenset[int]] = {}
    for ranks in groups:
        joined = frozenset(ranks).union(*{of_rank[rank] for rank in ranks if rank in of_rank})
        of_rank.update(dict.fromkeys(joined, joined))
    return sorted(tuple(sorted(ranks)) for ranks in set(of_rank.values()))
