"""The rank's list of parameters: built rarely, checked cheaply at each step, holding no tensor."""

from __future__ import annotations

import copy
import weakref
from itertools import repeat
from operator import is_
from typing import Any, Callable

from ..backends.backend import Backend
from ..core import Probe
from ..events import ParameterRow, ParametersEvent
from .masters import Masters, find_masters
from .naming import Model, all_models, class_name, find_models
from .optimizers import Engine, Optimizers, parameters_of
from .placement import FlatSlices, Placements
from .registry import ModuleRegistry

Rows = dict[int, ParameterRow]  # by the id of a parameter


class ParameterTable:
    def __init__(
        self, probe: Probe, backend: Backend, registry: ModuleRegistry, optimizers: Optimizers
    ) -> None:
        self._probe, self._backend = probe, backend
        self._registry, self._optimizers = registry, optimizers
        self._model_names: list[tuple[weakref.ref[Any], str]] = []
        self._retired: list[weakref.ref[Any]] = []  # models of earlier runs
        # These three are as in `Step`. What is held is by optimizer number.
        self.plain = False
        self.flat: frozenset[int] = frozenset()
        self.held: dict[int, list[int]] = {}
        # Where to find the parameters again: the optimizers' in order, then the modules' own.
        self._in_use: list[weakref.ref[Any]] = []
        self._unheld: list[tuple[Callable[[], Any], str]] = []
        self._order: list[int] | None = None  # None if they are found in the order of the rows
        self._slices: dict[int, FlatSlices] = {}  # by place in that order
        self._signature: Any = None

    def restart(self) -> None:
        """Number the optimizers afresh."""
        self._optimizers.restart()
        self.held = {}

    def retire(self) -> None:
        """Leave out the models and optimizers that have trained so far, until they step again."""
        self._optimizers.retire()
        self._retired = [model for model in self._retired if model() is not None]
        self._retired += [model for model, _ in self._model_names]
        self._model_names, self.held = [], {}

    def models(self) -> dict[str, Any]:
        """The root of each model that has had rows in this run, by the name that rows give it."""
        return {name: root for held, name in self._model_names if (root := held()) is not None}

    def fetch(self) -> list[Any] | None:
        """The parameters in the order of the rows; None if they are no longer the same."""
        found = None if self._registry.changed else self._gather()
        if found is None or self._backend.signature(found) != self._signature:
            return None
        return self._arrange(found)

    def _arrange(self, found: list[Any]) -> list[Any]:
        parameters = found if self._order is None else [found[index] for index in self._order]
        for place in reversed(self._slices):
            parameters[place : place + 1] = self._slices[place].read(parameters[place])
        return parameters

    def _gather(self) -> list[Any] | None:
        found: list[Any] = []
        for reference in self._in_use:
            if (optimizer := reference()) is None:
                return None
            found += parameters_of(optimizer)
        try:
            unheld = [module()._parameters[attribute] for module, attribute in self._unheld]
        except (AttributeError, KeyError):  # the module is gone, or the parameter
            return None
        return None if any(map(is_, unheld, repeat(None))) else found + unheld

    def build(self, stepping: Any) -> tuple[list[Any], ParametersEvent]:
        """Describe the parameters afresh, and return them in the order of the rows."""
        backend, registry = self._backend, self._registry
        self._optimizers.number(stepping)
        in_use = self._optimizers.in_use(stepping)
        found = [parameter for optimizer in in_use for parameter in parameters_of(optimizer)]
        models = self._find_models(set(map(id, found)))
        rows = self._name_rows(models, found)
        masters = self._find_masters(in_use, models, rows)
        for optimizer in in_use:
            self._assign(optimizer, rows, masters)
        sources = {id(parameter): index for index, parameter in enumerate(found)}
        order = [sources[key] for key in rows]
        self._order = None if order == list(range(len(found))) else order
        placements = Placements(rows)
        self._probe.tell("on_modules", registry.modules(), placements, backend=backend.name)
        backend.place([found[index] for index in order], registry.modules(), placements)
        slices = placements.slices
        self._slices = {place: slices[key] for place, key in enumerate(rows) if key in slices}
        keyed = [
            (key, own)
            for key, row in rows.items()
            for own in (_split(row, found[sources[key]], slices[key]) if key in slices else [row])
        ]
        self._index(in_use, [key for key, _ in keyed], placements)
        self._signature = backend.signature(found)
        registry.watched = {id(part) for model in models for part in model.root.modules()}
        registry.changed = False
        parameters = self._arrange(found)
        self.plain = not self.flat and backend.are_plain(parameters)
        device, gpus = backend.devices(parameters)
        return parameters, ParametersEvent(
            rows=[row for _, row in keyed], groups=placements.groups, device=device, gpus=gpus or ()
        )

    def _name_rows(self, models: list[Model], found: list[Any]) -> Rows:
        """The rows of the models' parameters. Those that no optimizer holds join `found`."""
        rows: Rows = {}
        seen, self._unheld = set(map(id, found)), []
        for model in models:
            name = self._name_of(model.root)
            for slot in model.slots:
                key = id(slot.parameter)
                if key not in seen and slot.module._parameters[slot.attribute] is slot.parameter:
                    seen.add(key)
                    found.append(slot.parameter)
                    self._unheld.append((weakref.ref(slot.module), slot.attribute))
                if (row := rows.get(key)) is not None:
                    if row.model == name and row.name != slot.name:
                        row.aliases = [*row.aliases, slot.name]
                elif key in seen and self._backend.is_here(slot.parameter):
                    row = rows[key] = self._backend.row(name, slot.name, slot.parameter)
                    row.module = class_name(slot.module)
                    row.tied, row.replaced = self._registry.tie(slot)
        return rows

    def _find_models(self, held: set[int]) -> list[Model]:
        models = find_models(self._registry.modules(), held)
        if not any(model.ids & held for model in models) and self._registry.search():
            models = find_models(self._registry.modules(), held)
        retired = {id(reference()) for reference in self._retired}
        models = [model for model in models if id(model.root) not in retired or model.ids & held]
        # A model keeps its place in the table, whichever optimizer is stepping.
        known = {id(reference()): place for place, (reference, _) in enumerate(self._model_names)}
        return sorted(models, key=lambda model: known.get(id(model.root), len(known)))

    def _name_of(self, root: Any) -> str:
        self._model_names = [entry for entry in self._model_names if entry[0]() is not None]
        for reference, name in self._model_names:
            if reference() is root:
                return name
        base, taken = class_name(root), {name for _, name in self._model_names}
        names = (base if n == 1 else f"{base}#{n}" for n in range(1, len(taken) + 2))
        name = next(name for name in names if name not in taken)
        self._model_names.append((weakref.ref(root), name))
        return name

    def _find_masters(self, in_use: list[Any], models: list[Model], rows: Rows) -> Masters:
        held = {id(one): one for optimizer in in_use for one in parameters_of(optimizer)}
        loose = [one for key, one in held.items() if key not in rows]
        if not loose or self._backend.name != "torch":
            return {}
        # A model whose gradients were moved to its masters shows no sign of training.
        return find_masters(loose, models or all_models(self._registry.modules()), set(held))

    def _assign(self, optimizer: Any, rows: Rows, masters: Masters) -> None:
        """Note who holds each parameter, and add those that belong to no module."""
        number = self._optimizers.number(optimizer)
        is_loose = isinstance(optimizer, Engine) and optimizer.holds_loosely
        for group_number, group in enumerate(optimizer.param_groups):
            for place, parameter in enumerate(group["params"]):
                if not self._backend.is_here(parameter):
                    continue
                if (row := rows.get(id(parameter))) is None:
                    unnamed = f"optimizer{number}", f"group{group_number}.param{place}", ()
                    model, name, flattens = masters.get(id(parameter), unnamed)
                    row = rows[id(parameter)] = self._backend.row(model, name, parameter)
                    row.master, row.flattens = id(parameter) in masters, flattens
                if not is_loose or row.optimizer is None:
                    row.optimizer, row.group = number, group_number

    def _index(self, in_use: list[Any], keys: list[int], placements: Placements) -> None:
        """`keys` has the id of each row's parameter."""
        self._in_use = [weakref.ref(optimizer) for optimizer in in_use]
        self.flat = frozenset(
            at for at, key in enumerate(keys) if key in placements.in_flat_buffers
        )
        self.held = {}
        for optimizer in in_use:
            own = set(map(id, parameters_of(optimizer)))
            held = [position for position, key in enumerate(keys) if key in own]
            self.held[self._optimizers.number(optimizer)] = held


def _split(row: ParameterRow, parameter: Any, slices: FlatSlices) -> list[ParameterRow]:
    module, dot, own = row.name.rpartition(".")
    rows = []
    for name, values in zip(slices.names or [own], slices.read(parameter)):
        rows.append(part := copy.copy(row))
        part.name, part.shape = module + dot + name, list(values.shape)
    for part, shape in zip(rows, slices.shapes):
        part.whole_shape = shape
    return rows
