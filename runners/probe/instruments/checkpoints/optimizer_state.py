"""Describes an optimizer's state by digests, alike for a live optimizer and for a state dict."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ...checksums.definition import Measures
from ...checksums.dispatch import measure_any
from ...device.cuda import is_inherited
from ...device.readback import then
from ...device.tensors import local
from ...events import SavedOptimizer, SavedState
from ...log import pack
from ...models.optimizers import Engine, members, parameters_of
from ...models.state import state_tensors, states_by_id

_COUNTS = ("step", "steps", "step_count", "num_steps", "count", "t")  # as optimizers name it

# A parameter's position, a key, a dtype and a size; then a tensor, or a count that is a number.
Entry = tuple[int, str, str, int, Any]


def is_state_dict(value: Mapping[Any, Any]) -> bool:
    return isinstance(value.get("param_groups"), list) and isinstance(value.get("state"), Mapping)


def outline(state_dict: Mapping[str, Any]) -> SavedOptimizer:
    """Without reading a tensor."""
    return _outline(state_dict["param_groups"], len(state_dict["state"]))


def describe_saved(state_dict: Mapping[str, Any]) -> Any:
    """A `SavedOptimizer`, or a `Late` of one."""
    groups = [group for group in state_dict["param_groups"] if isinstance(group, Mapping)]
    keys = [key for group in groups for key in group.get("params", ()) if type(key) in (int, str)]
    names = [key if isinstance(key, str) else f"#{at}" for at, key in enumerate(keys)]
    return _describe(groups, names, list(map(state_dict["state"].get, keys)), ())


def describe_live(optimizer: Any, names: Mapping[int, str]) -> Any:
    """Likewise, with the tensors that it updates. `names` is by the id of a parameter."""
    updated, states = _updated_by(optimizer), states_by_id(optimizer)
    own = [names.get(id(tensor), f"#{at}") for at, tensor in enumerate(updated)]
    return _describe(optimizer.param_groups, own, [states.get(id(t)) for t in updated], updated)


def _updated_by(optimizer: Any) -> list[Any]:
    """An engine's master weights, or this rank's share under ZeroRedundancyOptimizer."""
    if isinstance(optimizer, Engine):
        inner = optimizer.optimizers()
    elif hasattr(shard := vars(optimizer).get("optim"), "param_groups"):
        inner = [shard]
    else:
        inner = members(optimizer)
    return [tensor for one in inner or [optimizer] for tensor in parameters_of(one)]


def _outline(groups: Sequence[Any], states: int) -> SavedOptimizer:
    first: Any = next(iter(groups), {})
    lr, initial = number(first.get("lr")), number(first.get("initial_lr"))
    return SavedOptimizer(states=states, lr=lr, initial_lr=initial)


def _describe(
    groups: Sequence[Any], names: list[str], states: list[Any], updated: Sequence[Any]
) -> Any:
    described = _outline(groups, sum(map(_is_filled, states)))
    first: Any = next(iter(groups), {})
    described.settings, described.parameters = sorted(map(str, first)), names
    tensors = [(at, "", tensor) for at, tensor in enumerate(updated)]
    counts: list[Entry] = []
    for at, state in enumerate(states):
        if _is_filled(state):
            tensors += [(at, key, tensor) for key, tensor in state_tensors(state)]
            # Apex's optimizers keep the count in the group.
            kept = (one[key] for one in (state, first) for key in _COUNTS if key in one)
            if isinstance(count := next(kept, None), (int, float)):
                counts.append((at, "step", "", 1, count))
    entries: list[Entry] = [
        (at, key, str(tensor.dtype).split(".")[-1], own.numel(), own)
        for at, key, tensor in tensors
        if (own := local(tensor)) is not None and not is_inherited(own)
    ]
    measures = measure_any([entry[-1] for entry in entries])
    layout = [(*entry[:-1], None) for entry in entries]
    return then(partial(_with_digests, described, layout, counts), measures)


def _is_filled(state: Any) -> bool:
    return isinstance(state, Mapping) and bool(state)


def _with_digests(
    described: SavedOptimizer, layout: list[Entry], counts: list[Entry], measures: Measures
) -> SavedOptimizer:
    columns: dict[tuple[str, str], list[tuple[int, int, int]]] = {}
    counts = list(counts)  # two threads may resolve the same `Late`
    for (at, key, dtype, size, _), digest, norm in zip(layout, *measures):
        if key == "step" and size == 1:  # a count, whose type a load may change
            counts.append((at, key, "", 1, norm))
        else:
            columns.setdefault((key, dtype), []).append((at, size, digest))
    if steps := [(at, 1, int(count)) for at, *_, count in counts if 0 <= count < 2**63]:
        columns["step", "int64"] = steps
    described.tensors = [
        SavedState(key=key, dtype=dtype, owners=owners, sizes=sizes, digests=digests)
        for (key, dtype), rows in columns.items()
        for owners, sizes, digests in [[pack(array("Q", values)) for values in zip(*rows)]]
    ]
    return described


def number(value: Any) -> float | None:
    return value if isinstance(value, (int, float)) and not isinstance(value, bool) else None
