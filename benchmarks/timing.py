"""Compares on a machine whose speed drifts: the contenders take turns, and their totals count."""

import multiprocessing
import resource
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def interleave(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The mean of what each contender's turn returns. Every other round runs backwards."""
    totals = dict.fromkeys(turns, 0.0)
    for number in range(rounds):
        for name in list(turns)[:: -1 if number % 2 else 1]:
            totals[name] += turns[name]()
    return {name: total / rounds for name, total in totals.items()}


def seconds(action: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    action()
    return clock() - began


def noise(one: float, again: float) -> str:
    """How far the same thing differs from itself."""
    return f"noise {abs(one - again) / min(one, again):.1%}"


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """For a measure that imports, pins itself to a core or reads its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_of_children() -> float:
    """A clock for `seconds`: the CPU time of the processes that have been waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
