"""Phrases that the findings about waiting share."""

import signal
from collections.abc import Collection, Hashable, Iterable
from typing import TypeVar

from tracker.analysis import phrases

K = TypeVar("K", bound=Hashable)


def doing(ranks: Collection[int], one: str, several: str) -> str:
    """`rank 1 waits` or `ranks 0-1 wait`."""
    return f"{phrases.ranks(ranks)} {one if len(ranks) == 1 else several}"


def grouped(pairs: Iterable[tuple[int, K]]) -> dict[K, list[int]]:
    """The ranks that share each value, in the order of their lowest."""
    groups: dict[K, list[int]] = {}
    for rank, value in sorted(pairs, key=lambda pair: pair[0]):
        groups.setdefault(value, []).append(rank)
    return groups


def odd_ones(groups: Iterable[Collection[int]]) -> list[int]:
    """The ranks outside the one largest group; all of them where no group is the largest."""
    ordered = sorted(groups, key=len, reverse=True)
    if len(ordered) > 1 and len(ordered[0]) > len(ordered[1]):
        del ordered[0]
    return sorted({rank for group in ordered for rank in group})


def after(steps: int) -> str:
    if steps < 2:
        return "after its first step" if steps else "before its first step"
    return f"after {phrases.step(steps)} steps"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ending(code: int | None) -> str:
    """`exited with code 1` or `died of SIGKILL`."""
    if code is None:
        return "died without a word"
    return f"died of {signal_name(-code)}" if code < 0 else f"exited with code {code}"
