"""Connects `init` to the probe: the one that `tracker run` loaded, or one that it starts itself."""

import functools
import importlib
import os
import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracker import __version__
from tracker.api.companion import companion, end_runs
from tracker.logs.folder import DataFolder
from tracker.runners.probe import variables
from tracker.runners.probe.instruments.script.system import UNSUPERVISED
from tracker.runners.probe.log import stamp

if TYPE_CHECKING:
    from tracker.runners.probe.core import Probe
    from tracker.runners.probe.instruments.script import Console, Describer, Metrics, System
    from tracker.runners.probe.trials import Trials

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
        self.probe: Probe = probe_module("assembly").install(str(folder))
        self._trials: Trials = self.probe.instrument(probe_module("trials").Trials)
        self._said: dict[str, Any] = {}
        script = probe_module("instruments.script")
        self.metrics: Metrics = self.probe.instrument(script.Metrics)
        self.describer: Describer = self.probe.instrument(script.Describer)
        self._console: Console = self.probe.instrument(script.Console)
        self._system: System = self.probe.instrument(script.System)

    @property
    def folder(self) -> Path:
        """Where its logs and images are written."""
        return Path(self.probe.journal.folder or self._folder)

    @property
    def files(self) -> Path:
        """For the script's own."""
        shared = UNSUPERVISED in os.environ and os.environ.get(variables.SHARED_FOLDER)
        return Path(shared or self.folder) / "files"

    def declare(self, run_id: str | None) -> None:
        """`init` has been called, which after a `finish` begins the next trial."""
        self.probe.guard.run(self._trials.name, self._trials.declare, run_id)
        self._trials.on_trial = lambda: self.describe(**self._said)

    def describe(self, **changes: Any) -> None:
        config = self._said.get("config", {}) | changes.get("config", {})
        self._said |= changes | {"config": config}
        self._said.pop("name", None)
        self.probe.guard.run(self.describer.name, self.describer.describe, changes)

    def end(self, code: int) -> None:
        self.probe.tell("catch_up")
        self.probe.guard.run("readback", self.probe.flush, True)
        self.probe.guard.run(self.metrics.name, self.metrics.write_summary)
        self.probe.guard.run(self._trials.name, self._trials.finish, code)


class OwnRecording(Recording):
    """A run that `init` starts, with no supervisor."""

    def __init__(self, data: DataFolder, run_id: str | None, rank: int | None) -> None:
        from tracker.runners.process.injection import recording_environment

        is_shared = run_id is not None  # with other ranks, or with earlier attempts
        began, leads, run_id = stamp(), not rank, run_id or secrets.token_hex(5)
        search_path = _far_search_path(data.path, os.environ.get("PYTHONPATH", ""))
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
        if self.probe.journal.folder != str(folder):
            self.probe.move_to(str(folder))
            self._console.reset()
            self.probe.tell("on_run")
        self.metrics.reset(alone=rank is None)
        self.describer.reset()
        journal = probe_module("journal")
        if journal.joined_place() or journal.launched_place():
            self.probe.take_rank()
        self.probe.guard.run(self._system.name, self._system.start)

    def begin(self, name: str) -> None:
        """Write the `run` event. Rank 0 says how the run was started."""
        from tracker.runners.process.provenance import git_provenance, provenance

        if not self.describer.leads:
            self.probe.emit("run")
            self.describe(name=name)
            return
        facts = provenance(sys.orig_argv, os.environ) | git_provenance() | {"tracker": __version__}
        self.probe.emit("run", name=name, command=sys.orig_argv, provenance=facts)
        self.describer.claim("name", [""])

    def end(self, code: int) -> None:
        super().end(code)
        if os.getpid() != self._pid:  # a forked child, which ends no more than its own part
            return
        for instrument in (self._system, self._console):
            self.probe.guard.run(instrument.name, instrument.on_exit)
        self.probe.emit("exit", code=code)
        self.probe.move_to(None)
        for name, value in self._before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        end_runs()


@functools.cache
def _far_search_path(data: Path, search_path: str) -> str | None:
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
