"""Gives each trial of a sweep under `tracker run` a run of its own.

A trial begins with an `init` after a `finish`, or with the first update of a model that starts from
scratch. What is written shortly before that update may be the new trial's, so it is held back.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Callable

from .. import variables
from ..instrument import Instrument
from ..journal import joined_place, launched_place
from ..models.registry import Registry
from .arrivals import Arrival, given, has_declared_parent, is_spawned
from .held import Held
from .starts import Start, Starts
from .sweep import Sweep

if TYPE_CHECKING:
    from ..core import Probe
    from ..instruments.script import Metrics

HELD_S = 30.0  # then what has been held goes where it most likely belongs
_MAX_HELD = 10_000
_LOGGED = ("metrics", "media")
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Trials(Instrument):
    name = "trials"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._is_on = False
        self.finished: int | None = None  # the code that `finish` has given this trial
        self.on_trial: Callable[[], None] | None = None  # repeats what an open `init` has said

    def attach(self) -> None:
        folder = self.probe.journal.folder
        if variables.SWEEP not in os.environ or folder is None:
            return
        # The spool, or for a process that cannot see it the data folder.
        sweeps = map(Sweep, given()["first"])
        if sweep := next((sweep for sweep in sweeps if os.path.isdir(sweep.marks)), None):
            self._is_on, self._arrival, self._starts = True, Arrival(sweep), Starts()
            self.on_fork()
            self.probe.journal.is_undecided = self._guarded(self._ranked)
            self.probe.when_imported(self, "torch", self._hook)

    def on_fork(self) -> None:
        if not self._is_on:
            return
        self._arrival = Arrival(self._arrival.sweep)
        self._label: str | None = None  # until the process has found its trial
        self._updates = 0  # in all trials since it joined its group
        self._is_declared = self._is_announced = False
        self.finished = self.on_trial = None
        self._id: str | None = None
        self._labels: dict[str | None, str] = {}  # by the ids that `init` was given
        self._held = Held(self._arrival.sweep.marks)
        self._waiting_since: float | None = None  # it holds back all, or all that is logged
        self._is_stirred = False  # something has been built or loaded since the last update
        self._lock = threading.RLock()
        self._mover: int | None = None  # the thread that is changing logs
        self._starts.next_trial()
        self.probe.journal.withholds = self._guarded(self._withholds)

    def _guarded(self, action: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: self.probe.guard.run(self.name, action, *args)

    def declare(self, run_id: str | None = None) -> None:
        """`init`: from here to `finish` is one run."""
        if not self._is_on or not self.probe.journal.may_train():
            return
        if has_declared_parent() and not (joined_place() or launched_place()):
            return
        is_next = self.finished is not None and (run_id is None or run_id != self._id)
        self._is_declared, self._id = True, run_id
        if self._label is None:
            if joined_place() or launched_place():
                self.probe.take_rank()
            if self._may_yet_join_a_group():
                self._waiting_since = self._waiting_since or time.monotonic()
            else:
                self._settle()
        elif is_next:
            self._begin_next(self._labels.get(run_id), leads=True)
        self.finished = None
        os.environ[variables.DECLARED] = str(os.getpid())
        self._note()
        if self._label is not None:
            self._release()

    def finish(self, code: int = 0) -> None:
        """The process stays in the run, and is watched, until another begins."""
        if self._is_on and self._is_declared:
            self._settle()
            self._release()
            self._is_declared, self.finished, self.on_trial = False, code, None
            os.environ.pop(variables.DECLARED, None)

    def announce(self) -> None:
        """A framework begins a job, as Hydra does for each of a multirun."""
        if self._is_on and variables.DECLARED not in os.environ:
            if self._is_announced:
                self._settle()
                self._begin_next(leads=True)
            self._is_announced = True

    def _may_yet_join_a_group(self) -> bool:
        """Then its peers call `init` too, and none of them knows its rank."""
        by_mpi = any(os.environ.get(name, "1") != "1" for name in _MPI_SIZES)
        is_alone = self.probe.journal.rank is None
        return is_alone and (by_mpi or self._arrival.is_task or is_spawned())

    def _hook(self, torch: Any) -> None:
        probe, module = self.probe, torch.nn.Module
        register = torch.nn.modules.module.register_module_parameter_registration_hook
        register(probe.listener(self, self._stirring(self._starts.built)))
        probe.wrap(self, module, "load_state_dict", after=self._filled)
        probe.wrap(self, module, "__setstate__", before=self._stirring(self._starts.copied))
        probe.wrap(self, torch.optim.Optimizer, "__init__", after=self._made)

    def _stirring(self, see: Callable[[Any], None]) -> Callable[..., None]:
        def seen(module: Any, *args: Any, **kwargs: Any) -> None:
            see(module)
            self._stir()

        return seen

    def _filled(self, _: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        self._starts.filled(module)
        self._stir()

    def _made(self, _: None, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._starts.made(optimizer)
        if self._may_split() and self._waiting_since is None:
            self._write_summary()
            self._waiting_since = time.monotonic()
        self._stir()

    def on_loaded(self, path: str) -> None:
        if self._is_on:
            saved_at = self._starts.loaded(path)
            if self._label is None and self._arrival.place[1] > 1:
                with contextlib.suppress(OSError):
                    self._arrival.tell_of_load(saved_at)
            self._stir()

    def _stir(self) -> None:
        if not self._is_stirred:
            self._is_stirred = True
            self.probe.journal.withholds = self._guarded(self._withholds)

    def _may_split(self) -> bool:
        """An open `init` keeps one run, but ranks cannot know of one that only rank 0 has made."""
        is_kept = self._arrival.place[1] == 1 and variables.DECLARED in os.environ
        return self._starts.first is not None and not is_kept

    def before_step(self, optimizer: Any) -> None:
        if not self._is_on:
            return
        if self._arrival.place[1] > 1 and self._label is not None:
            with contextlib.suppress(OSError):  # often rank 0 alone calls `init`
                if self._arrival.is_left_behind(self._updates):
                    self._begin_next()
        self._updates += 1
        if not self._starts.is_known(optimizer):
            self._see(optimizer)
        elif self._label is None:
            self._settle()
        elif not self._is_stirred:
            return
        self._starts.clear()
        self._is_stirred = False
        self._release()

    def before_failure(self) -> None:
        """A trial can fail before its first update, as when it runs out of memory."""
        if self._is_on and self._may_split() and (optimizer := self._starts.waiting) is not None:
            self._see(optimizer)

    def _see(self, optimizer: Any) -> None:
        starts, is_alone = self._starts, self._arrival.place[1] == 1
        start = starts.see(optimizer, self.probe.instrument(Registry).modules())
        if self._label is None:
            if is_alone and (place := joined_place() or launched_place()):
                self._meet(place)
            self._settle(start)
        elif start is not None and self._may_split():
            is_next = starts.is_next_trial(start, optimizer, is_alone)
            if self._arrival.agree_on_next(self._updates, is_next):
                self._begin_next()
                if self.on_trial is not None:
                    self.on_trial()
        if start is not None and not (start.is_copy and starts.first):
            starts.add(start)
            self._note(start)

    def _ranked(self) -> bool:
        """The process has taken a rank. Whether its log must wait."""
        journal = self.probe.journal
        self._meet((journal.rank or 0, journal.world_size))
        if self._label is not None:
            return False
        try:
            label = self._arrival.obvious()
        except OSError:
            return False
        if label is None:
            self._waiting_since = self._waiting_since or time.monotonic()
            self._guess_place()
            return True
        self._settle()
        return False

    def _meet(self, place: tuple[int, int]) -> None:
        arrival = self._arrival
        if place != arrival.place and place[1] > 1:
            self._updates = 0
            with contextlib.suppress(OSError):
                arrival.meet(place, self._label)
            if self._label is not None and self._label.rpartition(".")[0] != arrival.series:
                self._label = None  # a task that has joined the others after all

    def _settle(self, start: Start | None = None) -> None:
        """A process that has no trial yet takes one."""
        with self._moving():
            if self._label is None:
                self._label = f"{self._arrival.series}.1"
                with contextlib.suppress(OSError):
                    label = self._arrival.choose(start, self._is_declared, self._id)
                    folder = self._arrival.sweep.open(label)
                    self._pass_on(label, folder)
                    self.probe.journal.go_on_in(folder)
                    self._introduce(label)
                    self._note(start)
                self._release()

    def _begin_next(self, label: str | None = None, leads: bool = False) -> None:
        probe, arrival = self.probe, self._arrival
        try:
            label = arrival.next(label, self._updates if leads else None)
            folder = arrival.sweep.open(label)
        except OSError:  # as on a full disk, of which the logs tell
            return
        with self._moving():
            if self._waiting_since is None:
                self._write_summary()
            self._leave_for(folder)
            self._pass_on(label, folder)
            self.finished = None
            self._starts.next_trial()
            if arrival.place[1] > 1:
                probe.take_rank(arrival.place)
            with contextlib.suppress(OSError):
                self._introduce(label)
            self._release(is_new=True)
        self._note()

    def _metrics(self) -> Metrics:
        from ..instruments.script import Metrics

        return self.probe.instrument(Metrics)

    def _write_summary(self) -> None:
        self.probe.guard.run(self._metrics().name, self._metrics().write_summary)

    def _leave_for(self, folder: str) -> None:
        from ..instruments.script import Console, Describer

        probe = self.probe
        probe.guard.run("readback", probe.flush, True)
        probe.guard.run(Console.name, probe.instrument(Console).on_exit)
        probe.emit("exit", code=self.finished or 0, dismissed=True)
        probe.move_to(folder)
        self._metrics().reset()
        probe.instrument(Describer).reset()
        probe.instrument(Console).reset()
        probe.tell("on_run")

    def _pass_on(self, label: str, folder: str) -> None:
        self._label = label
        os.environ.update({variables.RUN_FOLDER: folder, variables.TRIAL: label})

    def _introduce(self, label: str) -> None:
        """The supervisor names only the first."""
        journal, arrival = self.probe.journal, self._arrival
        if journal.folder != arrival.sweep.first and not journal.rank and arrival.is_own(label):
            self.probe.emit("run", name=arrival.name(label))

    def _note(self, start: Start | None = None) -> None:
        if self._label is not None:
            if self._id is not None and self._is_declared:
                self._labels[self._id] = self._label
            with contextlib.suppress(OSError):
                self._arrival.note(self._label, start, self._is_declared, self._id)

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        """Meanwhile, what other threads write is held."""
        with self._lock:
            before, self._mover = self._mover, threading.get_ident()
            self.probe.journal.withholds = self._guarded(self._withholds)
            try:
                yield
            finally:
                self._mover = before

    def _withholds(self, kind: str, fields: dict[str, Any]) -> bool:
        if self._mover == threading.get_ident():
            return False
        if self._mover is None:
            if not self._is_unclear(kind, fields):
                return False
            self._guess_place()
        self._held.add(kind, fields)
        return True

    def _guess_place(self) -> None:
        """For what is held, should the process be killed before it knows."""
        journal, arrival = self.probe.journal, self._arrival
        if self._waiting_since is not None and (self._label is None or self._starts.is_repeating):
            trial = arrival.further_trial(is_placed=self._label is not None)
            self._held.place({**trial, "rank": journal.rank, "world_size": journal.world_size})
        else:
            label = self._label or os.environ.get(variables.TRIAL)
            self._held.place({"label": label or f"{arrival.series}.1"})

    def _is_unclear(self, kind: str, fields: dict[str, Any]) -> bool:
        since, is_last = self._waiting_since, kind in ("exception", "exit")
        is_due = len(self._held) >= _MAX_HELD or bool(since and time.monotonic() - since > HELD_S)
        if self._label is None and since is None:
            return self._is_unclear_to_a_driver(kind, is_due)
        if is_last or is_due:
            self._settle()
            self._release()
        elif self._label is None:
            return True
        elif self._is_stirred and self._may_split():
            if kind in _LOGGED and since is None:  # the model that was built is being tested
                self._release()
            elif kind in ("loaded", "update", *_LOGGED):
                return since is not None or "summary" not in fields
        return False

    def _is_unclear_to_a_driver(self, kind: str, is_due: bool) -> bool:
        """A process that has not trained writes in the latest trial, or in its parent's."""
        arrival, journal = self._arrival, self.probe.journal
        if not arrival.is_late or has_declared_parent():
            return False
        if not is_due and (kind == "update" or (kind == "console" and self._held)):
            return True
        if variables.TRIAL not in os.environ and kind != "console":
            with contextlib.suppress(OSError), self._moving():
                if kind == "exception" and not journal.has_log:
                    self._settle()
                elif latest := arrival.sweep.latest(arrival.series):
                    journal.go_on_in(arrival.sweep.open(latest))
        self._release()
        return False

    def _release(self, is_new: bool = False) -> None:
        with self._moving():
            self._waiting_since = None
            for kind, fields in self._held.take():
                if is_new and kind not in ("update", "loaded", "console", *_LOGGED):
                    continue  # the heartbeat's, of the trial that has been left
                if is_new and kind != "update":
                    fields = {**fields, "step" if kind == "loaded" else "train_step": 0}
                if is_new and kind == "metrics":
                    self._metrics().summary.see(fields["values"])
                self.probe.journal.write(kind, fields)
        if self._label is not None and self._mover is None and not (self._is_stirred or self._held):
            self.probe.journal.withholds = None

    def on_exit(self) -> None:
        if self._is_on:
            if self._waiting_since is not None:
                self._settle()
            elif self._label is None and self._held:
                self._is_unclear_to_a_driver("exit", is_due=True)
            self._is_stirred = False
            self._release()
