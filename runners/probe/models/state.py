"""Lists what is kept beside the weights: a model's buffers, and an optimizer's state.

The tensors are the job's own, and may be DTensors or other subclasses: read them with
`measure_any` or `local`, and keep none.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from .naming import named_modules
from .optimizers import Engine, members

MAX_DEPTH, MAX_ITEMS = 3, 16  # of the dicts and lists within one parameter's state

_key = itemgetter(0)


class Buffer(NamedTuple):
    name: str  # as `named_buffers()` of the unwrapped model gives it
    module: Any
    attribute: str
    tensor: Any

    @property
    def is_persistent(self) -> bool:
        """Whether `state_dict` has it."""
        return self.attribute not in getattr(self.module, "_non_persistent_buffers_set", ())


class StateTensor(NamedTuple):
    position: int  # of its parameter
    key: str  # such as `exp_avg`; with dots where it is nested, as in `factors.0`
    tensor: Any


def buffers_of(model: Any) -> list[Buffer]:
    """One that several modules share comes once, under its first name."""
    found: dict[int, Buffer] = {}
    for prefix, module in named_modules(model):
        for attribute, tensor in module._buffers.items():
            if tensor is not None:
                found.setdefault(id(tensor), Buffer(prefix + attribute, module, attribute, tensor))
    return list(found.values())


def state_of(optimizer: Any, parameters: Sequence[Any]) -> list[StateTensor]:
    """What it keeps on this rank for each of these, by position and then by key.

    A `None` among them is passed over. Torch's step counts are tensors too, under `step`.
    """
    states = states_by_id(optimizer)
    return [
        StateTensor(position, key, tensor)
        for position, parameter in enumerate(parameters)
        if id(parameter) in states
        for key, tensor in state_tensors(states[id(parameter)])
    ]


def states_by_id(optimizer: Any) -> dict[int, Any]:
    """Each entry of `state`, by the id of its tensor."""
    return {id(key): state for one in state_holders(optimizer) for key, state in one.state.items()}


def state_holders(optimizer: Any) -> list[Any]:
    """The optimizers that keep its state, within containers, engines and wrappers.

    Indexing their `state`, which is a defaultdict, would add an entry.
    """
    if isinstance(optimizer, Engine):
        inner = optimizer.optimizers()
    elif (inner := members(optimizer))[0] is optimizer:
        if getattr(optimizer, "state", None):
            return inner
        shard = vars(optimizer).get("optim")  # as ZeroRedundancyOptimizer has
        inner = [shard] if hasattr(shard, "param_groups") else []
    return [holder for one in inner for holder in state_holders(one)]


def state_tensors(state: Any) -> list[tuple[str, Any]]:
    """The tensors in one parameter's state, live or from a `state_dict`, in the order of keys."""
    tensor = sys.modules["torch"].Tensor
    if type(state) is dict:  # what nearly every optimizer keeps
        flat = [pair for pair in state.items() if type(pair[0]) is str and type(pair[1]) is tensor]
        if len(flat) == len(state):
            return sorted(flat, key=_key)
    return sorted(_nested(state, "", MAX_DEPTH), key=_key)


def _nested(value: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, sys.modules["torch"].Tensor):
        yield key, value
    elif depth and isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value[:MAX_ITEMS])
        for name, item in items:
            if isinstance(name, (str, int)):
                yield from _nested(item, f"{key}.{name}" if key else str(name), depth - 1)
