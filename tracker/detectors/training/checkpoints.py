"""Pairs the tensors of a checkpoint with the parameters that they stand for."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracker.analysis.steps import Parameter
from tracker.runners.probe.events import Event
from tracker.runners.probe.models.registry import WRAPPER_NAMES

_WRAPPERS = {"module", *WRAPPER_NAMES}


class Entry(NamedTuple):
    """A tensor of a checkpoint, with the positions of the parameters that it could be."""

    place: int
    digest: int
    positions: list[int]


def entries(event: Event, parameters: Sequence[Parameter]) -> Iterator[Entry]:
    """A key is a parameter's name behind any prefix, such as `state_dict.model.`."""
    named: dict[tuple[str, tuple[int, ...], str], list[int]] = {}
    for position, parameter in enumerate(parameters):
        for name in (parameter.name, *parameter.aliases):
            named.setdefault((name, parameter.shape, parameter.dtype), []).append(position)
    for place, (key, shape, dtype, digest) in enumerate(event.get("tensors", ())):
        keys = ((name, tuple(shape), dtype) for name in endings(key))
        if positions := next(filter(None, map(named.get, keys)), None):
            yield Entry(place, int(digest, 16), positions)


def endings(key: str) -> Iterator[str]:
    """The names that a key may stand for, the longest first."""
    parts = [part for part in key.split(".") if part not in _WRAPPERS]
    return (".".join(parts[start:]) for start in range(len(parts)))
