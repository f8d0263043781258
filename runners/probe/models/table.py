"""The rank's list of parameters: built rarely, checked cheaply at each step, holding no tensor."""

from __future__ import annotations

import sys
import weakref
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from ..device.cuda import uuids
from ..device.tensors import is_wrapper_subclass, local, own_shard, stored
from .naming import Model, Slot, class_name, find_models
from .optimizers import Optimizers, parameters_of
from .placement import Pieces, Placements
from .registry import Registry

if TYPE_CHECKING:
    from ..core import Probe

_traits = attrgetter("requires_grad", "dtype")


class Table:
    def __init__(self, probe: Probe, optimizers: Optimizers) -> None:
        self._probe, self._optimizers = probe, optimizers
        self._registry = probe.instrument(Registry)
        self._model_names: list[tuple[weakref.ref[Any], str]] = []
        self._retired: list[weakref.ref[Any]] = []  # models of earlier runs
        self.event: dict[str, Any] = {}
        self.rows: list[dict[str, Any]] = []
        self.plain = False
        self._held: dict[int, list[int]] = {}  # by optimizer number
        # Where to find the parameters again: the optimizers' in order, then the modules' own.
        self._in_use: list[weakref.ref[Any]] = []
        self._unheld: list[tuple[weakref.ref[Any], str]] = []
        self._order: list[int] = []
        self._pieces: dict[int, Pieces] = {}  # by place in that order
        self._signature: Any = None

    def forget(self) -> None:
        """The optimizers have been numbered afresh."""
        self._held = {}

    def retire(self) -> None:
        """Leave out the models so far, until an optimizer that holds them steps."""
        self._retired = [model for model in self._retired if model() is not None]
        self._retired += [model for model, _ in self._model_names]
        self._model_names, self._held = [], {}

    def held_by(self, number: int) -> list[int] | None:
        return self._held.get(number)

    def fetch(self) -> list[Any] | None:
        """The parameters in the order of the rows; None if they are no longer the same."""
        found = None if self._registry.changed else self._gather()
        if found is None or _signature(found) != self._signature:
            return None
        return self._arrange(found)

    def _arrange(self, found: list[Any]) -> list[Any]:
        parameters = [found[index] for index in self._order]
        for place in reversed(self._pieces):
            parameters[place : place + 1] = self._pieces[place].read(parameters[place])
        return parameters

    def _gather(self) -> list[Any] | None:
        found: list[Any] = []
        for reference in self._in_use:
            if (optimizer := reference()) is None:
                return None
            found += parameters_of(optimizer)
        for reference, attribute in self._unheld:
            module = reference()
            if module is None or (parameter := module._parameters.get(attribute)) is None:
                return None
            found.append(parameter)
        return found

    def build(self, stepping: Any) -> list[Any]:
        """Describe the parameters afresh, and return them in the order of the rows."""
        self._optimizers.number(stepping)
        in_use = self._optimizers.in_use(stepping)
        found = [parameter for optimizer in in_use for parameter in parameters_of(optimizer)]
        sources = {id(parameter): index for index, parameter in enumerate(found)}
        models = self._find_models(set(sources))
        placements = Placements(self._registry.modules())
        self._probe.tell("on_modules", self._registry.modules(), placements)
        rows: dict[int, dict[str, Any]] = {}
        self._unheld = []
        for model in models:
            name = self._name_of(model.root)
            for slot in model.slots:
                key = id(slot.parameter)
                if key in rows:
                    if rows[key]["model"] == name and rows[key]["name"] != slot.name:
                        rows[key].setdefault("aliases", []).append(slot.name)
                elif key in sources or slot.module._parameters[slot.attribute] is slot.parameter:
                    rows[key] = self._describe(name, slot, placements)
                    if key not in sources:
                        sources[key] = len(found)
                        found.append(slot.parameter)
                        self._unheld.append((weakref.ref(slot.module), slot.attribute))
        for optimizer in in_use:
            self._assign(optimizer, rows, placements)
        self._order = [sources[key] for key in rows]
        pieces = placements.pieces
        self._pieces = {place: pieces[key] for place, key in enumerate(rows) if key in pieces}
        keyed = [
            (key, own)
            for key, row in rows.items()
            for own in (_split(row, found[sources[key]], pieces[key]) if key in pieces else [row])
        ]
        self._index(in_use, [key for key, _ in keyed])
        self._signature = _signature(found)
        self._registry.watched = {id(part) for model in models for part in model.root.modules()}
        self._registry.changed = False
        parameters = self._arrange(found)
        self._summarise([row for _, row in keyed], parameters, placements)
        return parameters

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

    def _describe(self, model: str, slot: Slot, placements: Placements) -> dict[str, Any]:
        row = _row(model, slot.name, slot.parameter, placements)
        row["module"] = class_name(slot.module)
        # An adapter's word on a tie counts, since it is the same on every stage.
        return {**self._registry.tie(slot.module, slot.attribute, slot.name), **row}

    def _assign(self, optimizer: Any, rows: dict[int, Any], placements: Placements) -> None:
        """Note who holds each parameter, and add those that belong to no module."""
        number = self._optimizers.number(optimizer)
        is_loose = getattr(optimizer, "holds_loosely", False)
        for group_number, group in enumerate(optimizer.param_groups):
            for place, parameter in enumerate(group["params"]):
                if id(parameter) not in rows:
                    name = f"group{group_number}.param{place}"
                    rows[id(parameter)] = _row(f"optimizer{number}", name, parameter, placements)
                if not (is_loose and "optimizer" in rows[id(parameter)]):
                    rows[id(parameter)].update(optimizer=number, group=group_number)

    def _index(self, in_use: list[Any], keys: list[int]) -> None:
        self._in_use = [weakref.ref(optimizer) for optimizer in in_use]
        self._held = {}
        for optimizer in in_use:
            own = set(map(id, parameters_of(optimizer)))
            held = [position for position, key in enumerate(keys) if key in own]
            self._held[self._optimizers.number(optimizer)] = held

    def _summarise(self, rows: list[Any], parameters: list[Any], placements: Placements) -> None:
        torch = sys.modules["torch"]
        self.rows = rows
        self.plain = all(
            type(parameter) in (torch.nn.Parameter, torch.Tensor)
            and "flat" not in row
            and local(parameter) is not None
            for row, parameter in zip(rows, parameters)
        )
        device = str(parameters[0].device) if parameters else None
        self.event = {"rows": rows, "groups": placements.groups, "device": device}
        self.event["gpus"] = uuids(parameters)


def _signature(parameters: list[Any]) -> Any:
    return list(map(id, parameters)), list(map(_traits, parameters))


def _split(row: dict[str, Any], parameter: Any, pieces: Pieces) -> list[dict[str, Any]]:
    module, dot, own = row["name"].rpartition(".")
    return [
        {**row, "name": module + dot + name, "shape": list(piece.shape)}
        for name, piece in zip(pieces.names or [own], pieces.read(parameter))
    ]


def _row(model: str, name: str, parameter: Any, placements: Placements) -> dict[str, Any]:
    values, shard = local(parameter), own_shard(parameter)
    is_packed = values is None and is_wrapper_subclass(shard)
    if is_packed and stored(parameter):
        values = shard
    row = {
        "model": model,
        "name": name,
        "shape": [0] if values is None else list(values.shape),
        "dtype": str(parameter.dtype).removeprefix("torch."),
        **placements.of(parameter),
    }
    if is_packed and values is None:
        row["unreadable"] = True
    if not parameter.requires_grad:
        row["trainable"] = False
    return row
