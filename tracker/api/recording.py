"""Connects a `Run` to the probe: the one that `tracker run` loaded, or this package's own."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any, Optional, TypeVar

from tracker.analysis.description import Description, describe
from tracker.logs.folder import RunFolder
from tracker.runners.probe import variables
from tracker.runners.probe.core import Instrument, Probe
from tracker.runners.probe.events import DiffEvent, RunEvent, UpdateEvent
from tracker.runners.probe.instruments.script.description import DescriptionWriter
from tracker.runners.probe.instruments.script.metrics import Metrics
from tracker.runners.probe.process_log import group_rank, launcher_rank, spawn_frame
from tracker.runners.probe.trials.instrument import Trials

Keys = Optional[Collection[str]]
T = TypeVar("T", bound=Instrument)
_STALLED_S = 3.0

# Held while a run is opened or finished, which threads may do at the same time.
lock = threading.RLock()
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def own_rank() -> int | None:
    """This process's rank, as far as it can be known before it trains. None: it is on its own."""
    if place := group_rank() or launcher_rank():
        return place[0]
    # `mp.spawn` also runs jobs that have nothing in common.
    frame = spawn_frame() if "MASTER_PORT" in os.environ else None
    index = frame.f_locals.get("i") if frame else None
    return index if isinstance(index, int) else None


def enclosing_run() -> Path | None:
    """The run that `tracker run`, or a parent's `init`, is recording this process into."""
    folder = os.environ.get(variables.RUN_FOLDER)
    return Path(folder) if folder else None


def installed_probe(folder: Path) -> Probe:
    """The one that `tracker run` has loaded under its private name, or else this package's."""
    # Two probes would hook torch twice and write every step twice.
    startup: Any = sys.modules.get(f"{variables.PACKAGE}.startup")
    if startup is None:
        from tracker.runners.probe import startup
    probe: Probe = startup.install(str(folder))
    return probe


def main_probe() -> Probe:
    """The process's own. Between runs it records nothing."""
    probe = installed_probe(enclosing_run() or Path(os.devnull))
    if probe.log.folder == os.devnull:
        probe.move_to(None)
    return probe


def trials_of(probe: Probe) -> Trials:
    return instrument_of(probe, Trials)


def instrument_of(probe: Probe, kind: type[T]) -> T:
    """`probe.instrument`, whichever of its two names the probe was loaded under."""
    module = (
        type(probe.log).__module__.removesuffix("process_log")
        + kind.__module__.partition("probe.")[2]
    )
    found: T = probe.instrument(getattr(sys.modules[module], kind.__name__))
    return found


class Recording:
    """This process's part in a run that someone else started, and will end."""

    def __init__(self, folder: Path) -> None:
        self._connect(installed_probe(folder), folder)
        self._trials = trials_of(self.probe)

    def _connect(self, probe: Probe, folder: Path) -> None:
        self.probe, self._folder = probe, folder
        self._described = Description()
        self.metrics = instrument_of(self.probe, Metrics)
        self.writer = instrument_of(self.probe, DescriptionWriter)

    @property
    def folder(self) -> Path:
        """Where its logs and images are written."""
        return Path(self.probe.log.folder or self._folder)

    @property
    def files(self) -> Path:
        """The folder for the script's own files."""
        shared = variables.UNSUPERVISED in os.environ and os.environ.get(variables.SHARED_FOLDER)
        return RunFolder(Path(shared or self.folder)).files

    def files_answer(self) -> bool:
        """Where the logs go to a spool, `files` is on a network that may stall, with no error."""
        if self.folder in (files := self.files).parents:
            return True

        def ask() -> None:
            with contextlib.suppress(OSError):
                os.statvfs(files)

        asking = threading.Thread(target=ask, name="tracker-files", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit
            asking.start()
            asking.join(_STALLED_S)
        return not asking.is_alive()

    def begin(self, name: str) -> None:
        """Write the `run` event of a run that `init` starts."""
        if self.writer.is_leader:
            event = self.launch()
            event.name = name
            self.probe.emit(event)
            self.writer.claim("name")
        else:
            self.probe.emit(RunEvent())
            self.describe(UpdateEvent(name=name))

    def launch(self) -> RunEvent:
        """How the run was started, where no supervisor says so."""
        return RunEvent()

    def diff(self) -> DiffEvent | None:
        """What is not committed, where no supervisor says so."""
        return None

    def declare(self, run_id: str | None) -> None:
        """`init` has been called, which after a `finish` begins the next trial."""
        self.probe.guard.run(self._trials.name, self._trials.declare, run_id)
        self._trials.on_trial = self._describe_again

    def filter_config(self, include: Keys, exclude: Keys) -> None:
        self.probe.guard.run(self.writer.name, self.writer.on_init, include, exclude)

    def describe(self, update: UpdateEvent) -> None:
        self._described = describe([update], self._described)
        self.probe.guard.run(self.writer.name, self.writer.describe, update)

    def _describe_again(self) -> None:
        """A trial that begins inside an open `init` has its description, but a name of its own."""
        run = self._described
        update = UpdateEvent(project=run.project, group=run.group, notes=run.notes)
        update.add_tags, update.config = run.tags, run.config
        self.probe.guard.run(self.writer.name, self.writer.describe, update)

    def end(self, code: int) -> None:
        self.probe.tell("catch_up")
        self.probe.guard.run("readback", self.probe.flush, True)
        self.probe.guard.run(self.metrics.name, self.metrics.write_summary)
        self.probe.guard.run(self._trials.name, self._trials.finish, code)


class SideRecording(Recording):
    """A run that is open beside the one that gets the process's steps."""

    def __init__(self, main: Probe, folder: Path, is_own: bool = True) -> None:
        self._side_runs = trials_of(main).side_runs
        self._side_run = self._side_runs.open(str(folder), is_own)
        self._connect(self._side_run, folder)

    @property
    def files(self) -> Path:
        return RunFolder(self.folder).files

    def begin(self, name: str) -> None:
        if group_rank() or launcher_rank():
            self.probe.take_rank()
        super().begin(name)

    def end(self, code: int) -> None:
        self._side_runs.finish(self._side_run, code)
