"""Finds where the script keeps many tensors, and whether it has set a bound on them."""

from __future__ import annotations

import functools
import gc
import re
import sys
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ...events import Container
from .reachable import DICTS, Reached, attributes, reachable, script_variables

MAX_OBJECTS, MAX_CONTAINERS = 2000, 8
MIN_ITEMS, MIN_BYTES = 8, 1 << 20
SAMPLED_ITEMS, MAX_PARTS, MAX_DEPTH = 6, 16, 3  # of a container, and within each of its items

_CACHE = type(functools.cache(len))
_CAPACITY = re.compile(r"capacity|(max|buffer|cache|memory|queue|replay)_?size|maxlen$")


def largest_containers(samples: int | None) -> list[Container]:
    """`samples` is the length of the dataset, whose cache holds each of them once."""
    reached = reachable(script_variables(), MAX_OBJECTS)
    found = (_describe(own, samples) for one in reached for own in (one, *_cached_methods(one)))
    large = (one for one in found if one and one.bytes >= MIN_BYTES)
    return sorted(large, key=lambda one: -one.bytes)[:MAX_CONTAINERS]


def _is_dataset(value: Any) -> bool:
    bases = type(value).__mro__
    return sys.modules["torch"].utils.data.Dataset in bases and any(
        "__len__" in vars(base) for base in bases
    )


def _cached_methods(one: Reached) -> Iterator[Reached]:
    for name, member in vars(type(one.value)).items() if _is_dataset(one.value) else ():
        if type(member) is _CACHE:
            yield Reached(f"{one.name}.{name}", member, one.value)


def _describe(one: Reached, samples: int | None) -> Container | None:
    value, kind = one.value, type(one.value)
    if kind is _CACHE:
        _, _, capacity, count = value.cache_info()
        # A cache with a bound refers to its results itself, and one without through a dict.
        held = gc.get_referents(value)
        own = next((part for part in held if type(part) is dict and len(part) == count), {})
        items = [*islice(own.values(), SAMPLED_ITEMS), *held[: SAMPLED_ITEMS * bool(capacity)]]
    elif kind in (list, deque, *DICTS):
        capacity, count = getattr(value, "maxlen", None), len(value)
        items = list(islice(reversed(value.values() if kind in DICTS else value), SAMPLED_ITEMS))
    else:
        return None
    if count < MIN_ITEMS:
        return None
    # What the items share counts for the first, which is left out.
    seen: set[int] = set()
    sizes = [_bytes(item, seen, MAX_DEPTH) for item in items][1:]
    if not (largest := max(sizes, key=lambda size: sum(size.values()), default=None)):
        return None
    size, on_gpu = count * sum(largest.values()), largest[True] > largest[False]
    return Container(one.name, count, size, capacity or _capacity(one.owner, samples), on_gpu)


def _capacity(owner: Any, samples: int | None) -> int | None:
    declared = (one for name, one in attributes(owner).items() if _CAPACITY.search(name))
    capacity = next((one for one in declared if type(one) is int and one > 0), None)
    return capacity or (samples if _is_dataset(owner) else None)


def _bytes(value: Any, seen: set[int], depth: int) -> Counter[bool]:
    """By whether they are on a GPU."""
    torch, kind = sys.modules["torch"], type(value)
    found: Counter[bool] = Counter()
    if id(value) in seen:
        return found
    seen.add(id(value))
    if kind is torch.Tensor and value.layout is torch.strided:
        if (storage := value.untyped_storage())._cdata not in seen:
            seen.add(storage._cdata)
            found[value.is_cuda] = storage.nbytes()
    elif kind is bytes or kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        found[False] = len(value) if kind is bytes else value.nbytes
    elif depth:
        if issubclass(kind, tuple):  # a named one too
            value = list(islice(tuple.__iter__(value), MAX_PARTS))
        elif kind is not list:
            value = list(
                islice((value if kind in DICTS else attributes(value)).values(), MAX_PARTS)
            )
        for part in value[:MAX_PARTS]:
            found += _bytes(part, seen, depth - 1)
    return found
