"""The majority vote that tells which ranks differ from the rest."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

Voter = TypeVar("Voter")
Value = TypeVar("Value", bound=Hashable)


def group_by_value(votes: Iterable[tuple[Voter, Value]]) -> dict[Value, list[Voter]]:
    """The voters for each value, the largest group first. Equal sizes keep the votes' order."""
    groups: dict[Value, list[Voter]] = {}
    for voter, value in votes:
        groups.setdefault(value, []).append(voter)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def ranks_by_value(values: Mapping[int, Value]) -> dict[Value, list[int]]:
    """The largest group first, and among equal sizes the one with the lowest rank."""
    return group_by_value(sorted(values.items()))


def group_ranks(votes: Iterable[tuple[int, Value]]) -> dict[Value, list[int]]:
    """The ranks that share each value, in the order of their lowest."""
    return dict(sorted(ranks_by_value(dict(votes)).items(), key=lambda item: item[1]))


def majority(groups: Iterable[Collection[Voter]]) -> Collection[Voter]:
    """The single largest group. Empty in a tie, where no group can be taken to be right."""
    largest, second, *_ = [*sorted(groups, key=len, reverse=True), (), ()]
    return largest if len(largest) > len(second) else ()


def outliers(values: Mapping[int, Hashable]) -> tuple[int, ...]:
    """The ranks outside the majority, which is all of them in a tie."""
    return tuple(sorted(values.keys() - majority(ranks_by_value(values).values())))
