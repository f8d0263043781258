"""The probe of one process, the instruments that it calls, and the step that it shows them."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any, Callable, TypeVar, cast

from .backends.backend import Backend
from .checksums.dispatch import Replay
from .device.cuda import capturing
from .device.readback import Outbox
from .device.tensors import compiling_check
from .events import BaselineEvent, Event, ParameterRow, StepEvent, SwitchedOffEvent
from .hooks.guard import Guard
from .hooks.imports import ImportWatcher
from .hooks.like_importlib_bootstrap import surrounded, surrounded_method
from .hooks.schedule import Listener, Schedule
from .models.placement import Placements
from .process_log import ProcessLog


@dataclass
class Step:
    """The step in progress. Its tensors are lent for the length of one call: keep none."""

    number: int
    # The library that trains, which knows how to read its tensors.
    backend: Backend = field(default_factory=Backend)
    # What is written of the step. Any field may hold a `Late` of its value.
    event: StepEvent = field(init=False)
    # The rows of the last `parameters` event, and the parameters themselves in the same order.
    rows: Sequence[ParameterRow] = ()
    parameters: list[Any] = field(default_factory=list)
    # The positions of those that FSDP1 or ZeRO 3 keeps in a flat buffer.
    flat: frozenset[int] = frozenset()
    # Whether all of them are ordinary tensors, which can be read without `tensors.local`.
    plain: bool = False
    # The optimizer that is stepping, and the positions of its parameters.
    optimizer: Any = None
    optimizer_number: int = 0
    held: list[int] = field(default_factory=list)
    # For `read_gradients`: one for each parameter, or None where they cannot be seen; and whether
    # an optimizer is about to apply them.
    gradients: list[Any] | None = None
    applied: bool = True
    # How many optimizers have already stepped in this step.
    updates: int = 0
    # Whether the optimizer has a closure, which computes the gradients within its step.
    has_closure: bool = False
    # Whether its event went out before this optimizer stepped, so that new fields are lost.
    is_written: bool = False
    # The loss scale that the gradients still carry: a tensor, or None when they carry none.
    gradient_scale: Any = None

    def __post_init__(self) -> None:
        self.event = StepEvent(step=self.number) if self.number else BaselineEvent(step=0)

    def measure(self, tensors: list[Any], replay: Replay | None = None) -> Any:
        """`Measures` of some of its parameters or gradients, or a `Late` of them."""
        return self.backend.measure(tensors, self.plain, replay)


class Instrument:
    """One thing that the probe records. Any error in a method turns that instrument off."""

    name = ""  # as TRACKER_OFF and the coverage give it
    backends: tuple[str, ...] = ("torch",)  # whose steps it is shown

    def __init__(self, probe: Probe) -> None:
        self.probe = probe

    def attach(self) -> None:
        """Once, perhaps before torch is imported: set up hooks with `probe.when_imported`."""

    def on_rank(self) -> None:
        """The process has become a rank and has a new log."""

    def on_run(self) -> None:
        """The process has moved to another run, as for the next trial of a sweep."""

    def on_loaded(self, path: str) -> None:
        """A checkpoint has been read."""

    def catch_up(self) -> None:
        """The count of steps is about to be read: record an update that no hook has shown."""

    def on_batch(self, batch: Any, iterator: Any) -> None:
        """A DataLoader's iterator has given a batch."""

    def before_backward(self) -> None:
        """An outermost backward pass begins."""

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        """The tensors that it starts from, and whether the caller gave their gradients."""

    def after_backward(self) -> None:
        """It has ended."""

    def after_grad(self, roots: list[Any], seeded: bool, gradients: list[tuple[Any, Any]]) -> None:
        """`torch.autograd.grad` has returned: each of its inputs, with its gradient."""

    def on_unseen_pass(self) -> None:
        """A pass has run on tensors that cannot be looked at, as under `torch.func`."""

    def on_modules(self, modules: list[Any], placements: Placements) -> None:
        """The parameters are being described: declare what a framework knows of them."""

    def before_step(self, optimizer: Any) -> None:
        """An optimizer is about to update. The process may yet move to another run."""

    def read_baseline(self, step: Step) -> None:
        """Put the initial weights into `step.event`. Write nothing: no update may follow."""

    def read_gradients(self, step: Step) -> None:
        """Put `step.gradients` into `step.event`. Write nothing: no update may follow."""

    def on_baseline(self, step: Step) -> None:
        """Before the first update: `step.number` is 0, and its event is the baseline."""

    def before_update(self, step: Step) -> None:
        """The weights have not yet been touched by `step.optimizer`."""

    def on_gradients(self, step: Step) -> None:
        """`step.optimizer` applies or skips the gradients that have just been read."""

    def before_inner_step(self, step: Step, optimizer: Any, options: dict[str, Any]) -> None:
        """The engine `step.optimizer` steps one of torch's, with these keyword arguments."""

    def after_update(self, step: Step) -> None:
        """An optimizer has stepped or was skipped. With several, it is called for each."""

    def on_exit(self) -> None:
        """The interpreter is ending."""

    def on_fork(self) -> None:
        """This is a forked child, which has no log, no rank and no threads."""


Hook = Callable[..., Any]
T = TypeVar("T", bound=Instrument)


class Probe:
    def __init__(self, folder: str, instruments: Iterable[type[Instrument]]) -> None:
        self.log = ProcessLog(folder)
        self.guard = Guard(self.log)
        self.completed = 0  # steps
        self._outbox = Outbox(self.log.write)
        self._held: list[StepEvent] = []
        self._imports = ImportWatcher()
        self._schedule = Schedule(self._listeners)
        self._instruments = {kind: kind.__new__(kind) for kind in instruments}
        for kind, instrument in self._instruments.items():
            try:  # even if it is switched off, since others read it
                kind.__init__(instrument, self)
            except Exception as error:
                self.guard.turn_off(kind.name, error)
        self._run: Hook = self.guard.run
        self._uncompiled: set[CodeType] = set()
        self._set_eval_frame: Hook | None = None  # dynamo's switch, once it is imported

    def instrument(self, kind: type[T]) -> T:
        return cast(T, self._instruments[kind])

    def tell(self, hook: str, *args: Any, backend: str | None = None) -> None:
        """Call the named method of `Instrument` on each instrument that overrides it and is awake.

        With a `backend`, only on those that follow its steps and are not idle.
        """
        schedule, off = self._schedule, self.guard.off
        if (plan := schedule.plans.get((hook, backend))) is None:
            plan = schedule.plan(hook, backend)
        for name, action in plan:
            if name not in off:
                try:
                    action(*args)
                except Exception as error:
                    if not self.guard.absorbs(name, error):
                        raise

    def _listeners(self, hook: str, backend: str | None) -> list[Listener]:
        methods = (
            (instrument, getattr(instrument, hook))
            for kind, instrument in self._instruments.items()
            if getattr(kind, hook) is not getattr(Instrument, hook)
            and (backend is None or backend in kind.backends)
        )
        return [
            (owner, method, (owner.name, self.guard.timed(owner.name, method)))
            for owner, method in methods
        ]

    def set_idle(self, instrument: Instrument, is_idle: bool) -> None:
        """An idle instrument is shown no step and no backward pass, and so costs them nothing."""
        self._schedule.set_idle(instrument, is_idle)

    def sleep(self, *methods: Hook, until: float = math.inf) -> None:
        """These hooks of an instrument, or what it gave to `wrap`, have nothing to do for now.

        They are called again once the step before `until` has ended, and whenever the count of
        steps starts afresh. That may be early, so each must still check whether it is due.
        """
        if until > self.completed + 1:
            self._schedule.sleep(methods, until)

    def wake(self, *methods: Hook) -> None:
        self._schedule.wake(methods)

    def complete(self, step: int) -> None:
        self.completed = step
        if step + 1 >= self._schedule.next_due:
            self._schedule.wake_for(step + 1)

    def _restart_count(self) -> None:
        self.completed = 0
        self._schedule.wake_for(math.inf)

    def take_rank(self, place: tuple[int, int] | None = None) -> None:
        """Become the given (rank, world size), or the one that torch or the launcher gives."""
        if self.log.take_rank(place):
            self._restart_count()
            if self.guard.switched_off:
                self.emit(SwitchedOffEvent(instruments=self.guard.switched_off))
            for failure in list(self.guard.failures):  # the new log must say what it will lack
                self.emit(failure)
            self.tell("on_rank")

    def emit(self, event: Event) -> None:
        """Write an event now, from any thread."""
        self.log.write(event)

    def emit_late(self, event: Event) -> None:
        """Write an event whose fields may be `Late`, in order with the steps."""
        self._outbox.put(event)
        if self._outbox.waiting:
            self._outbox.send()

    def hold_step(self, event: StepEvent) -> None:
        """Keep a finished step back, because another optimizer may still add to it."""
        self._held[:] = [event]

    def take_held_step(self) -> StepEvent | None:
        try:
            return self._held.pop()  # atomic, so only one thread gets it
        except IndexError:
            return None

    def release_step(self) -> None:
        """Let a held step go."""
        if (event := self.take_held_step()) is not None:
            self._outbox.put(event)

    def flush(self, wait: bool = False) -> None:
        """Write what has arrived from the device; with `wait`, all that it will still finish."""
        if self._held:
            self.release_step()
        if wait:
            self._outbox.drain()
        elif self._outbox.waiting:
            self._outbox.send()

    def write_arrived(self) -> None:
        """As `flush`, but a held step stays held. Neither calls CUDA, so any thread may."""
        self.guard.run("readback", self._outbox.send)

    @property
    def device_is_stuck(self) -> bool:
        """Work that is given to it now may block the host."""
        return self._outbox.is_stuck

    def when_imported(self, owner: Instrument, module: str, callback: Hook) -> None:
        self._imports.when_imported(module, partial(self.guard.run, owner.name, callback))

    def hook(self, owner: Instrument, action: Hook) -> Hook:
        """`action`, guarded and out of dynamo's sight. Inside compiled code it breaks the graph."""
        return self._guarded(owner, action, compiling=compiling_check(), breaks_graph=True)

    def wrap(
        self,
        owner: Instrument,
        holder: Any,
        attribute: str,
        before: Hook | None = None,
        after: Hook | None = None,
    ) -> Hook:
        """Surround a torch function or method with guarded calls.

        Compiled code skips them, and so does the capture of a CUDA graph.
        `before` gets the call's arguments; `after` gets the result and then the arguments.
        """
        enter, leave = (
            one and self._guarded(owner, one, unless=capturing) for one in (before, after)
        )
        wrapper = surrounded(getattr(holder, attribute), enter, leave, None, compiling_check())
        self.never_compile(wrapper)
        setattr(holder, attribute, wrapper)
        return wrapper

    def wrap_method(
        self, owner: Instrument, holder: type, name: str, before: Hook, after: Hook
    ) -> None:
        """Surround a method, of a pybind11 class too, with calls that also see it fail.

        `before` gets the object and the arguments; `after` the object and the result, or None.
        """
        enter, leave = self.listener(owner, before), self.listener(owner, after)
        method = surrounded_method(getattr(holder, name), enter, leave)
        # Under any other name, pybind11 takes it for a subclass's override and calls it forever.
        method.__code__ = method.__code__.replace(co_name=name)
        self.never_compile(method)
        setattr(holder, name, method)

    def wrap_plain(
        self,
        owner: Instrument,
        holder: Any,
        attribute: str,
        before: Hook | None = None,
        after: Hook | None = None,
        failed: Hook | None = None,
    ) -> None:
        """As `wrap`, for a function that is never compiled, in a process that may have no torch.

        `failed` gets the exception and then the arguments.
        """
        run = partial(self.guard.run, owner.name)
        enter, leave, fail = (one and partial(run, one) for one in (before, after, failed))
        setattr(holder, attribute, surrounded(getattr(holder, attribute), enter, leave, fail))

    def listener(self, owner: Instrument, action: Hook) -> Hook:
        """`action`, guarded, for a hook that compiled code may skip and must not break on."""
        return self._guarded(owner, action, compiling=compiling_check())

    def _guarded(
        self,
        owner: Instrument,
        action: Hook,
        compiling: Callable[[], bool] | None = None,
        unless: Callable[[], bool] | None = None,
        breaks_graph: bool = False,
    ) -> Hook:
        """Without `compiling`, its caller must know that dynamo is not tracing.

        Dynamo may still be waiting for frames, as after a graph break. This turns it off as
        `dynamo.disable` does, without that function's layers.
        """
        guard, name, asleep = self.guard, owner.name, self._schedule.asleep
        timed = guard.timed(name, action)

        def guarded(*args: Any, **kwargs: Any) -> None:
            if compiling is not None and compiling():
                if breaks_graph:
                    self._run(name, action, *args, **kwargs)
                return
            if name in guard.off or action in asleep:
                return
            switch = self._set_eval_frame
            compiler = switch(None) if switch else None
            try:
                if unless is None or not unless():
                    timed(*args, **kwargs)
            except Exception as error:
                if not guard.absorbs(name, error):
                    raise
            finally:
                if switch and compiler is not None:
                    switch(compiler)

        self.never_compile(guarded)
        return guarded

    def never_compile(self, function: Hook) -> None:
        """Dynamo would take a hook that torch calls during compiled code for the job's own."""
        code = function.__code__
        if code not in self._uncompiled:
            self._uncompiled.add(code)

            def skip(dynamo: Any) -> None:
                dynamo.eval_frame.skip_code(code)
                self._run = dynamo.disable(self.guard.run)
                self._set_eval_frame = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame

            self._imports.when_imported("torch._dynamo", partial(self.guard.run, "compile", skip))

    def move_to(self, folder: str | None) -> None:
        """End this run's log and start afresh in another run's folder; None stops recording."""
        self.tell("catch_up")
        self.guard.run("readback", self.flush, True)
        self.log.move_to(folder)
        self._restart_count()

    def close(self) -> None:
        self.tell("catch_up")
        self.guard.run("readback", self.flush, True)
        self.tell("on_exit")

    def forked(self) -> None:
        self.log.forked(has_trained=self.completed > 0)
        self._restart_count()
        self._held.clear()
        self._outbox.clear()
        self.tell("on_fork")
