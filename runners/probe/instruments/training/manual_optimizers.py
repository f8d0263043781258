"""Stand-in optimizers for a loop that has none, over the weights that its passes reach.

Those are a model's parameters, or else bare tensors.
"""

from __future__ import annotations

import re
import sys
import weakref
from itertools import zip_longest
from typing import Any, Callable

from ...device.tensors import autograd_nodes
from ...models.naming import is_fsdp2
from ...models.optimizers import Engine
from ...models.registry import ModuleRegistry

Callback = Callable[[Any], None]

MAX_OPTIMIZERS = 16
MAX_NODES = 4096
# Which input of a product is its weight.
_WEIGHT_AT = {"Addmm": 2, "Mm": 1, "Mv": 1, "Addmv": 2, "Convolution": 1}
_NODE = re.compile(r"(\w+?)Backward\d*")


class _Model:
    """Its parameters are found through their modules: a weak reference breaks `swap_tensors`."""

    def __init__(self, root: Any, freed: Callback) -> None:
        self.root = weakref.ref(root, freed)
        parts = list(root.modules())
        self._slots = [
            (weakref.ref(part, freed), name) for part in parts for name in part._parameters
        ]
        # These change their weights in the forward pass.
        self._renormed = [weakref.ref(part) for part in parts if vars(part).get("max_norm")]
        # FSDP and ZeRO 3 swap whole parameters and shards around each pass.
        self.is_sharded = any(map(is_fsdp2, parts)) or any(
            hasattr(parameter, mark)
            for parameter in self.parameters()
            for mark in ("_is_flat_param", "_fsdp_flattened", "ds_id")
        )

    def parameters(self) -> list[Any]:
        found = (
            part._parameters.get(name) for ref, name in self._slots if (part := ref()) is not None
        )
        return [one for one in found if one is not None and one.is_leaf]

    def is_whole(self) -> bool:
        return self.root() is not None and all(part() is not None for part, _ in self._slots)

    def changed_in_forward(self) -> set[int]:
        parts = (reference() for reference in self._renormed)
        return {id(one) for part in parts if part is not None for one in part._parameters.values()}


class ManualOptimizer(Engine):
    """Stands in for the optimizer that the script does not have."""

    kind = "by hand"
    applies_grad = True
    holds_loosely = True  # a generator's pass also reaches its critic, which stays the other's

    def __init__(self, models: list[_Model], tensors: list[Any], freed: Callback) -> None:
        super().__init__(self)
        self.models, self._tensors = models, [weakref.ref(one, freed) for one in tensors]
        self.is_bare = not models
        # From a pass until its update, since a function may end with that and free the model.
        # They are let go when it does, so they live no longer for it.
        self._kept: list[Any] = []
        self.is_ending = False

    def keep(self) -> None:
        self._kept = [
            one.detach().requires_grad_() if self.is_bare else one for one in self.parameters()
        ]

    def let_go(self) -> None:
        self._kept, self.is_ending = [], False

    def settings(self) -> list[dict[str, Any]]:
        return [{}]

    def trained(self) -> list[list[Any]]:
        return [self.parameters()]

    def parameters(self) -> list[Any]:
        live = [reference() for reference in self._tensors]
        if self.is_ending:
            pairs = zip_longest(live, self._kept)
            return [kept if one is None else one for one, kept in pairs]
        found = [one for model in self.models for one in model.parameters()]
        return list({id(one): one for one in (*found, *live) if one is not None}.values())

    def changed_in_forward(self) -> set[int]:
        return {key for model in self.models for key in model.changed_in_forward()}

    def is_whole(self) -> bool:
        has_tensors = all(reference() is not None for reference in self._tensors)
        return has_tensors and all(model.is_whole() for model in self.models)


class ManualOptimizers:
    def __init__(self, registry: ModuleRegistry, on_freed: Callable[[], None]) -> None:
        self._registry, self._on_freed = registry, on_freed
        self._models: list[_Model] = []
        self._listed_at = -1
        self.known: list[ManualOptimizer] = []

    def _freed(self, _: Any) -> None:
        self._listed_at = 0
        self._on_freed()

    def _live_models(self) -> list[_Model]:
        if self._listed_at != self._registry.registrations:
            if self._listed_at < 0 and self._registry.is_late:
                self._registry.search()
            self._listed_at = self._registry.registrations
            modules = self._registry.modules()
            children = {id(child) for module in modules for child in module._modules.values()}
            roots = [module for module in modules if id(module) not in children]
            found = (_Model(root, self._freed) for root in roots)
            models = [model for model in found if model.parameters()]
            old = {id(model.root()): model for model in self._models}
            for place, model in enumerate(models):
                if (same := old.get(id(model.root()))) is not None:  # optimizers refer to that one
                    vars(same).update(vars(model))
                    models[place] = same
            self._models = models
        return [model for model in self._models if model.root() is not None]

    def candidates(self) -> list[Any]:
        models = (model for model in self._live_models() if not model.is_sharded)
        return [one for model in models for one in model.parameters()]

    def bare_leaves(self, roots: list[Any]) -> list[weakref.ref[Any]]:
        """The leaves of a graph that has no model in it. Beside a model, a leaf is an input."""
        if any(one.is_whole() for one in self.known if not one.is_bare):
            return []
        owned = {id(one) for model in self._live_models() for one in model.parameters()}
        torch, leaves, has_weight = sys.modules["torch"], [], []
        for node in autograd_nodes(roots, MAX_NODES):
            if (leaf := getattr(node, "variable", None)) is not None:
                if id(leaf) in owned or type(leaf) not in (torch.Tensor, torch.nn.Parameter):
                    return []
                leaves.append(leaf)
            elif (name := _NODE.fullmatch(type(node).__name__)) and name[1] in _WEIGHT_AT:
                has_weight.append(node.next_functions[_WEIGHT_AT[name[1]]][0] is not None)
        # A frozen model shows only in products whose weights want no gradient.
        if owned and not (has_weight and all(has_weight)):
            return []
        return list(map(weakref.ref, reversed(leaves)))

    def find(
        self, reached: set[int], leaves: list[Any], open: ManualOptimizer | None
    ) -> ManualOptimizer | None:
        """The one for the weights that a pass has reached, and the passes of `open` before it."""
        self.known = [one for one in self.known if one.is_whole()][-MAX_OPTIMIZERS:]
        models = self._reached(reached, open)
        if not models and not leaves:
            return None
        if models:
            found = (one for one in self.known if one.models == models)
        else:
            ids = set(map(id, leaves))
            found = (one for one in self.known if ids <= set(map(id, one.parameters())))
        if (optimizer := next(found, None)) is None:
            optimizer = ManualOptimizer(models, [] if models else leaves, self._freed)
            self.known.append(optimizer)
        return optimizer

    def _reached(self, reached: set[int], open: ManualOptimizer | None) -> list[_Model]:
        live = [model for model in self._live_models() if not model.is_sharded]
        own = [model for model in live if not reached.isdisjoint(map(id, model.parameters()))]
        return own and [one for one in live if one in own or (open and one in open.models)]

    def is_unrelated(self, optimizer: ManualOptimizer) -> bool:
        """Whether it shares no weight with any other."""
        own = set(map(id, optimizer.parameters()))
        others = (one for one in self.known if one is not optimizer)
        return all(own.isdisjoint(map(id, one.parameters())) for one in others)
