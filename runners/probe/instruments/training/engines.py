"""Records the steps of engines, whose bounds an adapter or the script marks."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ...backends.torch_steps import TorchSteps
from ...core import Instrument, Step
from ...device.readback import fetch, then
from ...device.tensors import local
from ...events import OverflowEvent, StepEvent, WarningEvent
from ...models.optimizers import Engine


class Engines(Instrument):
    name = "engines"

    def attach(self) -> None:
        self._steps = self.probe.instrument(TorchSteps)
        self._engines: dict[int, Engine] = {}
        self.on_rank()
        self.probe.set_idle(self, True)

    def on_rank(self) -> None:
        self._noted = StepEvent(step=0)  # what the framework has said of the step under way
        self._told = False

    def begin(self, owner: Any, kind: Callable[[Any], Engine]) -> None:
        """`owner` is about to update the model, or to skip the update."""
        if id(owner) not in self._engines:
            self.probe.set_idle(self, False)
            self._engines[id(owner)] = kind(owner)
            weakref.finalize(owner, self._engines.pop, id(owner), None).atexit = False
        self._noted = StepEvent(step=0)
        self._run(self._steps.begin_engine, self._engines[id(owner)])

    def note(
        self, loss: Any = None, lr: Any = None, scale: Any = None, overflow: Any = None
    ) -> None:
        """Numbers or scalar tensors, which replace what the instruments find in this step."""
        noted = self._noted
        noted.loss = _read(float, loss, noted.loss)
        noted.lr = _read(float, lr, noted.lr)
        noted.scale = _read(float, scale, noted.scale)
        noted.overflow = _read(bool, overflow, noted.overflow)

    def note_job_step(self, count: Any) -> None:
        self._noted.job_step = _read(int, count, None)

    def note_norm(self, norm: Any) -> None:
        """The gradients' norm over all ranks, before clipping."""
        self._noted.grad_norm = _read(float, norm, self._noted.grad_norm)

    def note_overflow(self, found: Any) -> None:
        """Written at once: a rank that goes on to clip may block before its step ends."""
        self.note(overflow=found)
        step, noted = self.probe.completed + 1, self._noted
        self.probe.emit_late(
            OverflowEvent(step=step, found=noted.overflow or False, scale=noted.scale)
        )

    def end(self, owner: Any) -> None:
        if id(owner) in self._engines:
            self._run(self._steps.end_engine, self._engines[id(owner)])

    def _run(self, action: Callable[[Engine], None], engine: Engine) -> None:
        if self.name not in self.probe.guard.off and TorchSteps.name not in self.probe.guard.off:
            action(engine)

    def on_gradients(self, step: Step) -> None:
        if step.gradients is None and step.applied and not self._told:
            self._told = True
            unseen = "each parameter's gradient, which no rank holds whole."
            self.probe.emit(WarningEvent(message=unseen))

    def after_update(self, step: Step) -> None:
        if not isinstance(step.optimizer, Engine):
            return
        event, noted, self._noted = step.event, self._noted, StepEvent(step=0)
        event.unsettled = step.optimizer.unsettled
        event.loss = _either(noted.loss, event.loss)
        event.lr = _either(noted.lr, event.lr)
        event.scale = _either(noted.scale, event.scale)
        event.overflow = _either(noted.overflow, event.overflow)
        event.job_step = _either(noted.job_step, event.job_step)
        if noted.grad_norm is not None:
            event.grad_norm, event.clipped = noted.grad_norm, True


def _read(kind: type, value: Any, otherwise: Any) -> Any:
    if value is None:
        return otherwise
    return fetch(kind, local(value)) if hasattr(value, "numel") else then(kind, value)


def _either(first: Any, second: Any) -> Any:
    return second if first is None else first
