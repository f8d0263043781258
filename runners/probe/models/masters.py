"""Finds the parameters that hand-written master weights stand for."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ..device.tensors import local
from .naming import Model, class_name
from .registry import Slot

HEAD = 8  # values that are compared


class Original(NamedTuple):
    model: str
    name: str
    flattens: Sequence[str] = ()  # as in `ParameterRow`


Masters = dict[int, Original]


def find_masters(loose: list[Any], models: list[Model], held: set[int]) -> Masters:
    """By the id of each of an optimizer's tensors that is in no module and mirrors a parameter.

    Nothing links a master to its parameter. But a model has as many trainable parameters of each
    shape as there are masters of it, and a script copies them in order.
    """
    found: Masters = {}
    # One that an optimizer holds too has a master as the outer optimizer of DiLoCo keeps.
    for skipped in (held, set()):
        for model in models:
            left = [tensor for tensor in loose if id(tensor) not in found]
            own = _trainable(model, skipped)
            pairs = _pairs(left, own) if left else []
            needed = len(own) // 2 + 1 if skipped else max(len(own), 2)
            if len(pairs) >= needed and any(_is_in_use(*pair) for pair in pairs):
                name = f"{class_name(model.root)} masters"
                name += f"#{len(found)}" if any(one.model == name for one in found.values()) else ""
                found.update({id(tensor): Original(name, slot.name) for tensor, slot in pairs})
    for model in models:
        found.update(_flat_masters([one for one in loose if id(one) not in found], model, held))
    return found


def _flat_masters(loose: list[Any], model: Model, held: set[int]) -> Masters:
    """One for the whole model, or one for its matrices and one for the rest."""
    own = _trainable(model, held)
    matrices = [slot for slot in own if slot.parameter.dim() > 1]
    for groups in [own], [matrices, [slot for slot in own if slot.parameter.dim() <= 1]]:
        flat = {tensor.numel(): tensor for tensor in loose if tensor.dim() == 1}
        tensors = [flat.pop(sum(slot.parameter.numel() for slot in one), None) for one in groups]
        if len(own) > 1 and all(groups) and all(tensor is not None for tensor in tensors):
            name = f"{class_name(model.root)} masters"
            names = ([slot.name for slot in group] for group in groups)
            return {
                id(tensor): Original(name, f"{flattens[0]} to {flattens[-1]}", flattens)
                for tensor, flattens in zip(tensors, names)
            }
    return {}


def _trainable(model: Model, skipped: set[int]) -> list[Slot]:
    """A tied parameter comes once, under its first name."""
    slots: dict[int, Slot] = {}
    for slot in model.slots:
        if id(slot.parameter) not in skipped and slot.parameter.requires_grad:
            slots.setdefault(id(slot.parameter), slot)
    return list(slots.values())


def _is_in_use(tensor: Any, slot: Slot) -> bool:
    """The tensors of a layer that was replaced, which an optimizer may be left with, are not."""
    return tensor.grad is not None or tensor.element_size() > slot.parameter.element_size()


def _pairs(tensors: list[Any], slots: list[Slot]) -> list[tuple[Any, Slot]]:
    by_shape: dict[Hashable, tuple[list[Any], list[Slot]]] = {}
    for slot in slots:
        by_shape.setdefault(tuple(slot.parameter.shape), ([], []))[1].append(slot)
    for tensor in tensors:
        by_shape.get(tuple(tensor.shape), ([], []))[0].append(tensor)
    alike = (both for both in by_shape.values() if 0 < len(both[1]) <= len(both[0]))
    return [pair for own, places in alike for pair in _pairs_of_one_shape(own, places)]


def _pairs_of_one_shape(tensors: list[Any], slots: list[Slot]) -> list[tuple[Any, Slot]]:
    """Parameter groups can change the order, so equal values come first where they can be read."""
    dtype, pairs = slots[0].parameter.dtype, {}
    by_head: dict[Hashable, list[Any]] = {}
    for tensor in tensors:
        by_head.setdefault(_head(tensor, dtype), []).append(tensor)
    for place, slot in enumerate(slots):
        if (head := _head(slot.parameter, dtype)) is not None and by_head.get(head):
            pairs[place] = by_head[head].pop(0)
    taken = set(map(id, pairs.values()))
    rest = (tensor for tensor in tensors if id(tensor) not in taken)
    return [(pairs[at] if at in pairs else next(rest), slot) for at, slot in enumerate(slots)]


def _head(tensor: Any, dtype: Any) -> Hashable:
    """None on a GPU, which would have to be waited for."""
    values = local(tensor)
    if values is None or not values.is_cpu or values.is_sparse or not values.is_contiguous():
        return None
    return tuple(values.view(-1)[:HEAD].to(dtype).tolist())
