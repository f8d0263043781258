"""Connects `init` to the probe: the one that `tracker run` loaded, or one that it starts itself."""

import functools
import os
import secrets
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from tracker import __version__
from tracker.analysis.description import Description, describe
from tracker.api.watcher_process import end_runs, watcher_process
from tracker.logs.folder import DataFolder, RunFolder
from tracker.runners.probe import variables
from tracker.runners.probe.core import Instrument, Probe
from tracker.runners.probe.events import ExitEvent, RunEvent, UpdateEvent
from tracker.runners.probe.instruments.script.console import Console
from tracker.runners.probe.instruments.script.description import DescriptionWriter
from tracker.runners.probe.instruments.script.metrics import Metrics
from tracker.runners.probe.instruments.script.system import System
from tracker.runners.probe.log import stamp
from tracker.runners.probe.process_log import group_rank, launcher_rank
from tracker.runners.probe.trials.instrument import Trials
from tracker.runners.process.injection import path_with_probe, recording_environment
from tracker.runners.process.provenance import git_provenance, provenance

Keys = Collection[str] | None
T = TypeVar("T", bound=Instrument)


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


def instrument_of(probe: Probe, kind: type[T]) -> T:
    """`probe.instrument`, whichever of its two names the probe was loaded under."""
    module = type(probe).__module__.removesuffix("core") + kind.__module__.partition("probe.")[2]
    found: T = probe.instrument(getattr(sys.modules[module], kind.__name__))
    return found


class Recording:
    """This process's part in a run that someone else started, and will end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._described = Description()
        self.probe = installed_probe(folder)
        self.metrics = instrument_of(self.probe, Metrics)
        self.writer = instrument_of(self.probe, DescriptionWriter)
        self._trials = instrument_of(self.probe, Trials)

    @property
    def folder(self) -> Path:
        """Where its logs and images are written."""
        return Path(self.probe.log.folder or self._folder)

    @property
    def files(self) -> Path:
        """The folder for the script's own files."""
        shared = variables.UNSUPERVISED in os.environ and os.environ.get(variables.SHARED_FOLDER)
        return RunFolder(Path(shared or self.folder)).files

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


class StandaloneRecording(Recording):
    """A run that `init` starts, with no supervisor."""

    def __init__(self, data: DataFolder, run_id: str | None, rank: int | None) -> None:
        is_shared = run_id is not None  # with other ranks, or with earlier attempts
        began, is_leader, run_id = stamp(), not rank, run_id or secrets.token_hex(5)
        search_path = _search_path_if_remote(data.path, os.environ.get("PYTHONPATH", ""))
        watcher = watcher_process() if search_path else None
        facts: dict[str, Any] = {"data": str(data.path), "pid": os.getpid(), "time": began}
        if watcher is None:
            folder = data.new_run(run_id).path
            watcher = watcher_process() if is_leader and not search_path else None
        else:
            folder = _spool(data, run_id, is_shared)
            facts["spool"] = str(folder.parent)
        wanted = recording_environment(data.path, folder, os.environ, search_path)
        wanted[variables.UNSUPERVISED] = "1"
        if "spool" in facts:
            wanted[variables.SHARED_FOLDER] = str(data.run(run_id).path)
        if watcher is not None:
            watcher.watch(run_id, leads=is_leader, **facts)
        changed = {name: value for name, value in wanted.items() if os.environ.get(name) != value}
        self._before = {name: os.environ.get(name) for name in changed}
        self._pid = os.getpid()
        os.environ.update(changed)

        super().__init__(folder)
        self._console = instrument_of(self.probe, Console)
        self._system = instrument_of(self.probe, System)
        if self.probe.log.folder != str(folder):
            self.probe.move_to(str(folder))
            self._console.reset()
            self.probe.tell("on_run")
        self.metrics.reset(alone=rank is None)
        self.writer.reset()
        if group_rank() or launcher_rank():
            self.probe.take_rank()
        self.probe.guard.run(self._system.name, self._system.on_rank)

    def begin(self, name: str) -> None:
        """Write the `run` event. Rank 0 says how the run was started."""
        if not self.writer.is_leader:
            self.probe.emit(RunEvent())
            self.describe(UpdateEvent(name=name))
            return
        facts = provenance(sys.orig_argv, os.environ) | git_provenance() | {"tracker": __version__}
        self.probe.emit(RunEvent(name=name, command=sys.orig_argv, provenance=facts))
        self.writer.claim("name")

    def end(self, code: int) -> None:
        super().end(code)
        if os.getpid() != self._pid:  # a forked child, which ends no more than its own part
            return
        for instrument in (self._system, self._console):
            self.probe.guard.run(instrument.name, instrument.on_exit)
        self.probe.emit(ExitEvent(code=code))
        self.probe.move_to(None)
        for name, value in self._before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        end_runs()


@functools.cache
def _search_path_if_remote(data: Path, search_path: str) -> str | None:
    """PYTHONPATH with the probe, if the data folder may stall. Only a first `init` waits for it."""
    from tracker.logs.mounts import spool_is_nearer

    return path_with_probe(data, search_path) if spool_is_nearer(data) else None


def _spool(data: DataFolder, run_id: str, is_shared: bool) -> Path:
    from tracker.logs.mounts import new_spool

    spool = new_spool(run_id).path
    if is_shared:  # attempts are numbered where all can see
        claims = data.new_run(run_id).path / "claims"
        claims.mkdir(exist_ok=True)
        (spool / claims.name).symlink_to(claims)
    return spool
