"""Describes the buffers that replicas may have to share, and finds them again. It holds none."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..events import BufferRow
from .buffer_use import Use, getters_of, use_of
from .naming import class_name, member, named_modules
from .state import Buffer, buffers_of


class BufferSlot(NamedTuple):
    module: weakref.ref[Any]
    attribute: str
    row: BufferRow  # without its shape, its dtype and whether it is sampled, which may change

    def tensor(self) -> Any:
        """A script may put a new tensor in the old one's place."""
        module = self.module()
        return None if module is None else member(module._buffers, self.attribute)


def has_own_statistics(module: Any) -> bool:
    """torch's batch and instance norms, and their subclasses."""
    return isinstance(module, sys.modules["torch"].nn.modules.batchnorm._NormBase)


def with_weightless(models: dict[str, Any], modules: list[Any]) -> dict[str, Any]:
    """The models, and the modules outside them that have no parameter, as a loss may be."""
    children = {id(child) for module in modules for child in module._modules.values()}
    found, taken = dict(models), children | set(map(id, models.values()))
    for module in {id(module): module for module in modules if id(module) not in taken}.values():
        if next(module.parameters(), None) is None and buffers_of(module):
            base = class_name(module)
            names = (base if n == 1 else f"{base}#{n}" for n in range(1, len(found) + 2))
            found[next(name for name in names if name not in found)] = module
    return found


def slots_of(name: str, model: Any) -> Iterator[BufferSlot]:
    """Without those that each rank has for itself, or that the model only writes to."""
    buffers = [
        one for one in buffers_of(model) if not has_own_statistics(one.module) or _is_frozen(one)
    ]
    if not buffers:
        return
    modules = list(named_modules(model))
    by_prefix = dict(modules)  # a wrapper gives way to the module in it
    nearest = _nearest_parameters(modules)
    broadcast, ignored = _under_ddp([module for _, module in modules])
    for buffer in buffers:
        if id(buffer.tensor) in ignored or _is_sharded(buffer.tensor):
            continue
        prefixes = _prefixes(buffer.name)
        use = _use(buffer, [by_prefix[prefix] for prefix in prefixes[1:] if prefix in by_prefix])
        if use is not Use.WRITTEN:
            row = BufferRow(model=name, name=buffer.name, shape=(), dtype="")
            row.module, row.feeds_output = class_name(buffer.module), use is Use.OUTPUT
            row.beside = next((nearest[prefix] for prefix in prefixes if prefix in nearest), None)
            row.persistent, row.broadcast = buffer.is_persistent, id(buffer.tensor) in broadcast
            yield BufferSlot(weakref.ref(buffer.module), buffer.attribute, row)


def _is_frozen(buffer: Buffer) -> bool:
    """Whether it is a statistic that a norm in eval mode applies."""
    return not buffer.module.training and buffer.attribute in ("running_mean", "running_var")


def _prefixes(name: str) -> list[str]:
    """Of the modules that a name lies in, the innermost first."""
    parts = name.split(".")[:-1]
    return ["".join(f"{part}." for part in parts[:depth]) for depth in range(len(parts), -1, -1)]


def _nearest_parameters(modules: list[tuple[str, Any]]) -> dict[str, str]:
    """By the prefix of a module, the name of the first parameter in it."""
    nearest: dict[str, str] = {}
    for prefix, module in modules:
        own = next((name for name, one in module._parameters.items() if one is not None), None)
        for above in _prefixes(prefix) if own else ():
            nearest.setdefault(above, f"{prefix}{own}")
    return nearest


def _use(buffer: Buffer, above: list[Any]) -> Use:
    if has_own_statistics(buffer.module):
        return Use.OUTPUT
    kind: type = type(buffer.module)
    training = buffer.module.training
    own = use_of(kind, buffer.attribute, training)
    if own is Use.OUTPUT or not above:
        return own
    owner = buffer.name.split(".")[-2]
    names = [buffer.attribute, *getters_of(kind, buffer.attribute, training)]
    outer: list[tuple[type, bool]] = [(type(module), module.training) for module in above]
    return max(own, *(use_of(one, name, mode, owner) for one, mode in outer for name in names))


def _under_ddp(modules: list[Any]) -> tuple[set[int], set[int]]:
    """The ids of the buffers that DDP broadcasts, and of those that it was told to ignore."""
    kind = sys.modules["torch"].nn.parallel.DistributedDataParallel
    broadcast, ignored = set(), set()
    for ddp in (module for module in modules if isinstance(module, kind)):
        for name, tensor in ddp.module.named_buffers():
            if name in ddp.parameters_to_ignore:
                ignored.add(id(tensor))
            elif ddp.broadcast_buffers:
                broadcast.add(id(tensor))
    return broadcast, ignored


def _is_sharded(tensor: Any) -> bool:
    return not all(one.is_replicate() for one in getattr(tensor, "placements", ()))
