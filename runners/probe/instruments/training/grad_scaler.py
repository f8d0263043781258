"""Records a gradient scaler's scale and overflows, and the steps that it skips."""

from __future__ import annotations

import weakref
from typing import Any

from ...backends.torch_steps import TorchSteps
from ...core import Instrument, Step
from ...device.readback import fetch, fetch_number, then
from ...device.tensors import local
from ...events import OverflowEvent

_HOMES = {
    "torch.cuda.amp.grad_scaler": "GradScaler",  # up to torch 2.2
    "torch.amp.grad_scaler": "GradScaler",
    "torch.distributed.fsdp.sharded_grad_scaler": "ShardedGradScaler",
}


class GradScalers(Instrument):
    name = "scaler"

    def attach(self) -> None:
        # What `unscale_` found, by optimizer, until that optimizer steps or is skipped.
        self._checked: dict[int, tuple[weakref.ref[Any], Any, Any]] = {}
        self._calls_before_step: int | None = None
        self._scaled: tuple[weakref.ref[Any], Any, weakref.ref[Any]] | None = None
        self._steps = self.probe.instrument(TorchSteps)
        for module, name in _HOMES.items():
            self.probe.when_imported(self, module, lambda m, n=name: self._hook(getattr(m, n)))

    def _hook(self, scaler: type) -> None:
        hooks: dict[str, tuple[Any, Any]] = {
            "scale": (None, self._after_scale),
            "unscale_": (None, self._after_unscale),
            "step": (self._before_step, self._after_step),
            "update": (self._before_update, None),
        }
        for method, (before, after) in hooks.items():
            if method in vars(scaler):
                self.probe.wrap(self, scaler, method, before, after)

    def _after_scale(self, scaled: Any, scaler: Any, outputs: Any) -> None:
        if scaler.is_enabled():
            scalar = hasattr(outputs, "numel") and outputs.numel() == 1
            value = fetch_number(outputs) if scalar else None
            self._scaled = (weakref.ref(scaled if scalar else scaler), value, weakref.ref(scaler))

    def unscaled(self, loss: Any, own: Any) -> Any:
        """The value of a loss that is about to be backpropagated, without its scale.

        `own` is its `local` tensor.
        """
        last, self._scaled = self._scaled, None
        if last is not None and last[0]() is loss:
            return last[1]
        scaler = last and last[2]()
        if scaler is None:
            return fetch(float, own)
        return fetch(lambda value, scale: float(value) / (float(scale) or 1.0), own, scaler._scale)

    def _after_unscale(self, _: None, scaler: Any, optimizer: Any, *args: Any) -> None:
        if not scaler.is_enabled():
            return
        flags = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values()
        found, scale = fetch(_any_set, *map(local, flags)), fetch(float, scaler._scale)
        self._checked[id(optimizer)] = (weakref.ref(optimizer), found, scale)
        if self._calls_before_step is None:
            # The script is about to clip, and may block in a collective before its step ends.
            if self.probe.log.rank is None:
                self.probe.take_rank()
            step = self.probe.completed + 1
            self.probe.emit_late(OverflowEvent(step=step, found=found, scale=scale))

    def _before_step(self, scaler: Any, *args: Any, **kwargs: Any) -> None:
        self._calls_before_step = self._steps.calls

    def _after_step(self, _: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if scaler.is_enabled() and self._calls_before_step == self._steps.calls:
            self._skip(optimizer)
        self._calls_before_step = None

    def _before_update(self, scaler: Any, *args: Any, **kwargs: Any) -> None:
        """A script may see the overflow itself and go from `unscale_` straight to `update`."""
        for reference, _, _ in list(self._checked.values()):
            if (optimizer := reference()) is not None:
                self._skip(optimizer)
        self._checked.clear()

    def _skip(self, optimizer: Any) -> None:
        inner = getattr(optimizer, "optimizer", optimizer)
        if id(optimizer) in self._checked:
            # Whatever `unscale_` found here: the script may have shared another rank's overflow.
            reference, _, scale = self._checked.pop(id(optimizer))
            self._checked[id(inner)] = (reference, True, scale)
        self.probe.guard.run(TorchSteps.name, self._steps.skipped, inner)

    def on_gradients(self, step: Step) -> None:
        _, found, scale = self._checked.pop(id(step.optimizer), (None, None, None))
        if step.gradient_scale is not None:  # a fused optimizer unscales and skips by itself
            found = fetch(_any_set, local(step.optimizer.found_inf))
            scale = fetch(float, step.gradient_scale)
        elif found is None and self._checked and self._calls_before_step is not None:
            _, (_, found, scale) = self._checked.popitem()  # the scaler was given a wrapper
        if found is not None:
            step.event.overflow = then(max, found, step.event.overflow or False)
            step.event.scale = scale


def _any_set(*flags: Any) -> bool:
    return any(map(float, flags))
