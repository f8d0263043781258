"""Judges parameters that were merely equal at the start, and parted at their first update.

Copies whose gradients are not reduced look like that. So do shards that start as one constant, and
experts that share a seed. What two ranks have in common otherwise tells most of them apart.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tracker.detectors.topology.bonds import Split
from tracker.detectors.topology.declarations import is_named_per_rank
from tracker.detectors.topology.inference import Topology
from tracker.logs.records import Parameter

_MOST_PAIRS = 4  # tried for one parameter
_PATIENCE_STEPS = 100  # for the first averaging under hand-written local SGD, and for collectives


@dataclass(frozen=True)
class Suspicion:
    split: Split
    tie: bool  # the same embedding on two stages, rather than replicas
    reason: str


class Suspicions:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._splits: list[Split] = []
        self._step = 0
        self._judged: tuple[object, list[Suspicion]] = (None, [])

    def see(self, step: int, splits: list[Split]) -> None:
        self._step = step
        self._splits += splits

    def upheld(self) -> list[Suspicion]:
        topology = self._topology
        if not self._splits:
            return []
        patient = self._step < self._splits[0].step + _PATIENCE_STEPS and not topology.attempt.over
        facts = topology.version, topology.traffic.version, len(topology.intentions.averaging)
        if self._judged[0] != (facts, patient):
            self._judged = (facts, patient), list(self._judge(patient))
        return self._judged[1]

    def _judge(self, patient: bool) -> Iterator[Suspicion]:
        topology, pairs = self._topology, {}
        certain: dict[int, list[frozenset[int]]] = defaultdict(list)
        firsts = {split.classes[0][0].rank for split in self._splits}
        for bond in topology.bonds.values():
            if bond.is_certain and not bond.tie:
                members = frozenset(bond.slots)
                for rank in firsts.intersection(map(topology.slots.ranks.__getitem__, members)):
                    certain[rank].append(members)
        for split in self._splits:
            first = split.classes[0][0]
            if patient and first.rank not in topology.traffic.heard:
                continue
            for other, *_ in split.classes[1 : 1 + _MOST_PAIRS]:
                key = first.rank, other.rank
                if key not in pairs:
                    pairs[key] = _Pair(topology, *key, certain[first.rank], patient)
                if verdict := pairs[key].judge(first.name, other.name):
                    yield Suspicion(split, *verdict)
                    break


@dataclass
class _Pair:
    topology: Topology
    rank: int
    other: int
    certain: list[frozenset[int]]  # the first rank's bonds
    patient: bool

    def judge(self, name: str, other_name: str) -> tuple[bool, str] | None:
        topology, traffic = self.topology, self.topology.traffic
        own, others = self._named(self.rank, name), self._named(self.other, other_name)
        if own is None or others is None or self.rank not in traffic.connected:
            return None
        parameter, constant = topology.slots[own], topology.history.constant[own]
        if name != other_name or self._are_stages:
            embeds = any("Embedding" in topology.slots[slot].module for slot in (own, others))
            reason = "An embedding that two stages hold is usually tied."
            return (True, reason) if embeds and not constant and self._are_stages else None
        if parameter.flat or parameter.local or is_named_per_rank(name):
            return None
        if self.rank in traffic.exchanging or self.rank in topology.intentions.averaging:
            return None
        if self._shards:
            if _module(name) in {_module(shard.name) for shard in self._shards}:
                return None
            if constant and not self._spans_the_model(parameter):
                return None
            return False, "These ranks hold shards of other layers, and this one looks whole."
        if self._same_loss is not False:  # shards that were all made from one seed
            return None
        if self._copies:
            return False, "These ranks keep their other parameters equal."
        if self.patient:
            return None
        return False, "These ranks began with the same model, and have never been made equal."

    def _named(self, rank: int, name: str) -> int | None:
        return self._names[rank].get(name)

    @cached_property
    def _names(self) -> dict[int, dict[str, int]]:
        of_rank = self.topology.slots.of_rank
        return {r: {p.name: slot for slot, p in of_rank(r)} for r in (self.rank, self.other)}

    @cached_property
    def _common(self) -> list[tuple[int, int]]:
        others = self._names[self.other]
        return [(s, others[name]) for name, s in self._names[self.rank].items() if name in others]

    @cached_property
    def _are_stages(self) -> bool:
        in_line = self.other in self.topology.traffic.pipeline(self.rank)
        return in_line or len(self._common) < len(self._names[self.rank])

    @cached_property
    def _copies(self) -> list[Parameter]:
        others = dict(self._common)
        bound = (
            own for bond in self.certain for own in bond & others.keys() if others[own] in bond
        )
        return [self.topology.slots[own] for own in sorted(set(bound))]

    @cached_property
    def _shards(self) -> list[Parameter]:
        first, slots = self.topology.history.first, self.topology.slots
        differing = (slots[own] for own, other in self._common if first[own] != first[other])
        return [parameter for parameter in differing if parameter not in self._copies]

    @cached_property
    def _same_loss(self) -> bool | None:
        own, other = map(self.topology.first_losses.get, (self.rank, self.other))
        return None if own is None or other is None else own == other

    def _spans_the_model(self, parameter: Parameter) -> bool:
        """Whether a vector is as wide as the model, and cannot be as wide as a shard."""
        matrices = [shard.shape for shard in self._shards if len(shard.shape) == 2]
        if len(parameter.shape) != 1 or not matrices or matrices[0][0] == matrices[0][1]:
            return False
        # The first sharded layer splits its outputs, and takes the whole width as its input.
        widths = {size for copy in self._copies for size in copy.shape} or {matrices[0][1]}
        return parameter.shape[0] in widths and parameter.shape[0] != matrices[0][0]


def _module(name: str) -> str:
    return name.rpartition(".")[0] or name
