"""Experts that go by one name on several ranks: `experts.0` on rank 1 may be `experts.2`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from tracker.compare.layouts import divisors
from tracker.compare.parameters import NUMBER, FullParam
from tracker.compare.shards import Shard

Counts = dict[str, int]  # how many numbers follow each start of a name, whose own numbers are `#`
# Of each parameter that may be an expert's: where its name has the expert's number, and how many
# experts a rank has. None where the name does not tell.
Locals = dict[FullParam, tuple[re.Match[str], int] | None]


def is_expert(param: FullParam) -> bool:
    return param.row.local or "expert" in param.name.lower()


def told_apart(own: Sequence[FullParam], other: Sequence[FullParam]) -> Iterator[list[FullParam]]:
    """`own` under each way in which its ranks may hold different experts.

    Each comes with the experts numbered in rank order, and then as they are, for their content to
    tell what they are.
    """
    local = _locals(own, other)
    ranks: dict[int, set[int]] = {}
    for param in local:
        ranks.setdefault(param.stage, set()).update(param.ranks)
    size = min(map(len, ranks.values()), default=1)
    for count in divisors(size)[1:]:
        for stride in divisors(size // count):
            places = {
                rank: index // stride % count
                for stage in ranks.values()
                for index, rank in enumerate(sorted(stage))
            }
            if all(len(_places_of(s, places)) == 1 for param in local for s in param.shards):
                if any(local.values()):
                    yield list(_split(own, local, places))
                yield list(_split(own, dict.fromkeys(local), places))


def _locals(own: Sequence[FullParam], other: Sequence[FullParam]) -> Locals:
    ours, theirs, names = _counts(own), _counts(other), {param.name for param in other}
    found: Locals = {}
    for param in own:
        if len(param.shards) < 2 or param.ranks <= set(param.row.ddp):
            continue
        uneven = [
            (at, ours[key])
            for at, key in _numbers(param)
            if theirs.get(key, 0) not in (0, ours[key])
        ]
        # Where the names tell of experts, any other count differs because of a pipeline's stages.
        if "expert" in param.name.lower():
            uneven = [one for one in uneven if one[0].start() > param.name.lower().find("expert")]
        if uneven or (is_expert(param) and param.name not in names):
            found[param] = uneven[-1] if uneven else None
    return {param: at for param, at in found.items() if is_expert(param)} or found


def _numbers(param: FullParam) -> Iterator[tuple[re.Match[str], str]]:
    for number in NUMBER.finditer(param.name):
        yield number, NUMBER.sub("#", param.name[: number.start()])


def _counts(params: Sequence[FullParam]) -> Counts:
    found: dict[str, set[str]] = {}
    for param in params:
        for number, key in _numbers(param):
            found.setdefault(key, set()).add(number[0])
    return {key: len(numbers) for key, numbers in found.items()}


def _places_of(shard: Shard, places: dict[int, int]) -> set[int]:
    """Of the ranks that hold it, and those that are declared to hold the same parameter."""
    ranks = {*shard.ranks, *shard.row.ddp, *(r for axis in shard.row.mesh for r in axis.ranks)}
    return {places[rank] for rank in ranks if rank in places}


def _split(own: Sequence[FullParam], local: Locals, places: dict[int, int]) -> Iterator[FullParam]:
    """In the order of the whole model: all of one rank's experts in a layer, then the next's."""
    for are_local, neighbours in groupby(own, local.__contains__):
        params = list(neighbours)
        if not are_local:
            yield from params
            continue
        for place in sorted(set(places.values())):
            for param in params:
                if shards := tuple(s for s in param.shards if places[s.ranks[0]] == place):
                    name = _renumbered(param.name, local[param], place)
                    yield replace(param, shards=shards, expert_rank=place, global_name=name)


def _renumbered(name: str, at: tuple[re.Match[str], int] | None, place: int) -> str | None:
    if at is None:
        return None
    number, count = at
    return f"{name[: number.start()]}{int(number[0]) + place * count}{name[number.end() :]}"
