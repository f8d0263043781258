"""The bonds between parameters of different names that are, or may be, one weight."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tracker.analysis.topology.bonds import Basis, Bond
from tracker.analysis.topology.history import History
from tracker.analysis.topology.slots import Slots


def tie_bonds(slots: Slots, history: History, new: Sequence[int]) -> Iterator[Bond]:
    """Each bond is a pair, so that a rank that leaves its replicas does not break every tie."""
    known: dict[frozenset[str], list[int]] = defaultdict(list)
    alike: dict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
    for slot in new:
        parameter = slots[slot]
        if parameter.tied:
            known[frozenset(parameter.tied)].append(slot)
        if len(parameter.shape) > 1 and not history.constant[slot]:
            alike[int(history.first[slot]), parameter.shape].append(slot)
    for members in known.values():
        yield from _known_pairs(members, slots, history)
    # Stages that are built apart make their copies equal by a broadcast or a seed.
    for members in alike.values():
        by_name = _by(members, (slots[slot].name for slot in members))
        if len(by_name) == 2 and not any(slots[own[0]].tied for own in by_name):
            first, second = by_name
            if {slots.ranks[slot] for slot in first}.isdisjoint(slots.ranks[s] for s in second):
                yield from _pairs(first, second, Basis.CANDIDATE)


def _known_pairs(members: list[int], slots: Slots, history: History) -> Iterator[Bond]:
    def by_first_name(group: list[int]) -> list[list[int]]:
        return _by(group, (slots[slot].tied[0] for slot in group))

    # A tied weight may also be sharded. Then only equal shards belong together.
    equal = [by_first_name(group) for group in _by(members, history.first[members].tolist())]
    paired = [names for names in equal if len(names) > 1]
    # A script that gave one of them a tensor with other values meant to untie them.
    if not paired and not any(slots[slot].replaced or slots[slot].flat for slot in members):
        pieces = ((slots[slot].shape, slots[slot].offset) for slot in members)
        paired = [by_first_name(group) for group in _by(members, pieces)]
    for first, *others in paired:
        for other in others:
            yield from _pairs(first, other, Basis.TIED)


def _pairs(first: list[int], second: list[int], basis: Basis) -> Iterator[Bond]:
    for index in range(max(len(first), len(second))):
        pair = first[index % len(first)], second[index % len(second)]
        yield Bond(tuple(sorted(pair)), basis, tie=True)


def _by(members: list[int], keys: Iterable[object]) -> list[list[int]]:
    groups: dict[object, list[int]] = defaultdict(list)
    for slot, key in zip(members, keys, strict=True):
        groups[key].append(slot)
    return list(groups.values())
