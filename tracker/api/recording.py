"""Connects `init` to the probe: the one that `tracker run` loaded, or one that it starts itself."""

import functools
import importlib
import os
import secrets
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracker import __version__
from tracker.analysis.description import Description, describe
from tracker.api.companion import companion, end_runs
from tracker.logs.folder import DataFolder, RunFolder
from tracker.runners.probe import variables
from tracker.runners.probe.events import ExitEvent, RunEvent, UpdateEvent
from tracker.runners.probe.instruments.script.system import UNSUPERVISED
from tracker.runners.probe.log import stamp
from tracker.runners.probe.process_log import group_rank as joined_place
from tracker.runners.probe.process_log import launcher_rank as launched_place

if TYPE_CHECKING:
    from tracker.runners.probe.core import Probe
    from tracker.runners.probe.instruments.script.console import Console
    from tracker.runners.probe.instruments.script.description import DescriptionWriter
    from tracker.runners.probe.instruments.script.metrics import Metrics
    from tracker.runners.probe.instruments.script.system import System
    from tracker.runners.probe.trials.instrument import Trials

_OWN_PROBE = "tracker.runners.probe"


def enclosing_run() -> Path | None:
    """The run that `tracker run`, or a parent's `init`, is recording this process into."""
    folder = os.environ.get(variables.RUN_FOLDER)
    return Path(folder) if folder else None


def probe_module(name: str) -> Any:
    # Two copies of the probe would hook torch twice and write every step twice.
    loaded = f"{variables.PACKAGE}.assembly" in sys.modules
    return importlib.import_module(f"{variables.PACKAGE if loaded else _OWN_PROBE}.{name}")


class Recording:
    """This process's part in a run that someone else started, and will end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._described = Description()
        self.probe: Probe = probe_module("assembly").install(str(folder))
        self._trials: Trials = self.probe.instrument(probe_module("trials").Trials)
        self.metrics: Metrics = self._instrument("metrics", "Metrics")
        self.writer: DescriptionWriter = self._instrument("description", "DescriptionWriter")

    def _instrument(self, module: str, name: str) -> Any:
        return self.probe.instrument(getattr(probe_module(f"instruments.script.{module}"), name))

    @property
    def folder(self) -> Path:
        """Where its logs and images are written."""
        return Path(self.probe.journal.folder or self._folder)

    @property
    def files(self) -> Path:
        """The folder for the script's own files."""
        shared = UNSUPERVISED in os.environ and os.environ.get(variables.SHARED_FOLDER)
        return RunFolder(Path(shared or self.folder)).files

    def declare(self, run_id: str | None) -> None:
        """`init` has been called, which after a `finish` begins the next trial."""
        self.probe.guard.run(self._trials.name, self._trials.declare, run_id)
        self._trials.on_trial = self._describe_again

    def filter_config(
        self, include: Collection[str] | None, exclude: Collection[str] | None
    ) -> None:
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
        from tracker.runners.process.injection import recording_environment

        is_shared = run_id is not None  # with other ranks, or with earlier attempts
        began, leads, run_id = stamp(), not rank, run_id or secrets.token_hex(5)
        search_path = _search_path_if_remote(data.path, os.environ.get("PYTHONPATH", ""))
        watcher = companion() if search_path else None
        facts: dict[str, Any] = {"data": str(data.path), "pid": os.getpid(), "time": began}
        if watcher is None:
            folder = data.new_run(run_id).path
            watcher = companion() if leads and not search_path else None
        else:
            folder = _spool(data, run_id, is_shared)
            facts["spool"] = str(folder.parent)
        wanted = recording_environment(data.path, folder, os.environ, search_path)
        wanted[UNSUPERVISED] = "1"
        if "spool" in facts:
            wanted[variables.SHARED_FOLDER] = str(data.run(run_id).path)
        if watcher is not None:
            watcher.watch(run_id, leads=leads, **facts)
        changed = {name: value for name, value in wanted.items() if os.environ.get(name) != value}
        self._before = {name: os.environ.get(name) for name in changed}
        self._pid = os.getpid()
        os.environ.update(changed)

        super().__init__(folder)
        self._console: Console = self._instrument("console", "Console")
        self._system: System = self._instrument("system", "System")
        if self.probe.journal.folder != str(folder):
            self.probe.move_to(str(folder))
            self._console.reset()
            self.probe.tell("on_run")
        self.metrics.reset(alone=rank is None)
        self.writer.reset()
        if joined_place() or launched_place():
            self.probe.take_rank()
        self.probe.guard.run(self._system.name, self._system.start)

    def begin(self, name: str) -> None:
        """Write the `run` event. Rank 0 says how the run was started."""
        from tracker.runners.process.provenance import git_provenance, provenance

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
    from tracker.runners.process.injection import path_with_probe

    return path_with_probe(data, search_path) if spool_is_nearer(data) else None


def _spool(data: DataFolder, run_id: str, is_shared: bool) -> Path:
    from tracker.logs.mounts import new_spool

    spool = new_spool(run_id).path
    if is_shared:  # attempts are numbered where all can see
        claims = data.new_run(run_id).path / "claims"
        claims.mkdir(exist_ok=True)
        (spool / claims.name).symlink_to(claims)
    return spool
