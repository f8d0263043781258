"""Judges parameters that nothing declares, and that no update has shown to be replicas.

Some were merely equal at the start, and diverged at their first update.
Copies whose gradients are not reduced look like that. So do shards that start as one constant, and
experts that share a seed. What two ranks have in common otherwise tells most of them apart.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from tracker.analysis import phrases
from tracker.analysis.steps import Parameter
from tracker.analysis.topology.bonds import Basis, Split
from tracker.analysis.topology.declarations import is_named_per_rank
from tracker.analysis.topology.isolation import isolated_ranks, unequal_starts

if TYPE_CHECKING:
    from tracker.analysis.topology.inference import Topology

_MOST_PAIRS = 4  # tried for one parameter
_PATIENCE_STEPS = 100  # for the first averaging under hand-written local SGD, and for collectives
_FEWEST_STEPS = 3  # by then, ranks that share their work have been seen to


@dataclass(frozen=True)
class Suspicion:
    split: Split  # a tie, where two stages hold the same embedding
    reason: str


class Suspicions:
    def __init__(self, topology: "Topology") -> None:
        self._topology = topology
        self._splits: list[Split] = []
        self._facts: object = None
        self._upheld: list[Suspicion] = []
        self._isolated: frozenset[int] = frozenset()

    def see(self, splits: Iterable[Split]) -> None:
        self._splits += (replace(split, basis=Basis.SUSPECTED) for split in splits)

    def upheld(self) -> list[Suspicion]:
        """The earliest first."""
        self._review()
        return self._upheld

    def isolated(self) -> frozenset[int]:
        """The ranks that each train a model of their own."""
        self._review()
        return self._isolated if self._topology.step >= _FEWEST_STEPS else frozenset()

    def _review(self) -> None:
        topology = self._topology
        began = self._splits[0].step if self._splits else 0
        patient = topology.step < began + _PATIENCE_STEPS and not topology.attempt.over
        seen = topology.intentions.averaging, topology.first_losses, topology.data_parts
        facts = topology.version, topology.traffic.version, *map(len, seen)
        facts += patient, min(topology.step, _FEWEST_STEPS)
        if self._facts == facts:
            return
        self._facts = facts
        self._isolated = isolated_ranks(topology) if len(topology.slots.tables) > 1 else frozenset()
        judging = not patient and topology.step >= _FEWEST_STEPS
        self._upheld = list(self._never_joined()) if judging else []
        if self._splits:
            told = {suspicion.split for suspicion in self._upheld}
            self._upheld += (one for one in self._judge(patient) if one.split not in told)

    def _never_joined(self) -> Iterator[Suspicion]:
        """Ranks that were neither seeded alike nor wrapped in DDP."""
        splits = list(unequal_starts(self._topology, self._isolated))
        ranks = {copy.rank for split in splits for copy in split.copies}
        splits += (s for s in self._splits if not s.tie and s.classes[0][0].rank in ranks)
        reason = (
            f"{phrases.sentence(phrases.ranks(ranks))} have the same model and split one data set "
            "with a DistributedSampler"
        )
        return (Suspicion(split, reason) for split in splits)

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
                    isolated = self._isolated.issuperset(key)
                    pairs[key] = _Pair(topology, *key, certain[first.rank], patient, isolated)
                if verdict := pairs[key].judge(first.name, other.name):
                    tie, reason = verdict
                    yield Suspicion(replace(split, tie=True) if tie else split, reason)
                    break


@dataclass
class _Pair:
    topology: "Topology"
    rank: int
    other: int
    certain: list[frozenset[int]]  # the first rank's bonds
    patient: bool
    isolated: bool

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
        rules = topology.first_rules
        if self.isolated and (self._shards or rules.get(self.rank) != rules.get(self.other)):
            return None  # trials, each with a seed or settings of its own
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
