"""A loop that marks its own steps, through `tracker.watch`."""

from __future__ import annotations

from typing import Any

from ..device.cuda import capturing
from ..models.optimizers import Engine
from .adapter import Adapter


class Watched(Adapter):
    name = "watch"

    def begin_step(
        self, watcher: Any, *, loss: Any, grad_norm: Any, lr: Any, overflow: Any, scale: Any
    ) -> None:
        self.engines.begin(watcher, _Engine)
        if capturing():
            return
        self.engines.note(loss=loss, lr=lr, scale=scale, norm=grad_norm)
        if overflow is not None:
            self.engines.note_overflow(overflow)
        self.steps.show_engine_gradients()

    def end(self, watcher: Any) -> None:
        self.engines.end(watcher)


class _Engine(Engine):
    """Its owner has `models` and an `optimizer`, which may be anything."""

    applies_grad = True

    def optimizers(self) -> list[Any]:
        optimizer = self.owner.optimizer
        return [optimizer] if isinstance(getattr(optimizer, "param_groups", None), list) else []

    def settings(self) -> list[dict[str, Any]]:
        return super().settings()[:1] or [{"lr": getattr(self.owner.optimizer, "lr", None)}]

    def trained(self) -> list[list[Any]]:
        """All that can learn: the optimizer's own list may be of master weights."""
        found = {id(p): p for model in self.owner.models for p in model.parameters()}
        return [[parameter for parameter in found.values() if parameter.requires_grad]]

    def gradients(self, parameters: list[Any]) -> list[Any] | None:
        gradients = [parameter.grad for parameter in parameters]
        return gradients if any(gradient is not None for gradient in gradients) else None
