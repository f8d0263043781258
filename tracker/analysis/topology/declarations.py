"""The bonds that follow from what DDP, DTensor and the user declare."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

from tracker.analysis.silence import matches
from tracker.analysis.steps import Axis, Parameter
from tracker.analysis.topology.bonds import Basis, Bond
from tracker.analysis.topology.slots import Slots

_PER_RANK = re.compile(r"expert|moe|local|personal|private|per_?rank", re.IGNORECASE)
_EXPERT_AXIS = re.compile(r"^ep|expert", re.IGNORECASE)


@cache
def is_named_per_rank(name: str) -> bool:
    """A router sits among the experts, and is the same for all."""
    return bool(_PER_RANK.search(name)) and not re.search("router|gating", name)


def declared_bonds(slots: Slots, copies: Sequence[str], shards: Sequence[str]) -> Iterator[Bond]:
    # Equal lists of ranks are mostly one object, and hashing a thousand ranks per slot is slow.
    numbers: dict[int, int] = {}
    distinct: dict[tuple[int, ...], int] = {}

    def number(ranks: tuple[int, ...]) -> int:
        if id(ranks) not in numbers:
            numbers[id(ranks)] = distinct.setdefault(ranks, len(distinct))
        return numbers[id(ranks)]

    found: dict[tuple[Basis, object], list[int]] = defaultdict(list)
    for rank, table in slots.tables.items():
        axes = {axis.name: axis for p in table.parameters for axis in p.mesh}.values()
        model_axes = [axis for axis in axes if _splits_the_model(axis)]
        for slot, parameter in slots.of_rank(rank):
            if shards and matches(parameter.name, shards):
                continue
            identity = (parameter.model, parameter.name, parameter.shape, parameter.offset)
            if copies and matches(parameter.name, copies):
                found[Basis.USER, identity].append(slot)
            for basis, ranks in _groups(parameter, model_axes):
                found[basis, (identity, number(ranks))].append(slot)
    for (basis, _), members in found.items():
        if len(members) > 1:
            yield Bond(tuple(members), basis)


def _splits_the_model(axis: Axis) -> bool:
    return not axis.data_parallel and len(axis.ranks) > 1 and not _EXPERT_AXIS.search(axis.name)


def _groups(parameter: Parameter, axes: list[Axis]) -> Iterator[tuple[Basis, tuple[int, ...]]]:
    if parameter.ddp:
        yield Basis.DDP, parameter.ddp
    for axis in parameter.mesh:
        if axis.placement == "replicate":
            yield Basis.MESH, axis.ranks
    if not axes or parameter.local or parameter.flat or is_named_per_rank(parameter.name):
        return
    # Tensor parallelism leaves norms as plain tensors, which nothing declares to be copies.
    for axis in axes:
        if all(own.ranks != axis.ranks for own in parameter.mesh):
            yield Basis.PRESUMED, axis.ranks
