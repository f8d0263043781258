"""Puts an attempt's topology into words: its axes, and what each parameter is and why."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.assessment import Compared, Placement, Whole
from tracker.analysis.silence import is_silenced
from tracker.analysis.steps import Parameter
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.replicas import Basis, ReplicaGroup
from tracker.analysis.topology.tensors import Tensors
from tracker.analysis.topology.wholes import data_ranks, wholes

_ISOLATED = "on ranks that exchange no weights or gradients"
_AVERAGED = "made equal between steps, as under local SGD"


class Layout:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._placements: tuple[object, list[Placement]] = (None, [])
        self._wholes: tuple[object, list[Whole]] = (None, [])
        self._data_ranks: tuple[object, list[int]] = (None, [])
        self._name: tuple[object, str] = (None, "")

    def name(self) -> str:
        """Such as `dp2 × tp2 × pp2`, or `dp2 training + 2 inference`."""
        topology = self._topology
        seen = len(topology.first.losses), len(topology.first.digests), topology.attempt.world_size
        inference = [process.rank for process in topology.attempt.inference]
        version = (topology.version, topology.traffic.version, seen, inference)
        if self._name[0] != version:
            sizes = self._axes({rank for rank in inference if rank is not None})
            axes = " × ".join(f"{axis}{size}" for axis, size in sizes.items() if size > 1)
            roles = f"{axes or 1} training + {len(inference)} inference"
            self._name = version, roles if inference else axes or "single"
        return self._name[1]

    def _axes(self, inference: set[int]) -> dict[str, int]:
        """Of the ranks that train."""
        topology = self._topology
        world_size, tables = topology.attempt.world_size - len(inference), topology.tensors.tables
        if not tables:
            return {"ranks": world_size}
        rank, table = next(iter(tables.items()))
        peers = next((ranks for ranks in topology.data_parallel_groups() if rank in ranks), (rank,))
        axes = {"dp": len(peers)}
        for axis in (axis for parameter in table.parameters for axis in parameter.mesh):
            if not set(axis.ranks) <= set(peers):
                axes[axis.name or "tp"] = len(axis.ranks)
        left = world_size // math.prod(axes.values())
        stages = len({table.common.names for table in tables.values()})
        stages = max(stages, len(topology.traffic.pipeline(rank) - inference))
        stages = stages if left and left % stages == 0 else 1
        if left // stages > 1:
            rest = self._undeclared_axis(rank, stages)
            axes[rest] = axes.get(rest, 1) * (left // stages)
        axes["pp"] = axes.get("pp", 1) * stages
        return axes if math.prod(axes.values()) == world_size else {"ranks": world_size}

    def _undeclared_axis(self, rank: int, stages: int) -> str:
        topology = self._topology
        losses = list(topology.first.losses.values())
        if any(parameter.flat for parameter in topology.tensors.tables[rank].parameters):
            return "dp"
        if rank in topology.traffic.uses_all_to_all:
            return "ep"
        if len(set(losses)) < len(losses):
            return "tp"
        has_replicas = any(g.basis.is_certain and not g.tie for g in topology.groups.values())
        return "dp" if has_replicas and stages == 1 and len(losses) > 1 else "ranks"

    def placements(self) -> list[Placement]:
        topology, suspects = self._topology, self._topology.suspects
        averaged = len(topology.intended.averaged_ranks)
        version = topology.version, suspects.found(), suspects.isolated_ranks(), averaged
        if self._placements[0] != version:
            self._placements = version, list(self._place())
        return self._placements[1]

    def wholes(self) -> list[Whole]:
        topology, placements = self._topology, self.placements()
        version = self._placements[0], topology.traffic.version, [*topology.tensors.tables.values()]
        if self._wholes[0] != version:
            self._wholes = version, list(wholes(topology, placements))
        return self._wholes[1]

    def data_ranks(self) -> list[int]:
        topology = self._topology
        batches = sum(map(len, topology.first.batches.values()))
        version = topology.version, topology.traffic.version, batches
        if self._data_ranks[0] != version:
            self._data_ranks = version, data_ranks(topology)
        return self._data_ranks[1]

    def compared(self) -> Iterator[Compared]:
        """Without ranks that only seemed to have replicas, or whose findings are silenced."""
        attempt, groups = self._topology.attempt, dict[int, list[int]]()
        for row in self.placements():
            kind = "tied_weight_desync" if row.role == "tied" else "replica_desync"
            is_off = kind in (attempt.run.settings.silence or ())
            if row.groups and not is_off and not is_silenced(attempt.run, kind, row.parameter):
                groups.update((id(ranks), ranks) for ranks in row.groups)
        replicated = set[int]().union(*groups.values())
        for ranks, ranges in self._topology.compared.items():
            if own := sorted(ranks & replicated):
                yield from (Compared(attempt.number, own, r[0], r[-1], r.step) for r in ranges)

    def counts(self) -> tuple[int, int]:
        """How many parameters there are, and how many of them are compared with a replica."""
        names = {(row.model, row.parameter) for row in self.placements()}
        return len(names), len(self._replicated() - self._unreadable())

    def _replicated(self) -> set[tuple[str, str]]:
        return {(row.model, row.parameter) for row in self.placements() if row.groups}

    def _unreadable(self) -> set[tuple[str, str]]:
        tables = {table.common for table in self._topology.tensors.tables.values()}
        return {key for table in tables for key in table.unreadable}

    def not_checked(self) -> Iterator[str]:
        if unreadable := sorted(name for _, name in self._unreadable()):
            yield f"{phrases.listed(unreadable)}: a tensor subclass that shows no inner tensors."
        if len(self._topology.tensors.tables) < 2:
            return
        replicated, left = self._replicated(), defaultdict(list)
        for row in self.placements():
            if (row.model, row.parameter) not in replicated or row.role == "unknown":
                left[_why_unchecked(row)].append(row.parameter)
        yield from (f"{phrases.listed(names)}: {why}" for why, names in left.items())

    def _place(self) -> Iterator[Placement]:
        topology, index = self._topology, self._topology.tensors
        suspected = (
            ReplicaGroup(tuple(own), split.basis, split.tie)
            for split in topology.suspects.found()
            if (own := split.tensors_in(index))
        )
        groups: dict[tuple[str, str], list[ReplicaGroup]] = defaultdict(list)
        for group in (*topology.groups.values(), *suspected):
            for tensor in group.tensors if group.tie else group.tensors[:1]:
                parameter = index.common(tensor)
                groups[parameter.model, parameter.name].append(group)
        isolated = topology.suspects.isolated_ranks()
        for key, tensors in index.holders().items():
            rows = list(self._as_replicas(groups[key]))
            # A tie says nothing of one name's tensors, unless it is between just those.
            is_placed = any(not g.tie or {*tensors.tolist()} <= {*g.tensors} for g in groups[key])
            if not is_placed or _is_sharded(index[tensors[0]]):
                rows.append((*self._without_replicas(tensors, isolated), []))
            yield from (Placement(topology.attempt.number, key[0], key[1], *row) for row in rows)

    def _as_replicas(
        self, groups: list[ReplicaGroup]
    ) -> Iterator[tuple[str, str, list[list[int]]]]:
        """The role, the reason and the ranks, for each basis of one parameter's groups."""
        index, weakness = self._topology.tensors, list(Basis).index
        covered: list[set[int]] = []
        rows: dict[tuple[bool, Basis], list[list[int]]] = defaultdict(list)
        for group in sorted(groups, key=lambda g: (g.tie, weakness(g.basis), -len(g.tensors))):
            # What is left of a group that split adds nothing to it.
            if not any(group.tensors[0] in one and one >= {*group.tensors} for one in covered):
                covered.append(set(group.tensors))
                rows[group.tie, group.basis].append(index.ranks_of(np.array(group.tensors)))
        for (tie, basis), members in rows.items():
            yield "tied" if tie else "copy", basis.value, sorted(members)

    def _without_replicas(self, tensors: Tensors, isolated: frozenset[int]) -> tuple[str, str]:
        """The role and the reason."""
        topology = self._topology
        parameter = topology.tensors[tensors[0]]
        if topology.is_named_shard(tensors[0]):
            return "shard", "named by --shards"
        if parameter.flat:
            return "shard", "a flat slice, as FSDP1 and ZeRO keep"
        if _is_sharded(parameter):
            return "shard", "sharded on its device mesh"
        if len(tensors) == 1:
            return "single", "held by one rank"
        if parameter.local:
            return "shard", "ignored by DistributedDataParallel"
        ranks = set(topology.tensors.rank_array[tensors].tolist())
        if ranks <= topology.intended.averaged_ranks:
            return "copy", _AVERAGED
        if ranks <= isolated:
            return "unknown", _ISOLATED
        first = topology.history.first[tensors]
        if (first != first[0]).any():
            return "shard", "different from the start"
        if topology.history.constant[tensors[0]]:
            return "shard", "one constant at the start, and different since its first update"
        return "unknown", "equal at the start, and different since its first update"


def _why_unchecked(row: Placement) -> str:
    if row.reason == _AVERAGED:
        return "the script averages them between steps, so they are meant to differ."
    if row.reason == _ISOLATED:
        return (
            "the ranks exchange no weights or gradients, so each trains a model of its own. If "
            "they are meant to be replicas, pass --copies."
        )
    if row.role == "unknown":
        return "nothing shows whether they are replicas or shards. Pass --copies or --shards."
    return "no other rank holds a replica. `tracker compare` checks them against another run."


def _is_sharded(parameter: Parameter) -> bool:
    return any(axis.placement != "replicate" and len(axis.ranks) > 1 for axis in parameter.mesh)
