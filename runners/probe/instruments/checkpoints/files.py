"""Records each checkpoint that the process saves or loads."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections import deque
from itertools import islice
from typing import Any

from ...backends.step_machine import is_called_from
from ...core import Instrument
from ...device.readback import then
from ...device.tensors import local
from ...events import Event, LoadedEvent, SavedEvent
from ...models.registry import ModuleRegistry
from ..timing.phases import Phases
from .contents import MAX_ITEMS, Contents, name_weights
from .distributed import DistributedCheckpoints
from .driver import Driver
from .optimizer_state import describe_saved, outline
from .renames import Renames
from .resuming import Resuming
from .safe_open import OpenedFiles

_MODEL_KEY = re.compile(r"(model|net|adapter|lora)?_?(state_dict|weights|params)?")


class CheckpointFiles(Instrument):
    name = "checkpoints"

    def attach(self) -> None:
        # Until the process has a log: it may yet turn out to be a rank, or nothing at all.
        self._early: deque[Event] = deque(maxlen=16)
        # The names and shapes of all modules' own parameters, as of a count of registrations.
        self._parameters: tuple[int, set[tuple[str, tuple[int, ...]]]] = (-1, set())
        self._opened = OpenedFiles(self._are_weights)
        self.probe.when_imported(self, "torch", self._hook_torch)
        self.probe.when_imported(self, "safetensors.torch", self._hook_safetensors)
        self.probe.when_imported(self, "safetensors", self._hook_safe_open)
        DistributedCheckpoints(self, self.saved, self.loaded)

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

    def _hook_safe_open(self, module: Any) -> None:
        """The class stays itself. It is built in `__new__`, so `__init__` is free for the probe."""
        with contextlib.suppress(TypeError):  # a build whose classes are immutable
            module.safe_open.__init__ = self.probe.hook(self, self._safe_opened)

    def _safe_opened(self, _: Any, filename: Any, framework: Any, *a: Any, **k: Any) -> None:
        path = _path(filename)
        if not path or framework not in ("pt", "torch", "pytorch") or is_called_from("load_file"):
            return
        with contextlib.suppress(Exception):  # the job may not need what cannot be read
            tensors, has_more = self._opened.read(path, self.probe.completed)
            if len(contents := Contents(tensors)):
                event = LoadedEvent(path=path, step=self.probe.completed, opened=True)
                contents.describe(event)
                event.unread = has_more
                self._resuming("on_loaded", path)
                self._record(event)

    def _resuming(self, method: str, *args: Any) -> None:
        self.probe.guard.run(Resuming.name, getattr(self.probe.instrument(Resuming), method), *args)

    def _saved(self, _: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        self.saved(obj, f)

    def saved(
        self, obj: Any, file: Any, distributed: bool = False, automatic: bool = False
    ) -> None:
        if (path := _path(file)) is None:
            return
        is_background = self.probe.completed > 0 and (
            threading.get_ident() != self.probe.instrument(Phases).thread
        )
        if not is_background:
            self.probe.tell("catch_up")
        contents = Contents(obj)
        if contents.optimizers and not is_background:
            # Transformers' Trainer saves the optimizer unasked.
            is_asked = not (automatic or is_called_from("_save_optimizer_and_scheduler"))
            is_apart = is_asked and (distributed or not contents.has_weights)
            self.probe.flush()
            self._resuming("record_training_state", is_apart)
        # What is left of a state dict after a filter that matched nothing.
        is_empty = not len(contents) and _has_empty_model(obj) and self.probe.completed > 0
        if not (is_empty or self._is_checkpoint(contents)):
            return
        step = self.probe.completed
        event = SavedEvent(path=path, step=step, distributed=distributed, automatic=automatic)
        event.background = is_background
        event.optimizers = list(map(outline, contents.optimizers)) or ()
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
        return contents.has_weights or self._are_weights(contents.shapes())

    def _are_weights(self, shapes: dict[str, tuple[int, ...]]) -> bool:
        if name_weights(shapes) or not shapes:
            return bool(shapes)
        registry = self.probe.instrument(ModuleRegistry)
        if self._parameters[0] != registry.registrations:
            own = (item for module in registry.modules() for item in module._parameters.items())
            found = {(name, tuple(one.shape)) for name, p in own if (one := local(p)) is not None}
            self._parameters = registry.registrations, found
        last_parts = ((key.rpartition(".")[2], shape) for key, shape in shapes.items())
        return not self._parameters[1].isdisjoint(last_parts)

    def _loaded(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        self.loaded(obj, f)

    def loaded(self, obj: Any, file: Any, distributed: bool = False) -> None:
        if (path := _path(file)) is None:
            return
        contents = Contents(obj)
        if len(contents) and self._is_checkpoint(contents):
            self.probe.tell("on_loaded", path)
        elif contents.optimizers:
            self._resuming("on_loaded", path)
        else:
            return
        event = LoadedEvent(path=path, step=self.probe.completed, distributed=distributed)
        contents.describe(event)
        event.optimizers = then(lambda *own: list(own), *map(describe_saved, contents.optimizers))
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


def _has_empty_model(obj: Any) -> bool:
    if not isinstance(obj, dict):
        return False
    parts = islice(obj.items(), MAX_ITEMS)
    empty = (key for key, part in parts if isinstance(part, dict) and not part)
    return not obj or any(isinstance(key, str) and _MODEL_KEY.fullmatch(key) for key in empty)


def _path(file: Any) -> str | None:
    """None for a buffer: pickling a tensor, or sending an object, also calls `torch.save`."""
    name = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    if not isinstance(name, (str, os.PathLike)):
        return None
    path = os.fsdecode(name)
    return path if "://" in path else os.path.abspath(path)
