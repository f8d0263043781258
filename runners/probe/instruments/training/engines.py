"""Records the steps of engines, whose bounds an adapter or the script marks."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ...backends.torch_steps import TorchSteps
from ...core import Instrument, Step
from ...device.readback import fetch_number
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

    def note(self, loss: Any = None, lr: Any = None, scale: Any = None, norm: Any = None) -> None:
        """Numbers or scalar tensors, which replace what the instruments find in this step.

        `norm` is that of the gradients over all ranks, before clipping.
        """
        noted = self._noted
        noted.loss = noted.loss if loss is None else fetch_number(loss)
        noted.lr = noted.lr if lr is None else fetch_number(lr)
        noted.scale = noted.scale if scale is None else fetch_number(scale)
        noted.grad_norm = noted.grad_norm if norm is None else fetch_number(norm)

    def note_overflow(self, found: Any) -> None:
        """Written at once: a rank that goes on to clip may block before its step ends."""
        found = self._noted.overflow = fetch_number(found, bool)
        step = self.probe.completed + 1
        self.probe.emit_late(OverflowEvent(step=step, found=found, scale=self._noted.scale))

    def end(self, owner: Any, overflow: bool | None = None, job_step: int | None = None) -> None:
        """With what the framework knows only now: that it skipped the step, and its own count."""
        self._noted.overflow = _either(overflow, self._noted.overflow)
        self._noted.job_step = job_step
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


def _either(first: Any, second: Any) -> Any:
    return second if first is None else first
