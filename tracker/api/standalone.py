"""Runs that `init` starts with no supervisor. Unlike the other calls, this needs all of tracker."""

from __future__ import annotations

import functools
import os
import secrets
import sys
from pathlib import Path
from typing import Any

from tracker import __version__
from tracker.api.recording import Recording, SideRecording, instrument_of
from tracker.api.watcher_process import end_runs, watcher_process
from tracker.logs.folder import DataFolder
from tracker.logs.mounts import new_spool, spool_is_nearer
from tracker.runners.probe import variables
from tracker.runners.probe.core import Probe
from tracker.runners.probe.events import DiffEvent, ExitEvent, RunEvent
from tracker.runners.probe.instruments.script.console import Console
from tracker.runners.probe.instruments.script.system import System
from tracker.runners.probe.log import stamp
from tracker.runners.probe.process_log import group_rank, launcher_rank
from tracker.runners.process.injection import path_with_probe, recording_environment
from tracker.runners.process.provenance import provenance
from tracker.runners.process.repository import Repository


class _Unsupervised(Recording):
    """Says how the run was started."""

    _repository: Repository | None = None

    def launch(self) -> RunEvent:
        self._repository = Repository.of(sys.orig_argv)
        facts = provenance(sys.orig_argv, os.environ) | {"tracker": __version__}
        facts |= self._repository.provenance() if self._repository else {}
        return RunEvent(command=sys.orig_argv, provenance=facts)

    def diff(self) -> DiffEvent | None:
        return self._repository.diff() if self._repository else None


class StandaloneRecording(_Unsupervised):
    """The run that gets this process's steps, and its children's."""

    def __init__(self, data: DataFolder, run_id: str | None, rank: int | None) -> None:
        search_path = _search_path_if_remote(data.path, os.environ.get("PYTHONPATH", ""))
        folder = _watched_folder(data, run_id, rank, is_remote=search_path is not None)
        wanted = recording_environment(data.path, folder, os.environ, search_path)
        wanted[variables.UNSUPERVISED] = "1"
        if folder != (home := data.run(folder.name).path):
            wanted[variables.SHARED_FOLDER] = str(home)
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
        end_runs(self._folder.name)


class StandaloneSideRecording(_Unsupervised, SideRecording):
    def __init__(self, main: Probe, data: DataFolder, run_id: str | None, rank: int | None) -> None:
        super().__init__(main, _watched_folder(data, run_id, rank, _is_remote(data.path)))
        self._home = data.run(self._folder.name)

    @property
    def files(self) -> Path:
        return self._home.files

    def end(self, code: int) -> None:
        super().end(code)
        end_runs(self._folder.name)


def _watched_folder(
    data: DataFolder, run_id: str | None, rank: int | None, is_remote: bool
) -> Path:
    """Where to write: the run's own folder, or a spool that the watcher empties into it."""
    is_shared = run_id is not None  # with other ranks, or with earlier attempts
    is_leader, run_id = not rank, run_id or secrets.token_hex(5)
    facts: dict[str, Any] = {"data": str(data.path), "pid": os.getpid(), "time": stamp()}
    watcher = watcher_process() if is_remote else None
    if watcher is None:
        folder = data.new_run(run_id).path
        watcher = watcher_process() if is_leader and not is_remote else None
    else:
        folder = _spool(data, run_id, is_shared)
        facts["spool"] = str(folder.parent)
    if watcher is not None:
        watcher.watch(run_id, leads=is_leader, **facts)
    return folder


_is_remote = functools.cache(spool_is_nearer)


@functools.cache
def _search_path_if_remote(data: Path, search_path: str) -> str | None:
    """PYTHONPATH with the probe, if the data folder may stall. Only a first `init` waits for it."""
    return path_with_probe(data, search_path) if _is_remote(data) else None


def _spool(data: DataFolder, run_id: str, is_shared: bool) -> Path:
    spool = new_spool(run_id).path
    if is_shared:  # attempts are numbered where all can see
        claims = data.new_run(run_id).path / "claims"
        claims.mkdir(exist_ok=True)
        (spool / claims.name).symlink_to(claims)
    return spool
