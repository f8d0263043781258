"""Tells the ranks that stand apart from the rest."""

from collections.abc import Hashable, Mapping


def camps(values: Mapping[int, Hashable]) -> dict[Hashable, list[int]]:
    """The ranks that have each value, the largest camp first."""
    found: dict[Hashable, list[int]] = {}
    for rank, value in sorted(values.items()):
        found.setdefault(value, []).append(rank)
    return dict(sorted(found.items(), key=lambda item: -len(item[1])))


def outvoted(values: Mapping[int, Hashable]) -> tuple[int, ...]:
    """The ranks outside the largest camp; all of them where there is no single largest."""
    largest, second, *_ = camps(values).values()
    return tuple(sorted(values if len(largest) == len(second) else values.keys() - largest))
