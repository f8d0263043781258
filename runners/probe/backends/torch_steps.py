"""Tells where one step ends and the next begins, and shows each to the other instruments."""

from __future__ import annotations

import copy
import re
import sys
import time
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from ..core import Instrument, Step
from ..device.cuda import capturing
from ..hooks.like_importlib_bootstrap import with_inputs_listed
from ..models.optimizers import Engine, Optimizers
from ..models.table import Table

# torch's distributed checkpoints, torchtitan and DeepSpeed step once to make an optimizer's state.
_PRIMING = re.compile(r"_?init\w*_optim\w*_states?")
_MOST_FRAMES = 24


class Steps(Instrument):
    name = "steps"

    def attach(self) -> None:
        self.calls = 0  # of any optimizer
        self.optimizers = Optimizers()
        self._table = Table(self.probe, self.optimizers)
        self._updating = self._nested = False
        self._early: Step | None = None  # the next, as `before_update` left it ahead of a closure
        self._undecided: weakref.ref[Any] | None = None  # has a closure, and may join a held step
        self._engine: Engine | None = None  # whose step is under way
        self._engine_is_stale = False  # a backward pass has begun since: the step never ended
        self._has_gradients = False  # a backward pass has begun since the last update
        self._roots: list[int] = []  # of the backward pass in progress
        self.on_rank()
        self.probe.when_imported(self, "torch", self._hook)

    def on_rank(self) -> None:
        self._step = Step(0)
        self._stepped: list[int] = []  # optimizers, since the last backward pass
        self._written: dict[str, Any] | None = None
        self._event: Any = None  # the `parameters` that are current, written or not
        self._ended_at: float | None = None
        self._captured = False
        self.optimizers.restart()
        self._table.forget()

    def on_run(self) -> None:
        self.retire()

    def retire(self) -> None:
        """Leave what has been trained so far out of the table, until it steps again."""
        self.optimizers.retire()
        self._table.retire()

    def _hook(self, torch: Any) -> None:
        home, probe = sys.modules["torch.optim.optimizer"], self.probe
        self._task_id = torch._C._current_graph_task_id
        self._home = home.__file__
        home.register_optimizer_step_pre_hook(probe.hook(self, self._before_step))
        home.register_optimizer_step_post_hook(probe.hook(self, self._after_step))
        probe.wrap(self, home.Optimizer, "__init__", after=self._created)
        self.follow_backward(torch.autograd, "backward")
        keep_scriptable(torch.autograd.backward, "aten::backward")

    def follow_backward(self, module: Any, function: str, select: Any = None) -> None:
        """A function that runs a backward pass from its first argument, seeded by its second.

        Where its arguments are others, `select` picks those two out of them.
        """

        def before(*args: Any, **kwargs: Any) -> None:
            self._before_backward(*select(*args, **kwargs))

        enter = self._before_backward if select is None else before
        self.probe.wrap(self, module, function, enter, self._after_backward)

    def _created(self, _: None, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self.optimizers.know(optimizer)

    def _before_backward(
        self, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        # Reentrant checkpointing starts passes within a pass.
        if self._task_id() != -1:
            return
        roots = list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]
        if self._roots == list(map(id, roots)) and is_passed_on():
            return
        self._roots = []  # a pass that raised has left its own
        self.probe.tell("catch_up")
        self._roots = list(map(id, roots))
        self._stepped, self._engine_is_stale, self._has_gradients = [], True, True
        if self._ended_at is None:
            self._ended_at = time.perf_counter()
        self.probe.flush()
        if self._undecided is not None and (optimizer := self._undecided()) is not None:
            self._show_early(optimizer)
        seeds = grad_tensors if isinstance(grad_tensors, (list, tuple)) else [grad_tensors]
        self.probe.tell("on_backward_roots", roots, any(seed is not None for seed in seeds))
        self.probe.tell("before_backward")

    def _after_backward(self, *args: Any, **kwargs: Any) -> None:
        if self._roots and self._task_id() == -1:
            self._roots = []
            self.probe.tell("after_backward")
            if not self._updating:  # optimizers may have stepped within the pass
                self.probe.flush()

    def _is_inner(self) -> bool:
        """By the stack, since a counter would stay up after an exception in `step`."""
        frame, wrappers = sys._getframe().f_back, 0
        while frame is not None:
            code = frame.f_code
            if code.co_name == "wrapper" and code.co_filename == self._home:
                wrappers += "post_hook" in code.co_varnames
            frame = frame.f_back
        return wrappers > 1

    def _is_priming(self) -> bool:
        frame = None if self._has_gradients else sys._getframe().f_back
        for _ in range(_MOST_FRAMES):
            if frame is None or _PRIMING.fullmatch(frame.f_code.co_name):
                return frame is not None
            frame = frame.f_back
        return False

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._is_priming():
            return
        if self._engine_is_stale:
            self._drop_engine()
        if self._engine is not None:
            self.calls += 1
            self.optimizers.know(optimizer).inner = True
            self.show_engine_gradients()
            return
        if self._updating and self._is_inner():
            self._nested = True
            known = self.optimizers.know(optimizer)
            known.inner = optimizer is not self._step.optimizer
            return
        self._updating, self._nested = True, False
        self.calls += 1
        # A closure computes the gradients inside the step, so they can only be read after it.
        self._closure = any(map(callable, (*args[1:], *kwargs.values())))
        if self._recording():
            self._begin(optimizer, self._closure)
            if not self._closure:
                self._show_gradients()

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._engine is not None or self._is_priming() or (self._nested and self._is_inner()):
            return
        self._updating = False
        if self._recording():
            if self._closure:
                self._undecided = None
                self._enter(optimizer)
                self._show_gradients()
            self._end(optimizer)

    def skipped(self, optimizer: Any) -> None:
        """A gradient scaler has passed over this optimizer's step."""
        if self._engine is not None:
            self._step.fields["overflow"] = True
        elif self.name not in self.probe.guard.off and self._recording():
            self._begin(optimizer)
            self._show_gradients()
            self._end(optimizer)

    def begin_engine(self, engine: Engine) -> None:
        """Until `end_engine`, torch's optimizers are parts of this one's step."""
        self._drop_engine()
        if not self._recording():
            return
        self.optimizers.know(engine).outer = True
        for inner in engine.optimizers():
            self.optimizers.know(inner).inner = True
        engine.pinned = engine.param_groups
        self._begin(engine)
        self._engine, self._shown, self._engine_is_stale = engine, False, False

    def read_ahead(self, engine: Engine, gradients: dict[int, Any] | None = None) -> Step:
        """Read what an update that nothing announces would destroy. It leaves no trace in the log.

        That is the baseline, or the given gradients, which are by the id of their parameter.
        """
        number = 0 if gradients is None else self.probe.completed + 1
        step = Step(number)
        self._fill(step, engine)
        if gradients is not None:
            step.gradients = [gradients.get(id(parameter)) for parameter in step.parameters]
        self.probe.tell("read_baseline" if gradients is None else "read_gradients", step)
        step.parameters, step.gradients, step.optimizer = [], None, None
        return step

    def record_past(self, engine: Engine, baseline: Step | None, gradients: Step | None) -> None:
        """Record an update that has happened, with what was read ahead of it."""
        if not self._recording():
            return
        self._stepped = []
        self._prepare(engine, baseline)
        self._enter(engine)
        step = self._step
        if gradients is not None and _has_same_rows(gradients, step):
            step.fields.update(gradients.fields, step=step.number)
        step.gradients = [None] * len(step.parameters)
        self.probe.tell("on_gradients", step)
        step.gradients = None
        self._end(engine)

    def _drop_engine(self) -> None:
        if self._engine is not None:
            self._engine.pinned = None
            self._engine = None

    def show_engine_gradients(self, applied: bool = True) -> None:
        if self._engine is not None and not self._shown:
            self._shown, step = True, self._step
            step.gradients = self._engine.gradients(step.parameters) if applied else None
            step.applied = applied
            self.probe.tell("read_gradients", step)
            self.probe.tell("on_gradients", step)
            step.gradients, step.applied = None, True

    def end_engine(self, engine: Engine) -> None:
        if engine is self._engine:
            self.show_engine_gradients(applied=False)
            self._engine = None
            self._lend(self._step, engine)  # a partition may be a new tensor by now
            self._end(engine)
            engine.pinned = None

    def _show_gradients(self) -> None:
        step = self._step
        step.gradients = [parameter.grad for parameter in step.parameters]
        self.probe.tell("read_gradients", step)
        self.probe.tell("on_gradients", step)
        step.gradients = None

    def _recording(self) -> bool:
        if capturing():
            if not self._captured:
                self.probe.emit("captured", step=self.probe.completed + 1)
            self._captured = True
            return False
        return self.probe.journal.may_train()

    def _begin(self, optimizer: Any, has_closure: bool = False) -> None:
        self._prepare(optimizer)
        if not has_closure:
            self._enter(optimizer)
            self.probe.tell("before_update", self._step)
            return
        self._step.optimizer = optimizer
        if self._joins(optimizer):  # unless its closure runs a backward pass
            self._undecided = weakref.ref(optimizer)
        else:
            self._show_early(optimizer)

    def _prepare(self, optimizer: Any, read: Step | None = None) -> None:
        """Be a rank, with a baseline."""
        self._early = self._undecided = None
        self.probe.tell("before_step", optimizer)
        self.probe.take_rank()
        if self._written is None:
            self.optimizers.restart()  # reading ahead may have given a number away
            self._table.forget()
            baseline = Step(0)
            self._lend(baseline, optimizer)
            if read is not None and _has_same_rows(read, baseline):
                baseline.fields.update(read.fields)
            else:
                self.probe.tell("read_baseline", baseline)
            self.probe.tell("on_baseline", baseline)
            self.probe.emit_late(baseline.event)
            self._step = baseline

    def _show_early(self, optimizer: Any) -> None:
        """The step is opened only after its closure, which may raise or skip the batch."""
        self._undecided = None
        self.probe.flush()
        number = self.probe.completed + 1
        self._early = step = Step(number, has_closure=True)
        self._lend(step, optimizer)
        self.probe.tell("before_update", step)
        step.parameters, step.optimizer = [], None

    def _joins(self, optimizer: Any) -> bool:
        return bool(self._stepped) and self.optimizers.number(optimizer) not in self._stepped

    def _enter(self, optimizer: Any) -> None:
        """Add this optimizer to the open step, or open the next."""
        early, self._early = self._early, None
        if self._joins(optimizer):
            # If the step has been written, the next one's checksums show this update.
            self._step.is_written = self.probe.take_held_step() is None
            if self._step.is_written:
                self._step.event = copy.copy(self._step.event)
        else:
            self.probe.flush()
            number = self.probe.completed + 1
            is_next = early is not None and early.number == number
            self._step = early if early and is_next else Step(number)
            self._stepped = []
        self._lend(self._step, optimizer)
        self._step.gradient_scale = getattr(optimizer, "grad_scale", None)

    def _lend(self, step: Step, optimizer: Any) -> None:
        self._fill(step, optimizer)
        if self._event is not self._written:
            self._written = self._event
            self.probe.emit_late("parameters", self._event)

    def _fill(self, step: Step, optimizer: Any) -> None:
        table, number = self._table, self.optimizers.number(optimizer)
        parameters = None if table.held_by(number) is None else table.fetch()
        if parameters is None:
            parameters = table.build(optimizer)
            self._event = self._written if table.event == self._written else table.event
        step.rows, step.parameters, step.plain = self._event["rows"], parameters, table.plain
        step.optimizer, step.held = optimizer, table.held_by(number) or []
        step.optimizer_number = number

    def _end(self, optimizer: Any) -> None:
        probe, step = self.probe, self._step
        self.optimizers.note_step(optimizer, self._stepped)
        self._stepped.append(step.optimizer_number)
        self._has_gradients = False
        self._roots = self._roots if self._task_id() != -1 else []
        if self._stepped != [0]:
            step.fields["optimizers"] = list(self._stepped)
        probe.tell("after_update", step)
        if not step.updates:
            now, before = time.perf_counter(), self._ended_at
            step.fields["seconds"] = before and round(now - before, 5)
            self._ended_at = now
        step.updates += 1
        step.parameters, step.optimizer, step.gradient_scale = [], None, None
        probe.completed = step.number
        if step.is_written:
            return
        if len(self.optimizers) > 1 and (
            self._task_id() != -1 or self.optimizers.may_follow(self._stepped)
        ):
            probe.hold_step(step.event)
        else:
            probe.emit_late(step.event)


def _has_same_rows(one: Step, other: Step) -> bool:
    names = [[(row["name"], row["shape"]) for row in step.rows] for step in (one, other)]
    return names[0] == names[1]


def is_passed_on() -> bool:
    """Whether a torch function mode or a tensor subclass is calling the same function again."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code.co_name != "handle_torch_function":
        frame = frame.f_back
    return frame is not None


def keep_scriptable(wrapper: Any, operator: str) -> None:
    """TorchScript knows its built-in functions by identity, and would compile a wrapper."""
    sys.modules["torch.jit._builtins"]._register_builtin(wrapper, operator)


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
