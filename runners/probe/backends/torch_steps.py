"""Hooks torch's batches, backward passes and optimizers, for the step machine."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from ..core import Instrument
from ..device.cuda import capturing
from ..device.tensors import in_backward
from ..events import CapturedEvent
from ..hooks.like_importlib_bootstrap import with_argument_listed
from ..models.registry import ModuleRegistry
from .step_machine import StepMachine, callers, is_called_from
from .torch_tensors import TorchBackend

# torch's distributed checkpoints, torchtitan and DeepSpeed step once to make an optimizer's state.
_PRIMING = re.compile(r"_?init\w*_optim\w*_states?")
_MAX_FRAMES = 25
# On the stack while a torch function mode or a tensor subclass calls the same function again.
_REDISPATCH = "handle_torch_function"


class TorchSteps(StepMachine):
    name = "steps"
    backend = TorchBackend()
    _is_in_backward = staticmethod(in_backward)

    def attach(self) -> None:
        self.calls = 0  # of any optimizer
        self._updating = self._nested = False
        self._has_gradients = False  # a backward pass has begun since the last update
        self._roots: list[int] = []  # of the backward pass in progress
        self._set_up(self.probe.instrument(ModuleRegistry))

    def on_rank(self) -> None:
        super().on_rank()
        self._captured = False
        self._ranked_in: weakref.ref[Any] | None = None  # the default group, at the last look

    def _hook(self, torch: Any) -> None:
        home, probe = sys.modules["torch.optim.optimizer"], self.probe
        self._c10d = sys.modules.get("torch.distributed.distributed_c10d")
        self._wrapper = home.__file__, "wrapper"  # the function in which torch runs its hooks
        home.register_optimizer_step_pre_hook(probe.hook(self, self._before_step))
        home.register_optimizer_step_post_hook(probe.hook(self, self._after_step))
        probe.wrap(self, home.Optimizer, "__init__", after=self._created)
        loader = torch.utils.data.dataloader._BaseDataLoaderIter
        probe.wrap(self, loader, "__next__", after=functools.partial(self._tell, "on_batch"))
        probe.wrap(self, torch.autograd, "backward", self.begin_backward, self.end_backward)
        keep_scriptable(torch.autograd.backward, "aten::backward")

    def _created(self, _: None, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self.optimizers.know(optimizer)

    def _take_rank(self) -> None:
        """A rank stays what it is until the default process group changes."""
        group = self._c10d._world.default_pg if self._c10d else None
        is_known = group is None or (self._ranked_in is not None and self._ranked_in() is group)
        if not is_known or self.probe.log.rank is None:
            super()._take_rank()
            self._ranked_in = None if group is None else weakref.ref(group)

    def _is_recording(self) -> bool:
        if capturing():
            if not self._captured:
                self.probe.emit(CapturedEvent(step=self.probe.completed + 1))
            self._captured = True
            return False
        return self.probe.log.may_train()

    def begin_backward(self, tensors: Any, grad_tensors: Any = None, *a: Any, **k: Any) -> None:
        """Adapters put it, and `end_backward`, around other functions that run a backward pass."""
        # Reentrant checkpointing starts passes within a pass.
        if in_backward():
            return
        roots = list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]
        ids = list(map(id, roots))
        if self._roots == ids and is_called_from(_REDISPATCH):
            return
        self._roots = []  # a pass that raised has left its own
        self._tell("catch_up")
        self._roots = ids
        self._has_gradients = True
        self._begin_pass()
        if is_seeded := grad_tensors is not None:
            seeds = grad_tensors if isinstance(grad_tensors, (list, tuple)) else [grad_tensors]
            is_seeded = any(seed is not None for seed in seeds)
        self._tell("on_backward_roots", roots, is_seeded)
        self._tell("before_backward")

    def end_backward(self, *args: Any, **kwargs: Any) -> None:
        if self._roots and not in_backward():
            self._roots = []
            self._tell("after_backward")
            if not self._updating:  # optimizers may have stepped within the pass
                self.probe.flush()

    def _is_inner(self) -> bool:
        """Whether another optimizer's step has called this one."""
        own = (code for code in callers() if (code.co_filename, code.co_name) == self._wrapper)
        return sum("post_hook" in code.co_varnames for code in own) > 1

    def _is_priming(self) -> bool:
        return not self._has_gradients and any(
            _PRIMING.fullmatch(code.co_name) for code in callers()[:_MAX_FRAMES]
        )

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._is_priming():
            return
        if self._engine_is_stale:
            self._drop_engine()
        if self._engine is not None:
            self.calls += 1
            self.optimizers.know(optimizer).inner = True
            self.show_engine_gradients()
            self._tell("before_inner_step", self._step, optimizer, kwargs)
            return
        if self._updating and self._is_inner():
            self._nested = True
            self.optimizers.know(optimizer).inner = optimizer is not self._step.optimizer
            return
        self._updating, self._nested = True, False
        self.calls += 1
        self._before_optimizer(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._engine is not None or self._is_priming() or (self._nested and self._is_inner()):
            return
        self._updating = False
        self._after_optimizer(optimizer)

    def _end(self, optimizer: Any) -> None:
        self._has_gradients = False
        self._roots = self._roots if in_backward() else []
        super()._end(optimizer)


def keep_scriptable(wrapper: Any, operator: str) -> None:
    """TorchScript knows its built-in functions by identity, and would compile a wrapper."""
    sys.modules["torch.jit._builtins"]._register_builtin(wrapper, operator)


class AutogradGrad(Instrument):
    """Shows the instruments each call of `torch.autograd.grad`, which fills no `grad`."""

    name = "autograd_grad"

    def attach(self) -> None:
        self.probe.when_imported(self, "torch", self._hook)

    def _hook(self, torch: Any) -> None:
        self._torch = torch
        grad = with_argument_listed(
            self.probe.wrap(self, torch.autograd, "grad", self._before, self._after), 1, "inputs"
        )
        self.probe.never_compile(grad)
        keep_scriptable(grad, "aten::grad")
        torch.autograd.grad = grad

    def _is_transformed(self) -> bool:
        """Under `torch.func` or a tracer, tensors are not what they seem."""
        core = self._torch._C
        return bool(
            core._are_functorch_transforms_active()
            or core._len_torch_dispatch_stack()
            or core._get_tracing_state()
        )

    def _before(self, *args: Any, **kwargs: Any) -> None:
        if not in_backward() and not self._is_transformed():
            self.probe.tell("catch_up")

    def _after(
        self, result: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, *a: Any, **k: Any
    ) -> None:
        if in_backward():
            return
        if self._is_transformed():
            if self._torch._C._are_functorch_transforms_active():
                self.probe.tell("on_unseen_pass")
            return
        tensors = self._listed(inputs)
        # With a torch function mode, the call that it passes on has been shown.
        if self._torch.overrides.has_torch_function(tensors) and not is_called_from(_REDISPATCH):
            return
        seeded = any(seed is not None for seed in self._listed(grad_outputs))
        gradients = list(zip(tensors, self._listed(result)))
        self.probe.tell("after_grad", self._listed(outputs), seeded, gradients)

    def _listed(self, value: Any) -> list[Any]:
        if isinstance(value, (Mapping, self._torch.nn.ParameterDict)):
            return list(value.values())
        is_many = isinstance(value, (Collection, self._torch.nn.ParameterList))
        return list(value) if is_many and not isinstance(value, self._torch.Tensor) else [value]
