"""Puts an attempt's topology into words: its axes, and what each parameter is and why."""

import math
from collections import defaultdict
from collections.abc import Iterator

from tracker.analysis import phrases
from tracker.analysis.assessment import Compared, Placement
from tracker.analysis.findings import Kind
from tracker.analysis.silence import is_silenced, matches
from tracker.analysis.steps import Parameter
from tracker.analysis.topology.bonds import Basis, Bond
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.peers import data_peers

_ISOLATED = "on ranks that exchange no weights or gradients"
_AVERAGED = "made equal between steps, as under local SGD"


class Layout:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._placements: tuple[object, list[Placement]] = (None, [])
        self._isolated: frozenset[int] = frozenset()
        self._name: tuple[object, str] = (None, "")

    def name(self) -> str:
        """Such as `dp2 × tp2 × pp2`."""
        topology = self._topology
        seen = len(topology.first_losses), len(topology.first_digests), topology.attempt.world_size
        version = (topology.version, topology.traffic.version, seen)
        if self._name[0] != version:
            axes = [f"{axis}{size}" for axis, size in self._axes().items() if size > 1]
            self._name = version, " × ".join(axes) or "single"
        return self._name[1]

    def _axes(self) -> dict[str, int]:
        topology = self._topology
        world_size, tables = topology.attempt.world_size, topology.slots.tables
        if not tables:
            return {"ranks": world_size}
        rank, table = next(iter(tables.items()))
        peers = next((ranks for ranks in data_peers(topology) if rank in ranks), (rank,))
        axes = {"dp": len(peers)}
        for axis in (axis for parameter in table.parameters for axis in parameter.mesh):
            if not set(axis.ranks) <= set(peers):
                axes[axis.name or "tp"] = len(axis.ranks)
        left = world_size // math.prod(axes.values())
        distinct = {id(table): table for table in tables.values()}.values()
        stages = len({frozenset(table.positions) for table in distinct})
        stages = max(stages, len(topology.traffic.pipeline(rank)))
        stages = stages if left and left % stages == 0 else 1
        if left // stages > 1:
            rest = self._undeclared_axis(rank, stages)
            axes[rest] = axes.get(rest, 1) * (left // stages)
        axes["pp"] = axes.get("pp", 1) * stages
        return axes if math.prod(axes.values()) == world_size else {"ranks": world_size}

    def _undeclared_axis(self, rank: int, stages: int) -> str:
        topology = self._topology
        losses = list(topology.first_losses.values())
        if any(parameter.flat for parameter in topology.slots.tables[rank].parameters):
            return "dp"
        if rank in topology.traffic.exchanging:
            return "ep"
        if len(set(losses)) < len(losses):
            return "tp"
        bound = any(bond.is_certain and not bond.tie for bond in topology.bonds.values())
        return "dp" if bound and stages == 1 and len(losses) > 1 else "ranks"

    def placements(self) -> list[Placement]:
        topology, suspicions = self._topology, self._topology.suspicions
        facts = suspicions.upheld(), suspicions.isolated(), len(topology.intentions.averaging)
        if self._placements[0] != (topology.version, facts):
            self._placements = (topology.version, facts), list(self._place())
        return self._placements[1]

    def compared(self) -> Iterator[Compared]:
        """Without ranks that only seemed to have replicas, or of which no finding would tell."""
        attempt, groups = self._topology.attempt, set[tuple[int, ...]]()
        for row in self.placements():
            kind = Kind.TIED_WEIGHT_DESYNC if row.role == "tied" else Kind.REPLICA_DESYNC
            is_off = kind in (attempt.run.settings.silence or ())
            if not is_off and not is_silenced(attempt.run, kind, row.parameter):
                groups.update(map(tuple, row.groups))
        return self._topology.comparisons.rows(attempt.number, set().union(*groups))

    def counts(self) -> tuple[int, int]:
        """How many parameters there are, and how many of them are compared with a copy."""
        names = {(row.model, row.parameter) for row in self.placements()}
        return len(names), len(self._replicated() - self._unreadable())

    def _replicated(self) -> set[tuple[str, str]]:
        return {(row.model, row.parameter) for row in self.placements() if row.groups}

    def _unreadable(self) -> set[tuple[str, str]]:
        tables = set(self._topology.slots.tables.values())
        return {key for table in tables for key in table.unreadable}

    def not_checked(self) -> Iterator[str]:
        if unreadable := sorted(name for _, name in self._unreadable()):
            yield f"{phrases.listed(unreadable)}: a tensor subclass that shows no inner tensors."
        if len(self._topology.slots.tables) < 2:
            return
        replicated, left = self._replicated(), defaultdict(list)
        for row in self.placements():
            if (row.model, row.parameter) not in replicated or row.role == "unknown":
                left[_why_unchecked(row)].append(row.parameter)
        yield from (f"{phrases.listed(names)}: {why}" for why, names in left.items())

    def _place(self) -> Iterator[Placement]:
        topology = self._topology
        slots, number = topology.slots, topology.attempt.number
        self._isolated = topology.suspicions.isolated()
        holders: dict[tuple[str, str], list[int]] = defaultdict(list)
        for rank, table in slots.tables.items():
            start = slots.starts[rank]
            for key, position in table.positions.items():
                holders[key].append(start + position)
        bonds: dict[tuple[str, str], dict[tuple[bool, Basis], list[Bond]]] = defaultdict(dict)
        suspected = (
            Bond(tuple(members), one.split.basis, one.split.tie)
            for one in topology.suspicions.upheld()
            if (members := one.split.slots_in(slots))
        )
        for bond in (*topology.bonds.values(), *suspected):
            for slot in bond.slots if bond.tie else bond.slots[:1]:
                key = slots[slot].model, slots[slot].name
                bonds[key].setdefault((bond.tie, bond.basis), []).append(bond)
        for key, members in holders.items():
            rows = list(self._bound(bonds[key]))
            # A tie says nothing of one name's holders, unless it is between just those.
            bound = (bond for own in bonds[key].values() for bond in own)
            is_told = any(not bond.tie or {*members} <= {*bond.slots} for bond in bound)
            if not is_told or _is_sharded(slots[members[0]]):
                rows.append((*self._unbound(members), []))
            yield from (Placement(number, key[0], key[1], *row) for row in rows)

    def _bound(
        self, bonds: dict[tuple[bool, Basis], list[Bond]]
    ) -> Iterator[tuple[str, str, list[list[int]]]]:
        ranks = self._topology.slots.ranks
        told: list[set[int]] = []
        for tie, basis in sorted(bonds, key=lambda key: (key[0], list(Basis).index(key[1]))):
            groups = []
            # What is left of a bond that split adds nothing to it.
            for bond in sorted(bonds[tie, basis], key=lambda bond: -len(bond.slots)):
                if not any(bond.slots[0] in larger and larger >= {*bond.slots} for larger in told):
                    told.append(set(bond.slots))
                    groups.append(sorted({ranks[slot] for slot in bond.slots}))
            if groups:
                yield "tied" if tie else "copy", basis.value, sorted(groups)

    def _unbound(self, members: list[int]) -> tuple[str, str]:
        topology = self._topology
        parameter = topology.slots[members[0]]
        if matches(parameter.name, topology.attempt.run.settings.shards or ()):
            return "shard", "named by --shards"
        if parameter.flat:
            return "shard", "a flat slice, as FSDP1 and ZeRO keep"
        if _is_sharded(parameter):
            return "shard", "sharded on its device mesh"
        if len(members) == 1:
            return "single", "held by one rank"
        if parameter.local:
            return "shard", "ignored by DistributedDataParallel"
        ranks = {topology.slots.ranks[slot] for slot in members}
        if ranks <= topology.intentions.averaging:
            return "copy", _AVERAGED
        if ranks <= self._isolated:
            return "unknown", _ISOLATED
        first = topology.history.first[members]
        if (first != first[0]).any():
            return "shard", "different from the start"
        if topology.history.constant[members[0]]:
            return "shard", "one constant at the start, and different since its first update"
        return "unknown", "equal at the start, and different since its first update"


def _why_unchecked(row: Placement) -> str:
    if row.reason == _AVERAGED:
        return "the script averages them between steps, so they are meant to drift."
    if row.reason == _ISOLATED:
        return (
            "the ranks exchange no weights or gradients, so each trains a model of its own. If "
            "they are meant to be replicas, say so with --copies."
        )
    if row.role == "unknown":
        return (
            "nothing shows whether the ranks hold copies or shards. Say which with --copies or "
            "--shards."
        )
    return "no other rank holds a replica. `tracker compare` checks them against another run."


def _is_sharded(parameter: Parameter) -> bool:
    return any(axis.placement != "replicate" and len(axis.ranks) > 1 for axis in parameter.mesh)
