"""Hooks OneFlow's modules, backward passes and optimizers in eager mode, for the step machine.

The instruments for weights, gradients and settings serve it as they do torch. Those for the loss
and for stale gradients go by version counters, which OneFlow lacks: here `zero_grad` tells instead.
"""

from __future__ import annotations

import math
import sys
import weakref
from typing import Any

from ..core import Step
from ..events import GroupEvent, WarningEvent
from ..instruments.collectives.calls import Calls
from ..models.optimizers import Engine, parameters_of
from ..models.registry import ModuleRegistry
from .oneflow_calls import WORLD, OneFlowCalls
from .oneflow_rounding import OneFlowRounding
from .oneflow_tensors import OneFlowBackend, numbers
from .step_machine import StepMachine, is_called_from
from .torch_steps import TorchSteps

MAX_PASSES = 4096  # a process may run backward passes for ever and never step
_STEP = "decorated_step"  # on the stack while another optimizer's step calls this one
_RUNNING = ("bias_correction1", "bias_correction2")  # Adam keeps these among its settings


class OneFlowSteps(StepMachine):
    name = "oneflow"
    backends = ("oneflow",)
    backend: OneFlowBackend = OneFlowBackend()

    def attach(self) -> None:
        self._passes: list[list[Any]] = []  # the losses of each since the last step
        self._cleared: dict[int, int] = {}  # by a parameter's id, the passes before its `zero_grad`
        self._norms: list[Any] = []  # that clipping took
        self._restored = False
        self._rounding = OneFlowRounding(self.probe)
        modules = _Modules(self.probe)
        modules.attach()
        self._set_up(modules)

    def on_rank(self) -> None:
        super().on_rank()
        self._warned: set[str] = set()
        # By number, the optimizers that have stepped since the last `zero_grad`, and the ids of
        # their parameters whose gradients were not zero before any backward pass since.
        self._uncleared: dict[int, weakref.ref[Any]] = {}
        self._stale: dict[int, set[int]] = {}

    def _hook(self, flow: Any) -> None:
        self._flow, wrap = flow, self.probe.wrap
        wrap(self, flow.optim.Optimizer, "__init__", after=self._created)
        wrap(self, flow.autograd, "backward", self._before_backward, self._after_backward)
        wrap(self, flow.nn.Module, "load_state_dict", after=self._state_loaded)
        for holder in (flow.nn.Module, flow.optim.Optimizer):
            wrap(self, holder, "zero_grad", after=self._zeroed)
        clip = wrap(self, flow.nn.utils.clip_grad, "clip_grad_norm_", after=self._clipped)
        for home in ("oneflow.nn.utils", "oneflow.optim.optimizer"):
            vars(sys.modules[home])["clip_grad_norm_"] = clip
        wrap(self, flow.nn.Graph, "__call__", after=self._graph_ran)
        self._rounding.follow(flow)
        if flow.env.get_world_size() > 1:  # importing OneFlow is what joins the other ranks
            self._take_rank()
            OneFlowCalls(self.probe).follow(flow)

    def _created(self, _: None, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """OneFlow gives each optimizer a `step` of its own, whose wrapper then holds the view."""
        view = _Optimizer(optimizer)
        self.optimizers.know(view)

        def before(*args: Any, **kwargs: Any) -> None:
            if not is_called_from(_STEP):
                self._before_optimizer(view, any(map(callable, (*args, *kwargs.values()))))

        def after(*args: Any, **kwargs: Any) -> None:
            if not is_called_from(_STEP):
                self._after_optimizer(view)

        self.probe.wrap(self, optimizer, "step", before, after)

    def _graph_ran(self, _: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        self.probe.instrument(Calls).finished += 1  # or a job of graphs would seem to hang
        if graph._opts:
            self._take_rank()
            self._not_checked("the steps that OneFlow runs inside an nn.Graph.")

    def _take_rank(self) -> None:
        env, probe = self._flow.env, self.probe
        if probe.log.rank is None:
            size = env.get_world_size()
            probe.take_rank((env.get_rank(), size) if size > 1 else None)
            if size > 1 and probe.log.rank is not None:
                probe.emit(GroupEvent(name=WORLD, ranks=list(range(size))))

    def _not_checked(self, what: str) -> None:
        if what not in self._warned and self.probe.log.rank == 0:
            self._warned.add(what)
            self.probe.emit(WarningEvent(message=what))

    def _is_eager(self) -> bool:
        lazy = self._flow._oneflow_internal.lazy_mode.is_enabled()
        return not lazy and self.probe.log.folder is not None

    def _is_recording(self) -> bool:
        if not self._is_eager():
            return False
        self._take_rank()
        if self.probe.completed and self._written is None:
            self._not_checked("OneFlow's steps, since a torch optimizer stepped first.")
            return False
        return True

    def on_baseline(self, step: Step) -> None:
        self.probe.guard.off.add(TorchSteps.name)  # a rank has one count of steps
        self._not_checked("OneFlow's batches and checkpoints, and the sizes of its collectives.")

    def _before_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_eager():
            return
        self._begin_pass()
        self._rounding.see_pass(_listed(tensors))
        self._norms = []
        # A script may clear its gradients by hand, so without a `zero_grad` the values decide.
        for number, reference in list(self._uncleared.items()):
            optimizer = reference()
            held = list(filter(self.backend.is_here, parameters_of(optimizer))) if optimizer else []
            norms = self.backend.measure([parameter.grad for parameter in held]).norms
            left = {id(parameter) for parameter, norm in zip(held, norms) if norm}
            self._stale[number] = left & self._stale.get(number, left)
            if not self._stale[number]:
                del self._uncleared[number], self._stale[number]

    def _after_backward(
        self, _: None, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if self._is_eager():
            losses = map(self.backend.scalar, _listed(tensors) if grad_tensors is None else ())
            if len(self._passes) == MAX_PASSES:
                self._passes, self._cleared = [], {}
            self._passes.append([loss for loss in losses if loss is not None])

    def _clipped(
        self, norm: Any, parameters: Any, max_norm: Any, norm_type: Any = 2, *a: Any, **k: Any
    ) -> None:
        if norm_type == 2 and self._is_eager():
            self._norms.append(self.backend.scalar(norm))

    def _zeroed(self, _: None, holder: Any, *args: Any, **kwargs: Any) -> None:
        self._uncleared, self._stale = {}, {}
        if self._passes:
            is_module = isinstance(holder, self._flow.nn.Module)
            held = holder.parameters() if is_module else parameters_of(_Optimizer(holder))
            self._cleared.update(dict.fromkeys(map(id, held), len(self._passes)))

    def _state_loaded(self, *args: Any, **kwargs: Any) -> None:
        self._restored = True

    def on_gradients(self, step: Step) -> None:
        self._rounding.on_gradients(step)
        event, stale = step.event, self._stale.pop(step.optimizer_number, ())
        # A master copy, which is in no module, has its gradient replaced and not added to.
        found = [
            at for at in step.held if id(step.parameters[at]) in stale and step.rows[at].module
        ]
        event.carried = sorted({*found, *event.carried}) or ()
        if self._norms:
            # The norm lands on the ranks of the first parameter; the others cannot know it.
            is_known = all(norm is not None for norm in self._norms)
            event.grad_norm = math.hypot(*numbers(self._norms)) if is_known else None
            event.clipped = True

    def after_update(self, step: Step) -> None:
        self._rounding.after_update(step)
        self._uncleared[step.optimizer_number] = weakref.ref(step.optimizer)
        if step.updates:
            return
        held = parameters_of(step.optimizer) if self._cleared else []
        discarded = min((self._cleared.get(id(parameter), 0) for parameter in held), default=0)
        passes = self._passes[discarded:] or self._passes
        losses = [loss for own in passes for loss in own]
        step.event.loss = sum(numbers(losses)) if losses else None
        step.event.backwards = None if len(passes) == 1 else len(passes)
        step.event.job_step, step.event.restored = step.optimizer.count, self._restored
        self._passes, self._cleared, self._restored = [], {}, False


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]


class _Optimizer(Engine):
    """A OneFlow optimizer, whose parameter groups are not dicts as torch's are."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self.kind = type(optimizer).__name__

    def settings(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.options.items() if key not in _RUNNING}
            for group in self.owner.param_groups
        ]

    def trained(self) -> list[list[Any]]:
        return [group.parameters for group in self.owner.param_groups]

    @property
    def count(self) -> int | None:
        """Of its updates, which a checkpoint carries on. A script's own class may keep none."""
        count = self.owner._state.get("step")
        return count if isinstance(count, int) and count else None


class _Modules(ModuleRegistry):
    """OneFlow has no registration hooks, as torch does."""

    name = library = "oneflow"

    def _hook(self, flow: Any) -> None:
        base, wrap = flow.nn.Module, self.probe.wrap

        def assigning(module: Any, name: str, value: Any) -> None:
            if issubclass(type(value), base):
                self._child(module, name, value)

        wrap(self, base, "__setattr__", before=assigning)
        wrap(self, base, "add_module", after=self._added)
        wrap(self, base, "register_parameter", before=self._registering)
        wrap(self, base, "_apply", after=self._converted)
        wrap(self, base, "__setstate__", after=self._copied)

    # The parameters bear OneFlow's own names, since scripts pass them by keyword too.
    def _added(self, _: None, parent: Any, name: str, module: Any) -> None:
        self._child(parent, name, module)

    def _registering(self, module: Any, name: str, param: Any) -> None:
        if "_parameters" in vars(module):
            self._parameter(module, name, param)

    def _converted(self, _: Any, module: Any, fn: Any) -> None:
        """`to_global` puts new parameters in place without registering them."""
        for name, parameter in module._parameters.items():
            self._first_owners[id(parameter)] = (weakref.ref(module), name)
