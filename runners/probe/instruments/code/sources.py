"""Records the job's own files and its uncommitted diff, from rank 0 or the script's driver."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from typing import Any

from ...attempts import attempt_of_driver, is_the_command
from ...core import Instrument, Probe, Step
from ...events import DiffEvent, SourceFile, SourcesEvent
from ...process_log import launcher_rank
from ..script.description import DescriptionWriter
from . import files
from .launch import Launch, handed_over, mark_taken
from .project import Project

_MAX_WAIT_S = 5.0
_STORED = "code-stored"  # in a run's folder: the digests of the texts that its logs hold


class Sources(Instrument):
    name = "code"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._writer = probe.instrument(DescriptionWriter)
        self.project, self._born = Project(), time.time()
        self._launch: Launch | None = None
        self._is_chosen: bool | None = None  # by `init` or `log_code`
        self._has_init = False
        self._lock = threading.Lock()  # an import, in any thread, never waits for it
        self._log: str | None = None  # the one that has the following
        self._drivers_place: tuple[str, int] | None = None  # its run's folder and its attempt
        self._written: dict[str, SourceFile] = {}
        self._has_diff = self._is_waiting = False
        if self.name in probe.guard.off or files.is_declined():
            mark_taken()

    def attach(self) -> None:
        if not (launcher_rank() or (0,))[0]:
            # Called before each source file is loaded, and gone from the stack when that runs.
            self.probe.wrap_plain(self, SourceFileLoader, "path_stats", before=self._importing)
            self.probe.when_imported(self, "omegaconf.omegaconf", self._hook_omegaconf)
            self.project.catch_up()

    def on_init(self, is_wanted: bool, diff: DiffEvent | None) -> None:
        """`init` has been called. With no supervisor, it brings the `diff`."""
        self._is_chosen, self._has_init = is_wanted and not files.is_declined(), True
        if not self._is_chosen:
            mark_taken()
        if diff is not None:
            self._launch, self._has_diff = Launch(diff), False
        self.record()

    def on_client_init(self, options: dict[str, Any]) -> None:
        """Those of the real `wandb.init`. Its run's settings may only be an account's default."""
        settings = options.get("settings")
        save, disable = (
            settings.get(name) if isinstance(settings, dict) else getattr(settings, name, None)
            for name in ("save_code", "disable_code")
        )
        save = save if options.get("save_code") is None else options["save_code"]
        self.on_init(save not in (False, 0) and not disable, None)

    def add(self, paths: Iterable[str]) -> None:
        """`log_code` names files that the job need not have imported."""
        self._is_chosen = True
        for path in paths:
            self.project.add_logged(path)
        self.record()

    def on_rank(self) -> None:
        # An `init` may yet decline.
        if self._has_init or not (self._writer.expects_init or self._may_decline()):
            self.record()

    def on_baseline(self, step: Step) -> None:
        self.record()

    def on_run(self) -> None:
        self._launch, self._born, self._has_init = None, time.time(), False
        self._drivers_place = None
        self.project.forget_logged()

    def on_exit(self) -> None:
        log = self.probe.log
        if self._log is not None or self._has_init:
            self.record(is_last=True)
        elif self._writer.is_leader and (log.rank is not None or self._is_unrecorded_script()):
            if not self._is_wanted or self._may_decline():
                mark_taken()
            elif log.rank is None:
                self._write(is_last=True)
            else:
                self.record(is_last=True)

    def on_fork(self) -> None:
        self._lock, self._log, self._has_init = threading.Lock(), None, False
        self._drivers_place = None

    def record(self, is_last: bool = False) -> None:
        """What this process's log lacks. Without a log, its trial is not known yet."""
        has_trial = self.probe.log.path is not None or (is_last and self._has_init)
        if self._is_wanted and self._writer.is_leader and has_trial:
            self.project.catch_up()
            self.project.read_notebook()
            self._write(is_last)

    @property
    def _is_wanted(self) -> bool:
        return not files.is_declined() if self._is_chosen is None else self._is_chosen

    def _may_decline(self) -> bool:
        return self._writer.is_leader and files.may_decline(self.project.sources())

    def _importing(self, loader: Any, path: str) -> None:
        if self.project.importing(str(getattr(loader, "name", "")), os.fspath(path)):
            self._write_late_file()

    def _hook_omegaconf(self, module: Any) -> None:
        """Hydra reads each of its files through it."""
        self.probe.wrap_plain(self, module.OmegaConf, "load", before=self._loading)

    def _loading(self, file_: Any = None, *more: Any, **options: Any) -> None:
        path = file_ if isinstance(file_, (str, os.PathLike)) else getattr(file_, "name", None)
        is_file = isinstance(path, (str, os.PathLike)) and os.path.isfile(path)
        if is_file and self.project.add_config(os.path.abspath(str(path))):
            self._write_late_file()

    def _write_late_file(self) -> None:
        if self._log and self._log == self.probe.log.path and self._is_wanted:
            self._write()

    def _is_unrecorded_script(self) -> bool:
        """One that never came to train, or whose ranks run elsewhere, as under Ray."""
        log, folder = self.probe.log, self.probe.log.folder
        if folder is None:
            return False
        is_the_job = log.is_open or ("torch" in sys.modules and is_the_command(folder))
        if not (is_the_job and log.may_train()):
            return False
        self.project.catch_up()
        self.project.read_notebook()
        main = [one for one in self.project.sources() if one.role in ("script", "notebook")]
        return bool(main) and (log.is_open or main[0].digest not in _stored(folder))

    def _write(self, is_last: bool = False) -> None:
        log, lock = self.probe.log, self._lock
        launch = self._launch = self._launch or handed_over(wait=is_last)
        if launch is None and not (is_last or self._is_waiting):
            self._is_waiting = True
            run = functools.partial(self.probe.guard.run, self.name, self._wait_for_launch)
            threading.Thread(target=run, name="tracker-code", daemon=True).start()
        if log.folder is None or not lock.acquire(timeout=_MAX_WAIT_S if is_last else 0):
            return
        try:
            if self._log != log.path or log.rank is None:
                place = log.folder, attempt_of_driver(log.folder, self._born)
                # A driver that has become rank 0 of the same attempt need repeat nothing.
                if place != self._drivers_place:
                    self._written, self._has_diff = {}, False
                self._drivers_place = place if log.rank is None else None
            attempt = self._drivers_place[1] if self._drivers_place else 0
            for file in launch.files if launch else ():
                self.project.add_launched(file)
            if self._log is None:
                mark_taken()
            known = self.project.sources()
            if new := [file for file in known if self._written.get(file.path) is not file]:
                self._written.update((file.path, file) for file in new)
                self._emit(new, attempt, log.folder)
            if launch and launch.diff and not self._has_diff:
                diff, self._has_diff = launch.diff, True
                self.probe.emit(DiffEvent(attempt=attempt, commit=diff.commit, files=diff.files))
            self._log = log.path
        finally:
            lock.release()

    def _wait_for_launch(self) -> None:
        """git is slower than the job's start, and the job may be killed before it next records."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the job's
        if handed_over(wait=True) is not None and self._log == self.probe.log.path:
            self._write(is_last=True)

    def _emit(self, new: list[SourceFile], attempt: int, folder: str) -> None:
        """A restart, or a rank after its driver, repeats only the names."""
        stored = _stored(folder)
        listed = [SourceFile(**vars(file)) for file in new]
        for file in listed:
            file.text = None if file.digest in stored else file.text
        self.probe.emit(SourcesEvent(attempt=attempt, files=listed))
        with contextlib.suppress(OSError), open(os.path.join(folder, _STORED), "a") as digests:
            digests.write("".join(f"{file.digest}\n" for file in listed if file.text is not None))


def _stored(folder: str) -> set[str]:
    path = os.path.join(folder, _STORED)
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return set(file.read().split())
    return set()
