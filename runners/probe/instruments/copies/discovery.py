"""Picks out the models that no optimizer trains, and lists their parameters and layers."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from ...backends.step_machine import callers
from ...core import Step
from ...device.cuda import is_inherited
from ...device.tensors import stored
from ...events import CopyRow
from ...models.naming import class_name, fsdp_parameters, named_modules
from ...models.registry import is_hidden
from .call_watch import is_watchable

# Their weights are unmapped while they sleep, and they run on dummy inputs. Adapters know when.
_ENGINES = ("vllm.", "sglang.")
_LISTS = ("Sequential", "ModuleList")


class Place(NamedTuple):
    """Where to find a parameter again, without keeping it."""

    holder: weakref.ref[Any]  # its module, or FSDP2's record of it
    attribute: str | None

    def get(self) -> Any:
        if (holder := self.holder()) is None:
            return None
        return holder._parameters.get(self.attribute) if self.attribute else holder.sharded_param


class Trained:
    """What has been trained in this process. It is never taken for a copy afterwards."""

    def __init__(self) -> None:
        self._modules: dict[int, weakref.ref[Any]] = {}
        self._ids: set[int] = set()
        self._addresses: set[int] = set()

    def see(self, step: Step, modules: list[Any]) -> None:
        held = [
            parameter
            for row, parameter in zip(step.rows, step.parameters)
            if row.trainable and (row.optimizer is not None or parameter.grad is not None)
        ]
        self._ids = set(map(id, held))
        self._addresses = set(map(address, held)) - {0}
        self._modules = {key: one for key, one in self._modules.items() if one() is not None}
        for module in modules:
            if any(id(one) in self._ids for one in module._parameters.values()):
                self._modules[id(module)] = weakref.ref(module)

    def owns(self, module: Any) -> bool:
        return (known := self._modules.get(id(module))) is not None and known() is module

    def shares(self, parameter: Any) -> bool:
        return id(parameter) in self._ids or address(parameter) in self._addresses


def address(tensor: Any) -> int:
    parts = stored(tensor)
    return parts[0].data_ptr() if parts and parts[0].layout is sys.modules["torch"].strided else 0


class Copy:
    """A model, or a part of the trained one, that may be meant to follow what is trained."""

    def __init__(self, root: Any, trained: Trained, within: str = "", engine: str | None = None):
        self.root, self.model = weakref.ref(root), class_name(root)
        self.within, self.engine = within, engine
        self.has_run = False
        self.rows: list[CopyRow] = []
        self.places: list[Place] = []
        # By the id of a layer whose calls can be seen: its class, and its parameters' positions.
        self.layers: dict[int, tuple[type, list[int]]] = {}
        tree = list(named_modules(root))
        self.members = {id(module) for _, module in tree}
        shards = {
            (id(shard._module_info.module), shard._module_info.param_name): shard
            for shard in fsdp_parameters([module for _, module in tree])
        }
        positions: dict[int, int] = {}
        for prefix, module, layer in _with_layers(tree):
            # An embedding with `max_norm` rewrites its own weights.
            if trained.owns(module) or vars(module).get("max_norm") is not None:
                continue
            for attribute in module._parameters:
                shard = shards.get((id(module), attribute))
                place = Place(weakref.ref(shard or module), None if shard else attribute)
                if not _is_readable(parameter := place.get()) or trained.shares(parameter):
                    continue
                if positions.setdefault(id(parameter), len(self.rows)) == len(self.rows):
                    dtype = str(parameter.dtype).removeprefix("torch.")
                    self.rows.append(CopyRow(prefix + attribute, tuple(parameter.shape), dtype))
                    self.places.append(place)
                if engine is None and is_watchable(layer) and _has_forward(layer):
                    own = self.layers.setdefault(id(layer), (type(layer), []))
                    own[1].append(positions[id(parameter)])
        # A script may call the model, or a method of it that calls its parts.
        parts = [one for prefix, one in tree if prefix.count(".") < 2 and _has_forward(one)]
        self.entries = {id(one): type(one) for one in parts if engine is None and is_watchable(one)}
        self.entries.update((key, own[0]) for key, own in list(self.layers.items())[:1])

    def running_forward(self) -> CodeType | None:
        """Its `forward`, if that is under way: a first call may show only at a layer."""
        root: Any = self.root()
        code: Any = getattr(type(root).forward, "__code__", None)
        return code if code in callers() else None

    def narrow_entries(self, first: Any) -> None:
        """From its first use on, watch only the outermost module that the script calls."""
        root, self.has_run = self.root(), True
        entry = root if id(root) in self.entries and self.running_forward() else first
        self.entries = {id(entry): type(entry)}

    def parameters(self) -> list[Any]:
        return [place.get() for place in self.places]


def _is_readable(parameter: Any) -> bool:
    """ZeRO 3 and FSDP1 keep only pieces between passes."""
    if parameter is None or hasattr(parameter, "ds_id") or hasattr(parameter, "_fsdp_flattened"):
        return False
    return not is_inherited(parameter) and bool(stored(parameter))


def _has_forward(module: Any) -> bool:
    if "forward" in vars(module):  # as what `torch.compile` returns has it
        return True
    return type(module).forward is not sys.modules["torch"].nn.Module.forward


def _with_layers(tree: Sequence[tuple[str, Any]]) -> Iterator[tuple[str, Any, Any]]:
    """Each module, with the one whose call uses its parameters.

    Torch's own attention and transformer layers use their children's without calling them.
    """
    outer: tuple[str, Any] | None = None
    for prefix, module in tree:
        if outer is None or not prefix.startswith(outer[0]):
            is_whole = type(module).__module__.startswith("torch.nn.modules.")
            is_whole = is_whole and not type(module).__module__.endswith("container")
            outer = (prefix, module) if is_whole else None
        yield prefix, module, module if outer is None else outer[1]


def find_copies(modules: list[Any], models: set[int], trained: Trained) -> Iterator[Copy]:
    """`models` has the ids of all modules of the models that are being trained."""
    script = sys.modules["torch"].jit.ScriptModule
    children = {id(child) for module in modules for child in module._modules.values()}
    for root in modules:
        if id(root) in children:
            continue
        if any(
            isinstance(one, script) or type(one).__module__.startswith(_ENGINES)
            for one in root.modules()
        ):
            continue
        parts = _twins(root, trained) if id(root) in models else [("", root)]
        copies = (Copy(part, trained, name) for name, part in parts)
        yield from (copy for copy in copies if copy.rows)


def _twins(root: Any, trained: Trained) -> Iterator[tuple[str, Any]]:
    """Untrained parts of a trained model that are built like a trained part, as in MoCo."""
    tree = list(named_modules(root))
    if all(trained.owns(module) or not module._parameters for _, module in tree):
        return
    learning: set[int] = set()
    for _, module in reversed(tree):
        if trained.owns(module) or not learning.isdisjoint(map(id, module._modules.values())):
            learning.add(id(module))
    alike: dict[str, list[Any]] = {}
    for _, module in tree:
        if id(module) in learning:
            alike.setdefault(class_name(module), []).append(module)
    found: list[str] = []
    for prefix, parent in tree:
        # The frozen lower blocks of a stack are built like its upper ones.
        if type(parent).__name__ in _LISTS or prefix.startswith(tuple(found)):
            continue
        for name, part in parent._modules.items():
            if part is None or id(part) in learning or is_hidden(parent, name):
                continue
            others = alike.get(class_name(part), []) if part._modules else []
            if others and (shapes := _shapes(part)) and shapes in map(_shapes, others):
                found.append(f"{prefix}{name}.")
                yield prefix + name, part


def _shapes(module: Any) -> list[Any]:
    return [parameter.shape for parameter in module.parameters() if _is_readable(parameter)]
