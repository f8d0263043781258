"""Picks the modules that are the user's models, and names their parameters as the user would."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from .registry import Slot, is_hidden, is_wrapper


class Model(NamedTuple):
    root: Any
    slots: list[Slot]

    @property
    def ids(self) -> set[int]:
        return {id(slot.parameter) for slot in self.slots}


def class_name(module: Any) -> str:
    """The user's own class, behind torch's wrappers and the subclass that FSDP2 makes."""
    while inner := [child for name, child in module._modules.items() if is_hidden(module, name)]:
        module = inner[0]
    name: str = type(module).__name__
    return name.removeprefix("FSDP") if is_fsdp2(module) else name


def member(members: Any, name: str) -> Any:
    """One of a module's `_parameters` or `_buffers`, which under TorchScript have no `get`."""
    try:
        return members[name]
    except KeyError:
        return None


def all_models(modules: list[Any]) -> list[Model]:
    """Each outermost module: those that DDP or FSDP manage first, and then the smallest."""
    children = {id(child) for module in modules for child in module._modules.values()}
    # Between forward and backward FSDP2 has gathered whole tensors in its modules; take its shards.
    shards = {
        (id(info.module), info.param_name): shard.sharded_param
        for shard in fsdp_parameters(modules)
        for info in [shard._module_info]
    }
    roots = [module for module in modules if id(module) not in children or _is_stage(module)]
    candidates = [Model(root, list(_slots(root, shards))) for root in roots]
    return sorted(candidates, key=lambda model: (not _is_distributed(model.root), len(model.slots)))


def find_models(modules: list[Any], held: set[int]) -> list[Model]:
    """The fewest and smallest models that cover the held parameters, then any other in training."""
    candidates = all_models(modules)
    ids = [model.ids for model in candidates]
    chosen, unnamed = [], set(held)
    while unnamed and candidates:
        best = max(range(len(candidates)), key=lambda index: len(ids[index] & unnamed))
        if ids[best].isdisjoint(unnamed):
            break
        chosen.append(candidates[best])
        unnamed -= ids[best]
    covered = {key for model in chosen for key in model.ids}
    for model, own in zip(candidates, ids):
        learning = (slot.parameter.grad is not None for slot in model.slots)
        if own.isdisjoint(covered) and any(learning):
            chosen.append(model)
            covered |= own
    return chosen


def fsdp_parameters(modules: list[Any]) -> Iterator[Any]:
    """FSDP2's own record of each parameter that it manages."""
    for module in modules:
        if is_fsdp2(module):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None)
            for group in [state._fsdp_param_group] if groups is None else groups:
                yield from group.fsdp_params if group else ()


def is_fsdp2(module: Any) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _is_distributed(module: Any) -> bool:
    return is_wrapper(module) or is_fsdp2(module)


def _is_stage(module: Any) -> bool:
    """A piece of a traced pipeline, whose parents add prefixes to the user's names."""
    return type(module).__name__ in ("GraphModule", "InterpreterModule") and any(
        node.op == "call_module" and not str(node.target).startswith("submod_")
        for node in module.graph.nodes
    )


def named_modules(
    module: Any, prefix: str = "", above: frozenset[int] = frozenset()
) -> Iterator[tuple[str, Any]]:
    """It and each module in it, with the prefix of their names. Torch's wrappers add nothing."""
    yield prefix, module
    below = above | {id(module)} if module._modules else above
    for name, child in module._modules.items():
        if child is not None and id(child) not in above:
            inner = prefix if is_hidden(module, name) else f"{prefix}{name}."
            yield from named_modules(child, inner, below)


def _slots(root: Any, shards: dict[Any, Any]) -> Iterator[Slot]:
    for prefix, module in named_modules(root):
        for attribute, parameter in module._parameters.items():
            parameter = shards.get((id(module), attribute), parameter)
            if parameter is not None and parameter.is_leaf:
                yield Slot(prefix + attribute, module, attribute, parameter)
