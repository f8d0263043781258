"""Records each checkpoint that the process saves or loads."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from typing import Any

from ...core import Instrument
from ...device.tensors import local
from ...events import Event, LoadedEvent, SavedEvent
from ...models.registry import ModuleRegistry
from .contents import Contents
from .driver import Driver
from .renames import Renames

_DISTRIBUTED = "torch.distributed.checkpoint"


class CheckpointFiles(Instrument):
    name = "checkpoints"

    def attach(self) -> None:
        # Until the process has a log: it may yet turn out to be a rank, or nothing at all.
        self._early: deque[Event] = deque(maxlen=16)
        # The names and shapes of all modules' own parameters, as of a count of registrations.
        self._parameters: tuple[int, set[tuple[str, tuple[int, ...]]]] = (-1, set())
        self.probe.when_imported(self, "torch", self._hook_torch)
        self.probe.when_imported(self, "safetensors.torch", self._hook_safetensors)
        for module in (f"{_DISTRIBUTED}.state_dict_saver", f"{_DISTRIBUTED}.state_dict_loader"):
            self.probe.when_imported(self, module, self._hook_distributed)

    def _hook_torch(self, torch: Any) -> None:
        torch.save = self.probe.wrap(self, torch.serialization, "save", after=self._saved)
        torch.load = self.probe.wrap(self, torch.serialization, "load", after=self._loaded)

    def _hook_safetensors(self, module: Any) -> None:
        def saved(_: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
            self.saved(tensors, filename)

        def loaded(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
            self._loaded(tensors, filename)

        self.probe.wrap(self, module, "save_file", after=saved)
        self.probe.wrap(self, module, "load_file", after=loaded)

    def _hook_distributed(self, module: Any) -> None:
        def saved(_: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
            self.saved(state_dict, _folder(kwargs, "storage_writer"), distributed=True)

        def loaded(_: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
            self._loaded(state_dict, _folder(kwargs, "storage_reader"))

        for name, after in (("save", saved), ("load", loaded)):
            if hasattr(module, name):
                self.probe.wrap(self, module, name, after=after)

    def _saved(self, _: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        self.saved(obj, f)

    def saved(
        self, obj: Any, file: Any, distributed: bool = False, automatic: bool = False
    ) -> None:
        if (path := _path(file)) is None:
            return
        self.probe.tell("catch_up")
        contents = Contents(obj)
        # What is left of a state dict after a filter that matched nothing.
        is_empty = isinstance(obj, dict) and not obj and self.probe.completed > 0
        if not (is_empty or self._is_checkpoint(contents)):
            return
        step = self.probe.completed
        event = SavedEvent(path=path, step=step, distributed=distributed, automatic=automatic)
        contents.describe(event)
        with contextlib.suppress(OSError):
            event.bytes = os.path.getsize(path) if os.path.isfile(path) else None
        driver = self.probe.instrument(Driver)
        if self.probe.log.rank is None and driver.has_workers:
            event.untouched = driver.untouched(event.tensors)
        self._record(event)
        follow = self.probe.instrument(Renames).follow
        self.probe.guard.run(Renames.name, follow, path, step, self._record)

    def _is_checkpoint(self, contents: Contents) -> bool:
        """As opposed to a file of data."""
        if contents.has_weights or not len(contents):
            return contents.has_weights
        registry = self.probe.instrument(ModuleRegistry)
        if self._parameters[0] != registry.registrations:
            own = (item for module in registry.modules() for item in module._parameters.items())
            found = {(name, tuple(one.shape)) for name, p in own if (one := local(p)) is not None}
            self._parameters = registry.registrations, found
        return not self._parameters[1].isdisjoint(contents.names_and_shapes())

    def _loaded(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if (path := _path(f)) and len(contents := Contents(obj)) and self._is_checkpoint(contents):
            self.probe.tell("on_loaded", path)
            event = LoadedEvent(path=path, step=self.probe.completed)
            contents.describe(event)
            self._record(event)

    def _record(self, event: Event) -> None:
        is_driver = not isinstance(event, LoadedEvent) and self.probe.instrument(Driver).has_workers
        if self.probe.log.rank is None and not is_driver:
            self._early.append(event)
        else:
            self.probe.flush()
            self.probe.emit_late(event)

    def on_rank(self) -> None:
        while self._early:
            self.probe.emit_late(self._early.popleft())

    def on_exit(self) -> None:
        for event in self._early:
            if not isinstance(event, LoadedEvent):
                self.probe.emit_late(event)
        self.probe.flush(wait=not self.probe.device_is_stuck)

    def on_fork(self) -> None:
        self._early.clear()


def _path(file: Any) -> str | None:
    """None for a buffer: pickling a tensor, or sending an object, also calls `torch.save`."""
    name = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    if not isinstance(name, (str, os.PathLike)):
        return None
    path = os.fsdecode(name)
    return path if "://" in path else os.path.abspath(path)


def _folder(kwargs: dict[str, Any], storage: str) -> Any:
    return kwargs.get("checkpoint_id") or getattr(kwargs.get(storage), "path", None)
