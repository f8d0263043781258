"""Knows every live module, and which parameters were once one tensor."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ..core import Instrument

WRAPPER_NAMES = {
    *("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"),
    *("_forward_module", "_original_module"),  # Lightning's and Fabric's
}
# Classes that hold the user's model under the name `module`. Adapters add their frameworks'.
WRAPPERS: set[type | str] = {"DistributedDataParallel", "DataParallel"}
# Wrappers that hold it under another name.
WRAPPED_AS: dict[type, str] = {}

_NO_NAMES: frozenset[str] = frozenset()


def is_wrapper(module: Any) -> bool:
    return any(kind in WRAPPERS or kind.__name__ in WRAPPERS for kind in type(module).__mro__)


def is_hidden(module: Any, child: str) -> bool:
    """Whether a child's name is a wrapper's, and so no part of the user's name for a parameter."""
    if child in WRAPPER_NAMES or WRAPPED_AS.get(type(module)) == child:
        return True
    return child == "module" and is_wrapper(module)


class Slot(NamedTuple):
    """A place in a model where a parameter sits."""

    name: str
    module: Any
    attribute: str
    parameter: Any


class Node:
    """Where a module first stood. It outlives the module, which a pipeline split may delete."""

    __slots__ = ("built", "name", "parent", "replaced", "ties")

    def __init__(self) -> None:
        self.parent: Node | None = None
        self.name = ""
        self.built = False  # by its constructor, not by a copy
        self.ties: dict[str, list[tuple[Node, str]]] = {}
        self.replaced: frozenset[str] = _NO_NAMES

    def path(self, leaf: str) -> tuple[Node, str]:
        """The outermost module above this one, and the dotted name of `leaf` in it."""
        node, names = self, [leaf]
        while node.parent is not None and len(names) < 64:
            names.append(node.name)
            node = node.parent
        return node, ".".join(name for name in reversed(names) if name)


class ModuleRegistry(Instrument):
    name = "modules"
    library = "torch"

    def attach(self) -> None:
        # By id, since a module may define `__eq__`; and no reference to a parameter, since even
        # a weak one makes `swap_tensors` fail.
        self._modules: dict[int, tuple[weakref.ref[Any], Node]] = {}
        self._first_owners: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._ties: list[list[tuple[Node, str]]] = []
        self._searched = False
        self.is_late = self.library in sys.modules  # so modules may have been made unseen
        self.registrations = 0  # grows whenever any model may have changed
        self.watched: set[int] = set()
        self.changed = False  # one of the watched modules got a new child or parameter
        self.probe.when_imported(self, self.library, self._hook)

    def _hook(self, torch: Any) -> None:
        hooks, listen = torch.nn.modules.module, self.probe.listener
        hooks.register_module_module_registration_hook(listen(self, self._child))
        hooks.register_module_parameter_registration_hook(listen(self, self._parameter))
        self.probe.wrap(self, torch.nn.Module, "__setstate__", after=self._copied)

    def _node(self, module: Any) -> Node:
        key, modules = id(module), self._modules
        self.registrations += 1
        if key not in modules:
            modules[key] = (weakref.ref(module, partial(modules.pop, key)), Node())
        return modules[key][1]

    def _copied(self, _: None, module: Any, state: Any) -> None:
        self._node(module)

    def _child(self, module: Any, name: str, child: Any) -> None:
        parent = self._node(module)
        self.changed |= id(module) in self.watched
        if child is not None and (node := self._node(child)).parent is None:
            node.parent, node.name = parent, "" if is_hidden(module, name) else name

    def _parameter(self, module: Any, name: str, parameter: Any) -> None:
        node, previous = self._node(module), module._parameters.get(name)
        if previous is parameter or parameter is None:
            return
        self.changed |= id(module) in self.watched
        if previous is None:  # the last model's last step comes before whatever this one begins
            self.probe.tell("catch_up")
        node.built = node.built or previous is None
        if name in node.ties:
            node.replaced |= {name}
        owner_ref, owner_name = self._first_owners.get(id(parameter), (None, ""))
        owner = None if owner_ref is None else owner_ref()
        if owner is None or owner._parameters.get(owner_name) is not parameter:
            self._first_owners[id(parameter)] = (weakref.ref(module), name)
            return
        first = self._node(owner)
        if owner_name not in first.ties:
            first.ties[owner_name] = [(first, owner_name)]
            self._ties = [*self._ties[-255:], first.ties[owner_name]]
        tie = node.ties[name] = first.ties[owner_name]
        if (node, name) not in tie:
            tie.append((node, name))
        first.replaced -= {owner_name}
        node.replaced -= {name}

    def modules(self) -> list[Any]:
        found = (reference() for reference, _ in list(self._modules.values()))
        return [module for module in found if module is not None and "_modules" in vars(module)]

    def search(self) -> bool:
        """Find modules made before the probe was installed. It is slow, so it happens once."""
        if self._searched:
            return False
        self._searched = True
        base = sys.modules[self.library].nn.Module
        for found in gc.get_objects():
            if issubclass(type(found), base):  # `isinstance` would wake up lazy proxies
                self._node(found)
        return True

    def tie(self, slot: Slot) -> tuple[Sequence[str], bool]:
        """The `tied` and `replaced` fields of a parameter's row."""
        node, attribute = self._node(slot.module), slot.attribute
        if attribute in node.ties:
            root, own = node.path(attribute)
            names = _names(node.ties[attribute], root)
        elif node.built:
            return (), False
        else:  # a copied or traced module is known by its name alone
            own = slot.name
            candidates = (_names(tie, tie[0][0].path("")[0]) for tie in self._ties)
            names = next((names for names in candidates if own in names), set())
        if len(names) < 2:
            return (), False
        return [own, *sorted(names - {own})], attribute in node.replaced


def _names(tie: list[tuple[Node, str]], root: Node) -> set[str]:
    paths = (node.path(attribute) for node, attribute in tie)
    return {path for top, path in paths if top is root}
