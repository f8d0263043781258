"""Tells where one step ends and the next begins, and shows each to the instruments.

A step is the updates of one or more optimizers with no backward pass between them. The instruments
see, in this order:

    once:               read_baseline, on_baseline
    each optimizer:     before_update, read_gradients, on_gradients, (it steps), after_update

A subclass for each library hooks its backward passes and optimizers, and calls `_begin_pass`,
`_before_optimizer` and `_after_optimizer`.
"""

from __future__ import annotations

import copy
import functools
import sys
import time
import weakref
from operator import attrgetter
from types import CodeType
from typing import Any

from ..core import Instrument, Step
from ..events import ParametersEvent
from ..models.optimizers import Engine, Optimizers
from ..models.registry import ModuleRegistry
from ..models.table import ParameterTable
from .backend import Backend

_grad = attrgetter("grad")


class StepMachine(Instrument):
    backend: Backend

    def _set_up(self, modules: ModuleRegistry) -> None:
        """From the subclass's `attach`."""
        self._tell = functools.partial(self.probe.tell, backend=self.backend.name)
        self.optimizers = Optimizers()
        self.table = ParameterTable(self.probe, self.backend, modules, self.optimizers)
        self._parameters = ParametersEvent(rows=[])  # as they are now, written or not
        self._has_closure = False
        self._early: Step | None = None  # the next, as `before_update` left it ahead of a closure
        self._undecided: weakref.ref[Any] | None = None  # has a closure, and may join a held step
        self._engine: Engine | None = None  # whose step is under way
        self._engine_is_stale = False  # a backward pass has begun since: the step never ended
        self.on_rank()
        self.probe.when_imported(self, self.backend.name, self._hook)

    def _hook(self, library: Any) -> None:
        raise NotImplementedError

    def _is_recording(self) -> bool:
        raise NotImplementedError

    def _is_in_backward(self) -> bool:
        """Whether the optimizer is stepping within a backward pass."""
        return False

    def _take_rank(self) -> None:
        self.probe.take_rank()

    def on_rank(self) -> None:
        self._step = Step(0)
        self._stepped: list[int] = []  # optimizers, since the last backward pass
        self._written: ParametersEvent | None = None  # the last that the log has
        self._ended_at: float | None = None
        self.table.restart()

    def on_run(self) -> None:
        self.table.retire()

    def _begin_pass(self) -> None:
        """An outermost backward pass begins, so no further optimizer can join the last step."""
        self._stepped, self._engine_is_stale = [], True
        if self._ended_at is None:
            self._ended_at = time.perf_counter()
        self.probe.flush()
        if self._undecided is not None and (optimizer := self._undecided()) is not None:
            self._show_early(optimizer)

    def _before_optimizer(self, optimizer: Any, has_closure: bool) -> None:
        # A closure computes the gradients inside the step, so they can only be read after it.
        self._has_closure = has_closure
        if not self._is_recording():
            return
        if not has_closure:
            self._begin(optimizer)
            self._show_grads()
            return
        self._prepare(optimizer)
        self._step.optimizer = optimizer
        if self._joins(optimizer):  # unless its closure runs a backward pass
            self._undecided = weakref.ref(optimizer)
        else:
            self._show_early(optimizer)

    def _after_optimizer(self, optimizer: Any) -> None:
        if self._is_recording():
            if self._has_closure:
                self._undecided = None
                self._enter(optimizer)
                self._show_grads()
            self._end(optimizer)

    def skipped(self, optimizer: Any) -> None:
        """A gradient scaler has passed over this optimizer's step."""
        if self._engine is not None:
            self._step.event.overflow = True
        elif self.name not in self.probe.guard.off and self._is_recording():
            self._begin(optimizer)
            self._show_grads()
            self._end(optimizer)

    def begin_engine(self, engine: Engine) -> None:
        """Until `end_engine`, the library's own optimizers are parts of this one's step."""
        self._drop_engine()
        if not self._is_recording():
            return
        self.optimizers.know(engine).outer = True
        for inner in engine.optimizers():
            self.optimizers.know(inner).inner = True
        engine.pinned = engine.param_groups
        self._begin(engine)
        self._engine, self._has_shown_engine, self._engine_is_stale = engine, False, False

    def show_engine_gradients(self, applied: bool = True) -> None:
        if self._engine is not None and not self._has_shown_engine:
            self._has_shown_engine, step = True, self._step
            step.applied = applied
            self._show_gradients(self._engine.gradients(step.parameters) if applied else None)
            step.applied = True

    def end_engine(self, engine: Engine) -> None:
        if engine is self._engine:
            self.show_engine_gradients(applied=False)
            self._engine = None
            self._lend(self._step, engine)  # a partition may be a new tensor by now
            self._end(engine)
            engine.pinned = None

    def _drop_engine(self) -> None:
        if self._engine is not None:
            self._engine.pinned = None
            self._engine = None

    def read_ahead(self, engine: Engine, gradients: dict[int, Any] | None = None) -> Step:
        """Read what an update that no hook announces would destroy. Nothing goes into the log.

        That is the baseline, or the given gradients, which are by the id of their parameter.
        """
        step = Step(0 if gradients is None else self.probe.completed + 1, self.backend)
        self._fill(step, engine)
        if gradients is not None:
            step.gradients = [gradients.get(id(parameter)) for parameter in step.parameters]
        self._tell("read_baseline" if gradients is None else "read_gradients", step)
        step.parameters, step.gradients, step.optimizer = [], None, None
        return step

    def record_past(self, engine: Engine, baseline: Step | None, gradients: Step | None) -> None:
        """Record an update that has happened, with what was read ahead of it."""
        if not self._is_recording():
            return
        self._stepped = []
        self._prepare(engine, baseline)
        self._enter(engine)
        step = self._step
        if gradients is not None and _has_same_rows(gradients, step):
            step.event = gradients.event
            step.event.step = step.number
        step.gradients = [None] * len(step.parameters)
        self._tell("on_gradients", step)
        step.gradients = None
        self._end(engine)

    def _show_grads(self) -> None:
        self._show_gradients(list(map(_grad, self._step.parameters)))

    def _show_gradients(self, gradients: list[Any] | None) -> None:
        step = self._step
        step.gradients = gradients
        self._tell("read_gradients", step)
        self._tell("on_gradients", step)
        step.gradients = None

    def _begin(self, optimizer: Any) -> None:
        self._prepare(optimizer)
        self._enter(optimizer)
        self._tell("before_update", self._step)

    def _prepare(self, optimizer: Any, read: Step | None = None) -> None:
        """Become a rank, with a baseline: `read`, if that was read ahead."""
        self._early = self._undecided = None
        self._tell("before_step", optimizer)
        self._take_rank()
        if self._written is None:
            self.table.restart()  # reading ahead may have given a number away
            baseline = Step(0, self.backend)
            self._lend(baseline, optimizer)
            if read is not None and _has_same_rows(read, baseline):
                baseline.event = read.event
            else:
                self._tell("read_baseline", baseline)
            self._tell("on_baseline", baseline)
            self.probe.emit_late(baseline.event)
            self._step = baseline

    def _show_early(self, optimizer: Any) -> None:
        """The step is opened only after its closure, which may raise or skip the batch."""
        self._undecided = None
        self.probe.flush()
        number = self.probe.completed + 1
        self._early = step = Step(number, self.backend, has_closure=True)
        self._lend(step, optimizer)
        self._tell("before_update", step)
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
            self._step = early if early and is_next else Step(number, self.backend)
            self._stepped = []
        self._lend(self._step, optimizer)
        self._step.gradient_scale = getattr(optimizer, "grad_scale", None)

    def _lend(self, step: Step, optimizer: Any) -> None:
        """Fill the step, and log its parameters if they have changed."""
        self._fill(step, optimizer)
        if self._parameters is not self._written:
            self._written = self._parameters
            self.probe.emit_late(self._parameters)

    def _fill(self, step: Step, optimizer: Any) -> None:
        table, number = self.table, self.optimizers.number(optimizer)
        parameters = table.fetch() if number in table.held else None
        if parameters is None:
            parameters, event = table.build(optimizer)
            # Instruments take the same list of rows to mean that nothing has changed.
            written = self._written
            self._parameters = written if written is not None and event == written else event
        step.rows, step.parameters = self._parameters.rows, parameters
        step.plain, step.flat = table.plain, table.flat
        step.optimizer, step.optimizer_number = optimizer, number
        step.held = table.held.get(number, [])

    def _end(self, optimizer: Any) -> None:
        probe, step = self.probe, self._step
        self.optimizers.note_step(optimizer, self._stepped)
        self._stepped.append(step.optimizer_number)
        if self._stepped != [0]:
            step.event.optimizers = list(self._stepped)
        self._tell("after_update", step)
        if not step.updates:
            now, before = time.perf_counter(), self._ended_at
            step.event.seconds = before and round(now - before, 5)
            self._ended_at = now
        step.updates += 1
        step.parameters, step.optimizer, step.gradient_scale = [], None, None
        probe.complete(step.number)
        if step.is_written:
            return
        if len(self.optimizers) > 1 and (
            self._is_in_backward() or self.optimizers.may_follow(self._stepped)
        ):
            probe.hold_step(step.event)
        else:
            probe.emit_late(step.event)


def _has_same_rows(one: Step, other: Step) -> bool:
    names = [[(row.name, row.shape) for row in step.rows] for step in (one, other)]
    return names[0] == names[1]


def callers() -> list[CodeType]:
    """The stack's functions, innermost first. No exception confuses it, as it can a counter."""
    frame, found = sys._getframe().f_back, []
    while frame is not None:
        found.append(frame.f_code)
        frame = frame.f_back
    return found


def is_called_from(function: str) -> bool:
    frame = sys._getframe().f_back  # not `callers`, since this runs at every step
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None
