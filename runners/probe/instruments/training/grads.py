"""Shows the other instruments each call of `torch.autograd.grad`, which fills no `grad`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ...instrument import Instrument
from ...like_importlib_bootstrap import with_inputs_listed
from .steps import is_passed_on, keep_scriptable


class Grads(Instrument):
    name = "autograd_grad"

    def attach(self) -> None:
        self.probe.when_imported(self, "torch", self._hook)

    def _hook(self, torch: Any) -> None:
        self._torch = torch
        grad = with_inputs_listed(
            self.probe.wrap(self, torch.autograd, "grad", self._before, self._after)
        )
        self.probe.never_compile(grad)
        keep_scriptable(grad, "aten::grad")
        torch.autograd.grad = grad

    def _is_outermost(self) -> bool:
        return bool(self._torch._C._current_graph_task_id() == -1)

    def _is_transformed(self) -> bool:
        """Under `torch.func` or a tracer, tensors are not what they seem."""
        core = self._torch._C
        return bool(
            core._are_functorch_transforms_active()
            or core._len_torch_dispatch_stack()
            or core._get_tracing_state()
        )

    def _before(self, *args: Any, **kwargs: Any) -> None:
        if self._is_outermost() and not self._is_transformed():
            self.probe.tell("catch_up")

    def _after(
        self, result: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, *a: Any, **k: Any
    ) -> None:
        if not self._is_outermost():
            return
        if self._is_transformed():
            if self._torch._C._are_functorch_transforms_active():
                self.probe.tell("on_unseen_pass")
            return
        tensors = self._listed(inputs)
        # With a torch function mode, the call that it passes on has been shown.
        if self._torch.overrides.has_torch_function(tensors) and not is_passed_on():
            return
        seeded = any(seed is not None for seed in self._listed(grad_outputs))
        gradients = list(zip(tensors, self._listed(result)))
        self.probe.tell("after_grad", self._listed(outputs), seeded, gradients)

    def _listed(self, value: Any) -> list[Any]:
        if isinstance(value, (Mapping, self._torch.nn.ParameterDict)):
            return list(value.values())
        is_many = isinstance(value, (Collection, self._torch.nn.ParameterList))
        return list(value) if is_many and not isinstance(value, self._torch.Tensor) else [value]
