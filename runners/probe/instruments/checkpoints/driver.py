"""Watches the models of a process that starts workers, to see whether training reaches them."""

from __future__ import annotations

import sys
from typing import Any

from ...core import Instrument
from ...device.cuda import is_busy
from ...device.readback import then
from ...events import HeldEvent, SavedTensor
from ...models.registry import ModuleRegistry
from ...process_log import has_ranks
from .contents import Contents

MAX_MODELS = 8


class Driver(Instrument):
    name = "driver"

    def attach(self) -> None:
        self.on_fork()
        self.probe.when_imported(self, "torch", self._hook)

    def on_fork(self) -> None:
        self.has_workers = False
        self._before: Any = []  # its weights when its first worker started; may be `Late`
        self._evaluated = False

    def _hook(self, torch: Any) -> None:
        process = sys.modules["multiprocessing.process"].BaseProcess
        self.probe.wrap(self, process, "start", before=self._starting)

    def _starting(self, process: Any) -> None:
        target = getattr(getattr(process, "_target", None), "__name__", "")
        if target != "_worker_loop":  # a DataLoader's
            self.worker_starting()

    def worker_starting(self) -> None:
        """Workers for other ends, such as reading data, may start before there is a model."""
        if self.probe.log.rank is not None or self._before:
            return
        # Its models may hold what earlier workers have trained.
        if self.has_workers and has_ranks(self.probe.log.folder):
            return
        self.has_workers = True
        self._before = self._weights(self._models())
        if self._before:
            self.probe.wrap(self, sys.modules["torch"].nn.Module, "eval", before=self._evaluating)

    def _models(self) -> list[Any]:
        modules = self.probe.instrument(ModuleRegistry).modules()
        children = {id(child) for module in modules for child in module._modules.values()}
        roots = [module for module in modules if id(module) not in children]
        return [root for root in roots if next(root.parameters(), None) is not None][:MAX_MODELS]

    def _weights(self, models: list[Any]) -> Any:
        """An empty list where there are none."""
        described = (one.tensors() for one in map(Contents, models) if len(one))
        return then(lambda *parts: [entry for part in parts for entry in part], *described)

    def untouched(self, tensors: Any) -> Any:
        """Which of these described tensors it has held, unchanged, since before its workers."""
        return then(_among, tensors, self._before)

    def _evaluating(self, model: Any) -> None:
        if not self._evaluated:
            self._evaluated = True
            self._report("eval", [model])

    def on_exit(self) -> None:
        if self._before and not is_busy():
            self._report("exit", self._models())
            self.probe.flush(wait=True)

    def _report(self, when: str, models: list[Any]) -> None:
        if self.probe.log.rank is None and self._before and (tensors := self._weights(models)):
            untouched = self.untouched(tensors)
            self.probe.emit_late(HeldEvent(when=when, tensors=tensors, untouched=untouched))


def _among(tensors: list[SavedTensor], others: list[SavedTensor]) -> list[int]:
    known = {tensor.digest for tensor in others}
    return [position for position, tensor in enumerate(tensors) if tensor.digest in known]
