"""Records the steps of engines, whose bounds an adapter or the script marks."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ...backends.torch_steps import Steps
from ...core import Instrument, Step
from ...device.readback import fetch, then
from ...device.tensors import local
from ...models.optimizers import Engine

_KINDS: dict[str, type] = {"overflow": bool, "clipped": bool, "job_step": int}


class Engines(Instrument):
    name = "engines"

    def attach(self) -> None:
        self._steps = self.probe.instrument(Steps)
        self._engines: dict[int, Engine] = {}
        self.on_rank()

    def on_rank(self) -> None:
        self._fields: dict[str, Any] = {}
        self._told = False

    def begin(self, owner: Any, kind: Callable[[Any], Engine]) -> None:
        """`owner` is about to update the model, or to skip the update."""
        if id(owner) not in self._engines:
            self._engines[id(owner)] = kind(owner)
            weakref.finalize(owner, self._engines.pop, id(owner), None).atexit = False
        self._fields = {}
        self._run(self._steps.begin_engine, self._engines[id(owner)])

    def note(self, **fields: Any) -> None:
        """Fields of the step under way, which replace what the instruments have found."""
        for key, value in fields.items():
            if hasattr(value, "numel"):
                self._fields[key] = fetch(_KINDS.get(key, float), local(value))
            elif value is not None:
                self._fields[key] = then(_KINDS.get(key, float), value)

    def note_norm(self, norm: Any) -> None:
        """The gradients' norm over all ranks, before clipping."""
        if norm is not None:
            self.note(grad_norm=norm, clipped=True)

    def note_overflow(self, found: Any) -> None:
        """Written at once: a rank that goes on to clip may block before its step ends."""
        self.note(overflow=found)
        event = {"step": self.probe.completed + 1, "found": self._fields["overflow"]}
        self.probe.emit_late("overflow", {**event, "scale": self._fields.get("scale")})

    def end(self, owner: Any) -> None:
        if id(owner) in self._engines:
            self._run(self._steps.end_engine, self._engines[id(owner)])

    def _run(self, action: Callable[[Engine], None], engine: Engine) -> None:
        if self.name not in self.probe.guard.off and Steps.name not in self.probe.guard.off:
            action(engine)

    def on_gradients(self, step: Step) -> None:
        if step.gradients is None and step.applied and not self._told:
            self._told = True
            unseen = "each parameter's gradient, which no rank holds whole."
            self.probe.emit("warning", message=unseen)

    def after_update(self, step: Step) -> None:
        if isinstance(step.optimizer, Engine):
            step.fields.update(self._fields, unsettled=step.optimizer.unsettled)
            self._fields = {}
