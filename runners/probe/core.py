"""The probe of one process: its log, its guard and the calls to its instruments."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import CodeType
from typing import Any, Callable, TypeVar

from .cuda import capturing
from .events import Event, StepEvent, untyped
from .guard import Guard
from .imports import ImportWatcher
from .instrument import Instrument
from .journal import Journal
from .like_importlib_bootstrap import surrounded
from .readback import Outbox
from .tensors import compiling_check

Hook = Callable[..., Any]
T = TypeVar("T", bound=Instrument)


class Probe:
    def __init__(self, folder: str, instruments: Iterable[type[Instrument]]) -> None:
        self.journal = Journal(folder)
        self.guard = Guard(self.journal)
        self.completed = 0  # steps
        self._outbox = Outbox(self.journal.write)
        self._held: list[StepEvent] = []
        self._imports = ImportWatcher()
        self._instruments = {kind: kind.__new__(kind) for kind in instruments}
        for kind, instrument in self._instruments.items():
            try:  # even if it is switched off, since others read it
                kind.__init__(instrument, self)
            except Exception as error:
                self.guard.turn_off(kind.name, error)
        self._run: Hook = self.guard.run
        self._uncompiled: set[CodeType] = set()
        self._listeners: dict[str, list[tuple[str, Hook]]] = {}

    def instrument(self, kind: type[T]) -> T:
        found = self._instruments[kind]
        assert isinstance(found, kind)
        return found

    def tell(self, moment: str, *args: Any) -> None:
        """Call the method named `moment` of each instrument that has one of its own."""
        if moment not in self._listeners:
            self._listeners[moment] = [
                (instrument.name, getattr(instrument, moment))
                for kind, instrument in self._instruments.items()
                if getattr(kind, moment) is not getattr(Instrument, moment)
            ]
        for name, listener in self._listeners[moment]:
            self.guard.run(name, listener, *args)

    def take_rank(self, place: tuple[int, int] | None = None) -> None:
        """Become the given (rank, world size), or the one that torch or the launcher gives."""
        if self.journal.take_rank(place):
            self.completed = 0
            if self.guard.switched_off:
                self.emit("switched_off", instruments=self.guard.switched_off)
            for failure in list(self.guard.failures):  # the new log must say what it will lack
                self.emit("instrument_failed", **failure)
            self.tell("on_rank")

    def emit(self, event: Event, /, **fields: None) -> None:
        """Write an event now, from any thread."""
        self.journal.write(untyped(event, fields))  # TRANSITION

    def emit_late(self, event: Event, fields: None = None) -> None:
        """Write an event whose fields may be `Late`, in order with the steps."""
        event = untyped(event, fields)  # TRANSITION
        self._outbox.put(event)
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
        event = self.take_held_step()
        if event is not None:
            self._outbox.put(event)

    def flush(self, wait: bool = False) -> None:
        """Write what has arrived from the device; with `wait`, all that it will still finish."""
        self.release_step()
        if wait:
            self._outbox.drain()
        else:
            self._outbox.send()

    def write_arrived(self) -> None:
        """As `flush`, but a held step stays held. Neither calls CUDA, so any thread may."""
        self.guard.run("readback", self._outbox.send)

    @property
    def device_is_stuck(self) -> bool:
        """Work that is given to it now may block the host."""
        return self._outbox.is_stuck

    def when_imported(self, owner: Instrument, module: str, callback: Hook) -> None:
        self._imports.when_imported(module, functools.partial(self.guard.run, owner.name, callback))

    def hook(self, owner: Instrument, action: Hook) -> Hook:
        """`action`, guarded and out of dynamo's sight. Inside compiled code it breaks the graph."""

        def guarded(*args: Any, **kwargs: Any) -> None:
            self._run(owner.name, action, *args, **kwargs)

        self.never_compile(guarded)
        return guarded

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

        def guarded(action: Hook) -> Hook:
            def run(*args: Any, **kwargs: Any) -> None:
                self._run(owner.name, _unless_capturing, action, args, kwargs)

            self.never_compile(run)
            return run

        enter, leave = before and guarded(before), after and guarded(after)
        wrapper = surrounded(getattr(holder, attribute), enter, leave, None, compiling_check())
        self.never_compile(wrapper)
        setattr(holder, attribute, wrapper)
        return wrapper

    def listener(self, owner: Instrument, action: Hook) -> Hook:
        """`action`, guarded, for a hook that compiled code may skip and must not break on."""
        compiling = compiling_check()

        def listen(*args: Any) -> None:
            if not compiling():
                self._run(owner.name, action, *args)

        self.never_compile(listen)
        return listen

    def never_compile(self, function: Hook) -> None:
        """Dynamo would take a hook that torch calls during compiled code for the job's own."""
        code = function.__code__
        if code not in self._uncompiled:
            self._uncompiled.add(code)

            def skip(dynamo: Any) -> None:
                dynamo.eval_frame.skip_code(code)
                self._run = dynamo.disable(self.guard.run)

            self._imports.when_imported(
                "torch._dynamo", functools.partial(self.guard.run, "compile", skip)
            )

    def move_to(self, folder: str | None) -> None:
        """End this run's log and start afresh in another run's folder; None stops recording."""
        self.tell("catch_up")
        self.guard.run("readback", self.flush, True)
        self.journal.move_to(folder)
        self.completed = 0

    def close(self) -> None:
        self.tell("catch_up")
        self.guard.run("readback", self.flush, True)
        self.tell("on_exit")

    def forked(self) -> None:
        self.journal.forked(has_trained=self.completed > 0)
        self.completed = 0
        self._held.clear()
        self._outbox.clear()
        self.tell("on_fork")


def _unless_capturing(action: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not capturing():
        action(*args, **kwargs)
