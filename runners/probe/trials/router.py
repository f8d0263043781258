"""Sends a process's events to the run of its trial, and buffers them while that is not known.

What is written shortly before a new model's first update may belong to the next trial.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import cast

from .. import events, variables
from ..core import Probe
from ..events import Event, LoadedEvent, MetricsEvent, PlacementEvent, UpdateEvent
from ..instruments.script.console import Console
from ..instruments.script.description import DescriptionWriter
from ..instruments.script.metrics import Metrics
from .assignment import Assigner, has_declared_parent
from .buffer import EventBuffer
from .new_models import ModelHistory, NewModel
from .sweep import Sweep, SweepSettings, name_of

# Events are told apart by TYPE, since those of `tracker.log` may be of another copy of the probe.
_LOGGED = (MetricsEvent.TYPE, events.MediaEvent.TYPE)
_LAST = (events.ExceptionEvent.TYPE, events.ExitEvent.TYPE)
_CONSOLE = events.ConsoleEvent.TYPE


class Router:
    def __init__(
        self, probe: Probe, owner: str, sweep: Sweep, settings: SweepSettings, models: ModelHistory
    ) -> None:
        """`owner` is the instrument that is turned off if this fails."""
        self.assigner = Assigner(sweep, settings)
        self.buffer = EventBuffer(sweep.marks)
        self.label: str | None = None  # until the process has found its trial
        self.updates = 0  # in all trials since it joined its group
        self.is_declared = False  # it is between `init` and `finish`
        self.run_id: str | None = None  # as given to `init`
        self.labels_by_id: dict[str | None, str] = {}
        self.suspects_new_trial = False  # something has been built or loaded since the last update
        self._probe, self._log, self._sweep, self._models = probe, probe.log, sweep, models
        self._first_name = settings.name
        self._lock = threading.RLock()
        self._switching_thread: int | None = None
        self._intercepts = functools.partial(probe.guard.run, owner, self._intercept)
        self._log.intercepts = self._intercepts
        self._log.delays_rank = functools.partial(probe.guard.run, owner, self._on_rank)

    @property
    def may_split(self) -> bool:
        """An open `init` keeps one run, but ranks cannot know of one that only rank 0 has made."""
        is_kept = self.assigner.is_alone and variables.DECLARED in os.environ
        return self._models.first is not None and not is_kept

    def suspect_new_trial(self) -> None:
        if not self.suspects_new_trial:
            self.suspects_new_trial, self._log.intercepts = True, self._intercepts

    def join_group(self, rank: int, world_size: int) -> None:
        assigner = self.assigner
        if (rank, world_size) != (assigner.rank, assigner.world_size) and world_size > 1:
            self.updates = 0
            with contextlib.suppress(OSError):
                assigner.join_group(rank, world_size, self.label)
            if self.label is not None and self.label.rpartition(".")[0] != assigner.series:
                self.label = None  # a task that has joined the others after all

    def settle(self, model: NewModel | None = None) -> None:
        """A process that has no trial yet takes one."""
        with self._switching():
            if self.label is None:
                self.label = f"{self.assigner.series}.1"
                with contextlib.suppress(OSError):
                    label = self.assigner.choose(model, self.is_declared, self.run_id)
                    folder = self._sweep.open(label)
                    self._enter(label, folder)
                    self._log.continue_in(folder)
                    self._name_run(label)
                    self.note(model)
                self.flush()

    def begin_next(self, code: int, label: str | None, leads: bool) -> bool:
        """End this trial with `code`. If this process `leads`, the other ranks follow it."""
        assigner = self.assigner
        try:
            label = assigner.next(label, self.updates if leads else None)
            folder = self._sweep.open(label)
        except OSError:  # as on a full disk, which the logs report
            return False
        with self._switching():
            if not self.buffer.is_waiting:
                self.write_summary()
            self._leave(code, folder)
            self._enter(label, folder)
            self._models.next_trial()
            if not assigner.is_alone:
                self._probe.take_rank((assigner.rank, assigner.world_size))
            with contextlib.suppress(OSError):
                self._name_run(label)
            self.flush(into_new_trial=True)
        self.note()
        return True

    def note(self, model: NewModel | None = None) -> None:
        """Tell processes that start later what this one has done in its trial."""
        if self.label is not None:
            if self.run_id is not None and self.is_declared:
                self.labels_by_id[self.run_id] = self.label
            with contextlib.suppress(OSError):
                self.assigner.note(self.label, model, self.is_declared, self.run_id)

    def write_summary(self) -> None:
        metrics = self._probe.instrument(Metrics)
        self._probe.guard.run(metrics.name, metrics.write_summary)

    def flush(self, into_new_trial: bool = False) -> None:
        with self._switching():
            for event in self.buffer.drain():
                if not into_new_trial or self._carry_over(event):
                    self._log.write(event)
        is_idle = self._switching_thread is None and not (self.suspects_new_trial or self.buffer)
        if self.label is not None and is_idle:
            self._log.intercepts = None

    def close(self) -> None:
        if self.buffer.is_waiting:
            self.settle()
        elif self.label is None and self.buffer:
            self._driver_must_buffer(events.ExitEvent.TYPE, is_overdue=True)
        self.suspects_new_trial = False
        self.flush()

    def _on_rank(self) -> bool:
        """Whether the log of a process that has just taken a rank must wait."""
        self.join_group(self._log.rank or 0, self._log.world_size)
        if self.label is not None:
            return False
        try:
            label = self.assigner.obvious()
        except OSError:
            return False
        if label is None:
            self.buffer.start_waiting()
            self._record_likeliest_trial()
        else:
            self.settle()
        return label is None

    def _leave(self, code: int, next_folder: str) -> None:
        probe = self._probe
        probe.guard.run("readback", probe.flush, True)
        probe.guard.run(Console.name, probe.instrument(Console).on_exit)
        probe.emit(events.ExitEvent(code=code, dismissed=True))
        probe.move_to(next_folder)
        self._probe.instrument(Metrics).reset()
        probe.instrument(DescriptionWriter).reset()
        probe.instrument(Console).reset()
        probe.tell("on_run")

    def _enter(self, label: str, folder: str) -> None:
        self.label = label
        os.environ.update({variables.RUN_FOLDER: folder, variables.TRIAL: label})

    def _name_run(self, label: str) -> None:
        """The supervisor names only the first."""
        log = self._log
        if log.folder != self._sweep.first and not log.rank and self.assigner.is_own(label):
            self._probe.emit(events.RunEvent(name=name_of(self._first_name, label)))

    def _carry_over(self, event: Event) -> bool:
        """Put a buffered event at step 0 of a new trial. False if it is of the trial before."""
        if event.TYPE == LoadedEvent.TYPE:
            cast(LoadedEvent, event).step = 0
        elif event.TYPE in (_CONSOLE, *_LOGGED):
            cast("MetricsEvent | events.MediaEvent | events.ConsoleEvent", event).train_step = 0
        if event.TYPE == MetricsEvent.TYPE:
            self._probe.instrument(Metrics).summary.see(cast(MetricsEvent, event).values)
        return event.TYPE in (UpdateEvent.TYPE, LoadedEvent.TYPE, _CONSOLE, *_LOGGED)

    @contextlib.contextmanager
    def _switching(self) -> Iterator[None]:
        """While this thread changes logs, what other threads write is buffered."""
        with self._lock:
            before, self._switching_thread = self._switching_thread, threading.get_ident()
            self._log.intercepts = self._intercepts
            try:
                yield
            finally:
                self._switching_thread = before

    def _intercept(self, event: Event) -> bool:
        """Whether the event has gone into the buffer."""
        if self._switching_thread == threading.get_ident():
            return False
        if self._switching_thread is None:
            if not self._must_buffer(event):
                return False
            self._record_likeliest_trial()
        self.buffer.add(event)
        return True

    def _must_buffer(self, event: Event) -> bool:
        kind, is_waiting = event.TYPE, self.buffer.is_waiting
        if self.label is None and not is_waiting:
            return self._driver_must_buffer(kind, self.buffer.is_overdue)
        if kind in _LAST or self.buffer.is_overdue:
            self.settle()
            self.flush()
        elif self.label is None:
            return True
        elif self.suspects_new_trial and self.may_split:
            if kind in _LOGGED and not is_waiting:  # the model that was built is being tested
                self.flush()
            elif kind == UpdateEvent.TYPE:
                return is_waiting or cast(UpdateEvent, event).summary is None
            else:
                return kind in (LoadedEvent.TYPE, *_LOGGED)
        return False

    def _driver_must_buffer(self, kind: str, is_overdue: bool) -> bool:
        """A process that has not trained writes in the latest trial, or in its parent's."""
        if not self.assigner.is_late or has_declared_parent():
            return False
        if not is_overdue and (kind == UpdateEvent.TYPE or (kind == _CONSOLE and self.buffer)):
            return True
        if variables.TRIAL not in os.environ and kind != _CONSOLE:
            with contextlib.suppress(OSError), self._switching():
                if kind == events.ExceptionEvent.TYPE and self._log.path is None:
                    self.settle()
                elif latest := self._sweep.latest(self.assigner.series):
                    self._log.continue_in(self._sweep.open(latest))
        self.flush()
        return False

    def _record_likeliest_trial(self) -> None:
        """For what is buffered, should the process be killed before it knows."""
        series = self.assigner.series
        if self.buffer.is_waiting and (self.label is None or self._models.is_repeating):
            placement = PlacementEvent(
                series=series,
                key=self.assigner.key(ahead=self.label is not None),
                name=self._first_name,
                rank=self._log.rank,
                world_size=self._log.world_size,
            )
        else:
            label = self.label or os.environ.get(variables.TRIAL) or f"{series}.1"
            placement = PlacementEvent(label=label)
        self.buffer.place(placement)
