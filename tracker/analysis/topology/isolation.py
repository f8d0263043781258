"""Finds ranks that each train a model of their own, rather than a shard or a replica of one.

Independent trials do that on purpose. Ranks that split one data set between them do not.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tracker.analysis.steps import Table
from tracker.analysis.topology import proofs
from tracker.analysis.topology.bonds import Basis, Split, classes_of, copies_of

if TYPE_CHECKING:
    from tracker.analysis.topology.inference import Topology


def isolated_ranks(topology: "Topology") -> frozenset[int]:
    """Those that show no sign of working on one model with another rank."""
    slots, traffic = topology.slots, topology.traffic
    sizes = {table: _sizes(table) for table in set(slots.tables.values()) if _is_plain(table)}
    ranks = {
        rank
        for rank, table in slots.tables.items()
        if table in sizes and not traffic.shares_work(rank, sizes[table])
    }
    ranks -= topology.intentions.averaging
    for bond in topology.bonds.values() if ranks else ():
        if bond.is_certain and len(bound := {slots.ranks[slot] for slot in bond.slots}) > 1:
            ranks -= bound
    # Different weights give one loss only as shards of one model.
    starts: dict[float, dict[int, str | None]] = defaultdict(dict)
    for rank, loss in topology.first_losses.items():
        starts[loss][rank] = topology.first_digests.get(rank)
    sharded = (start for start in starts.values() if len(set(start.values())) > 1)
    return frozenset(ranks.difference(*sharded))


def unequal_starts(topology: "Topology", isolated: frozenset[int]) -> Iterator[Split]:
    """Parameters that were never equal, on isolated ranks that are set up as data-parallel."""
    slots, history = topology.slots, topology.history
    alike: dict[object, list[int]] = defaultdict(list)
    for rank in sorted(isolated & topology.data_parts.keys() & topology.traffic.connected):
        model = tuple((p.model, p.name, p.shape) for p in slots.tables[rank].parameters)
        alike[model, topology.first_rules.get(rank)].append(rank)
    for ranks in alike.values():
        if len({topology.data_parts[rank] for rank in ranks}) < 2:
            continue
        held = (slot for rank in ranks for slot, _ in slots.of_rank(rank))
        marks = np.zeros(len(slots), np.uint16)
        for group in proofs.namesakes(
            slots, (slot for slot in held if history.first_step[slot] == 0)
        ):
            classes = classes_of(group, history.first)
            if len(classes) > 1 and not topology.is_named_shard(group[0]):
                copies = copies_of(slots, classes, history.first, history.first_norms, marks)
                yield Split(0, -1, Basis.SAME_MODEL, False, copies)


def _is_plain(table: Table) -> bool:
    return not any(len(p.ddp) > 1 or p.mesh or p.flat or p.local for p in table.parameters)


def _sizes(table: Table) -> set[int]:
    """The numbers of values with which weights or gradients would be sent: each, or all."""
    sizes = [math.prod(parameter.shape) for parameter in table.parameters]
    trained = (size for size, p in zip(sizes, table.parameters, strict=True) if p.trainable)
    return {*sizes, sum(sizes), sum(trained)} - {0, 1}
