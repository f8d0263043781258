"""The parameters on this rank. Every rank builds the whole model, and holds only its stage."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

from ...models.naming import class_name, find_models
from ...models.optimizers import Optimizers, parameters_of
from .modules import Modules
from .placement import Placements
from .tensors import dtype_of, is_here, own


class Table:
    def __init__(self, registry: Modules, optimizers: Optimizers) -> None:
        self._registry, self._optimizers = registry, optimizers
        self.event: dict[str, Any] = {}
        self._in_use: list[weakref.ref[Any]] = []
        self._slots: list[tuple[weakref.ref[Any], str]] = []
        self._keys: list[int] = []  # the id of each row's parameter
        self._signature: Any = None

    def parameters(self, stepping: Any) -> list[Any]:
        """In the order of the rows of `event`, which is made afresh if they have changed."""
        found = self._gather()
        known = any(reference() is stepping for reference in self._in_use)
        if self._registry.changed or not known or _signature(found) != self._signature:
            self._build(stepping)
            found = self._gather()
            self._signature = _signature(found)
        by_key = {id(parameter): parameter for parameter in found}
        return [by_key[key] for key in self._keys]

    def _gather(self) -> list[Any]:
        modules = ((reference(), attribute) for reference, attribute in self._slots)
        found = [one._parameters.get(name) for one, name in modules if one is not None]
        for optimizer in filter(None, (reference() for reference in self._in_use)):
            found += parameters_of(optimizer)
        return [parameter for parameter in found if parameter is not None]

    def _build(self, stepping: Any) -> None:
        registry = self._registry
        self._optimizers.number(stepping)
        in_use = self._optimizers.in_use(stepping)
        held = {id(one): one for optimizer in in_use for one in parameters_of(optimizer)}
        models = find_models(registry.modules(), set(held))
        if not any(model.ids & held.keys() for model in models) and registry.search():
            models = find_models(registry.modules(), set(held))
        # In the order of their making, so that no name depends on which optimizer is stepping.
        made = list(map(id, registry.modules()))
        models.sort(key=lambda model: made.index(id(model.root)))
        self._in_use = list(map(weakref.ref, in_use))
        slots = [slot for model in models for slot in model.slots]
        self._slots = [(weakref.ref(slot.module), slot.attribute) for slot in slots]
        registry.watched = {id(part) for model in models for part in model.root.modules()}
        registry.changed = False

        rows = self._named(models)
        for optimizer in in_use:
            number = self._optimizers.number(optimizer)
            for group, options in enumerate(optimizer.param_groups):
                for place, parameter in enumerate(options["params"]):
                    unnamed = {"model": f"optimizer{number}", "name": f"group{group}.param{place}"}
                    rows.setdefault(id(parameter), unnamed).update(optimizer=number, group=group)
        everything = held | {id(slot.parameter): slot.parameter for slot in slots}
        self._keys = [key for key in rows if is_here(everything[key])]
        self._describe([rows[key] for key in self._keys], [everything[key] for key in self._keys])

    def _named(self, models: list[Any]) -> dict[int, dict[str, Any]]:
        rows: dict[int, dict[str, Any]] = {}
        seen: Counter[str] = Counter()
        for root, slots in models:
            model = class_name(root)
            seen[model] += 1
            model += f"#{seen[model]}" if seen[model] > 1 else ""
            for name, module, attribute, parameter in slots:
                row = {"model": model, "name": name, "module": class_name(module)}
                first = rows.setdefault(id(parameter), row)
                if first is row:
                    row.update(self._registry.tie(module, attribute, name))
                elif first["model"] == model and first["name"] != name:
                    first.setdefault("aliases", []).append(name)
        return rows

    def _describe(self, rows: list[dict[str, Any]], parameters: list[Any]) -> None:
        placements = Placements(self._registry.modules(), parameters)
        for row, parameter in zip(rows, parameters):
            row.update(shape=list(own(parameter).shape), dtype=dtype_of(parameter))
            row.update(placements.of(parameter))
            if not parameter.requires_grad:
                row["trainable"] = False
        device = str(own(parameters[0]).device) if parameters else None
        event = {"rows": rows, "groups": placements.groups, "device": device}
        self.event = self.event if event == self.event else event


def _signature(parameters: list[Any]) -> Any:
    """`to_global` moves a global parameter in place."""
    return [
        (id(one), one.requires_grad, one.dtype, one.is_global and (one.placement, one.sbp))
        for one in parameters
    ]
