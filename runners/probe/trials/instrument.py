"""Sees where one trial of a sweep ends and the next begins.

A trial begins with an `init` after a `finish`, or with the first update of a model that starts from
scratch.
"""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from typing import Any, Callable

from .. import variables
from ..core import Instrument, Probe
from ..models.registry import ModuleRegistry
from ..process_log import group_rank, launcher_rank, spawn_frame
from .assignment import has_declared_parent
from .new_models import ModelHistory
from .router import Router
from .side_runs import SideRuns
from .sweep import Sweep, SweepSettings, folder_of, side_label

_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Trials(Instrument):
    name = "trials"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._is_on = False
        self.finished: int | None = None  # the code that `finish` has given this trial
        self.on_trial: Callable[[], None] | None = None  # repeats what an open `init` has said
        self.side_runs = SideRuns(probe)
        self._side_counts: Counter[tuple[str, str | None]] = Counter()

    def attach(self) -> None:
        if variables.SWEEP not in os.environ or self.probe.log.folder is None:
            return
        self._settings = SweepSettings.from_environment()
        sweeps = map(Sweep, self._settings.first)
        if sweep := next((sweep for sweep in sweeps if os.path.isdir(sweep.marks)), None):
            self._is_on, self._sweep, self._models = True, sweep, ModelHistory()
            self.on_fork()
            self.probe.when_imported(self, "torch", self._hook)

    def on_fork(self) -> None:
        self.side_runs.forked()
        if self._is_on:
            self._is_announced = False
            self.finished = self.on_trial = None
            self._models.next_trial()
            self._router = Router(self.probe, self.name, self._sweep, self._settings, self._models)

    def declare(self, run_id: str | None = None) -> None:
        """`init`: from here to `finish` is one run."""
        if not self._is_on or not self.probe.log.may_train():
            return
        router, has_rank = self._router, group_rank() or launcher_rank()
        if has_declared_parent() and not has_rank:
            return
        is_next = self.finished is not None and (run_id is None or run_id != router.run_id)
        router.is_declared, router.run_id = True, run_id
        if router.label is None:
            if has_rank:
                self.probe.take_rank()
            if self._may_yet_join_a_group():
                router.buffer.start_waiting()
            else:
                router.settle()
        elif is_next:
            self._begin_next(router.labels_by_id.get(run_id), leads=True)
        self.finished = None
        os.environ[variables.DECLARED] = str(os.getpid())
        router.note()
        if router.label is not None:
            router.flush()

    def finish(self, code: int = 0) -> None:
        """The process stays in the run, and is watched, until another begins."""
        if self._is_on and self._router.is_declared:
            self._router.settle()
            self._router.flush()
            self._router.is_declared, self.finished, self.on_trial = False, code, None
            os.environ.pop(variables.DECLARED, None)

    def side_label(self, run_id: str | None, name: str | None) -> str | None:
        """By which the supervisor finds a run that is opened beside this trial. None without one.

        Ranks get the same run if they give the same id, or else for their nth of the same name.
        """
        if not self._is_on:
            return None
        trial = os.path.basename(self.probe.log.folder or "")
        self._side_counts[trial, name] += 1
        is_rank = group_rank() or launcher_rank()
        nth = self._side_counts[trial, name] if is_rank else os.urandom(8).hex()
        key = str(run_id or f"{trial} {name} {nth}")
        with contextlib.suppress(OSError):
            known = self._sweep.label_of(key) if run_id else None
            return known or side_label(self._settings.launch, key)
        return None

    def id_of(self, label: str) -> str:
        return os.path.basename(folder_of(self._sweep.first, label))

    def open_label(self, label: str) -> str:
        return self._sweep.open(label)

    def announce(self) -> None:
        """A framework begins a job, as Hydra does for each of a multirun."""
        if self._is_on and variables.DECLARED not in os.environ:
            if self._is_announced:
                self._router.settle()
                self._begin_next(leads=True)
            self._is_announced = True

    def on_loaded(self, path: str) -> None:
        if self._is_on:
            router, saved_at = self._router, self._models.loaded(path)
            if router.label is None and not router.assigner.is_alone:
                with contextlib.suppress(OSError):
                    router.assigner.tell_of_load(saved_at)
            router.suspect_new_trial()

    def before_step(self, optimizer: Any) -> None:
        if not self._is_on:
            return
        router = self._router
        if router.label is not None and router.assigner.may_be_left_behind():
            with contextlib.suppress(OSError):  # often rank 0 alone calls `init`
                if router.assigner.is_left_behind(router.updates):
                    self._begin_next()
        router.updates += 1
        if not self._models.is_known(optimizer):
            self._before_first_step(optimizer)
        elif router.label is None:
            router.settle()
        elif not router.suspects_new_trial:
            return
        self._models.clear()
        router.suspects_new_trial = False
        router.flush()

    def before_failure(self) -> None:
        """A trial can fail before its first update, as when it runs out of memory."""
        if self._is_on and self._router.may_split and (new := self._models.waiting) is not None:
            self._before_first_step(new)

    def on_exit(self) -> None:
        if self._is_on:
            self._router.close()

    def _may_yet_join_a_group(self) -> bool:
        """Then its peers call `init` too, and none of them knows its rank."""
        by_mpi = any(os.environ.get(name, "1") != "1" for name in _MPI_SIZES)
        return self.probe.log.rank is None and bool(by_mpi or self._settings.task or spawn_frame())

    def _hook(self, torch: Any) -> None:
        probe, module, models = self.probe, torch.nn.Module, self._models

        def seeing(see: Callable[[Any], None], position: int) -> Callable[..., None]:
            def seen(*args: Any, **kwargs: Any) -> None:
                see(args[position])
                self._router.suspect_new_trial()

            return seen

        register = torch.nn.modules.module.register_module_parameter_registration_hook
        register(probe.listener(self, seeing(models.built, 0)))
        probe.wrap(self, module, "load_state_dict", after=seeing(models.filled, 1))
        probe.wrap(self, module, "__setstate__", before=seeing(models.copied, 0))
        probe.wrap(self, torch.optim.Optimizer, "__init__", after=seeing(self._optimizer_made, 1))

    def _optimizer_made(self, optimizer: Any) -> None:
        self._models.made(optimizer)
        if self._router.may_split and not self._router.buffer.is_waiting:
            self._router.write_summary()
            self._router.buffer.start_waiting()

    def _before_first_step(self, optimizer: Any) -> None:
        router, models, is_alone = self._router, self._models, self._router.assigner.is_alone
        model = models.see(optimizer, self.probe.instrument(ModuleRegistry).modules())
        if router.label is None:
            if is_alone and (place := group_rank() or launcher_rank()):
                router.join_group(*place)
            router.settle(model)
        elif model is not None and router.may_split:
            is_next = models.is_next_trial(model, optimizer, is_alone)
            if router.assigner.agree_on_next(router.updates, is_next):
                self._begin_next()
                if self.on_trial is not None:
                    self.on_trial()
        if model is not None and not (model.is_copy and models.first):
            models.add(model)
            router.note(model)

    def _begin_next(self, label: str | None = None, leads: bool = False) -> None:
        if self._router.begin_next(self.finished or 0, label, leads):
            self.finished = None
