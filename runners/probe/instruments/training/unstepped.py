"""Records the parameters of a rank whose optimizer never steps, and which so has no step events."""

from __future__ import annotations

from typing import Any

from ...backends.torch_steps import TorchSteps
from ...checksums.definition import whole_digest
from ...checksums.dispatch import measure_any
from ...core import Instrument
from ...device.readback import then
from ...events import UnsteppedEvent
from ...models.naming import find_models
from ...models.optimizers import parameters_of
from ...models.registry import ModuleRegistry

FIRST_PASS = 4
MAX_MEASURED = 4


class Unstepped(Instrument):
    name = "unstepped"

    def attach(self) -> None:
        self.on_rank()

    def on_rank(self) -> None:
        self._passes, self._due = 0, FIRST_PASS
        self.probe.set_idle(self, False)

    def before_step(self, optimizer: Any) -> None:
        self.probe.set_idle(self, True)

    def after_backward(self) -> None:
        self._passes += 1
        if self._passes < self._due or self.probe.log.world_size < 2 or self.probe.completed:
            return
        optimizers = self.probe.instrument(TorchSteps).optimizers.live()
        held = {id(p): p for one in optimizers for p in parameters_of(one) if p.grad is not None}
        self._due = 2 * self._passes
        if not held:
            return
        models = find_models(self.probe.instrument(ModuleRegistry).modules(), set(held))
        names = [
            slot.name for model in models for slot in model.slots if id(slot.parameter) in held
        ]
        measures = measure_any(list(held.values())[:MAX_MEASURED])
        digest = then(lambda now: whole_digest(now.digests), measures)
        self.probe.emit_late(UnsteppedEvent(passes=self._passes, parameters=names, digest=digest))
