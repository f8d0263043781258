"""Grouping by value, and the majority vote that tells which ranks differ from the rest."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value", bound=Hashable)


def group_by(items: Iterable[Item], key: Callable[[Item], Value]) -> dict[Value, list[Item]]:
    groups: dict[Value, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def group_ranks(votes: Iterable[tuple[int, Value]]) -> dict[Value, list[int]]:
    """The ranks that share each value, in the order of their lowest."""
    values = dict(votes)
    return group_by(sorted(values), values.__getitem__)


def ranks_by_value(values: Mapping[int, Value]) -> dict[Value, list[int]]:
    """The largest group first, and among equal sizes the one with the lowest rank."""
    return dict(sorted(group_ranks(values.items()).items(), key=lambda item: -len(item[1])))


def majority(groups: Iterable[Collection[Item]]) -> Collection[Item]:
    """The single largest group. Empty in a tie, where no group can be taken to be right."""
    largest, second, *_ = [*sorted(groups, key=len, reverse=True), (), ()]
    return largest if len(largest) > len(second) else ()


def outliers(values: Mapping[int, Hashable]) -> tuple[int, ...]:
    """The ranks outside the majority, which is all of them in a tie."""
    return tuple(sorted(values.keys() - majority(ranks_by_value(values).values())))
