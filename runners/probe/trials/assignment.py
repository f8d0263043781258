"""Finds a new process its trial: a new one, or the latest, which it restarts, resumes or joins."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import sys
import time
import zlib

from .. import variables
from ..attempts import claim_attempt, is_alive, logs_of
from ..events import ExitEvent
from ..process_log import launcher_rank, spawn_frame
from .new_models import NewModel
from .sweep import Sweep, SweepSettings, TrialNote, ending_of, folder_of

_RAY_WORKER = "default_worker.py"  # its arguments are Ray's own, and differ each time


class Assigner:
    """Picks the trials of one process. Its methods raise OSError where marks cannot be made."""

    def __init__(self, sweep: Sweep, settings: SweepSettings) -> None:
        self._sweep, self._settings = sweep, settings
        self.rank, self.world_size, self.is_alone = 0, 1, True
        # The ranks that were started together have one key, and count their trials alike.
        self._key, self._nth = f"{os.getpid()}-{time.time_ns()}", 0

    @property
    def series(self) -> str:
        """The tasks of an `srun` are one job only if they join one group."""
        launch, task = self._settings.launch, self._settings.task
        is_apart = self._settings.apart or self.is_alone or not (self.rank or launcher_rank())
        return f"{launch}.task{task}" if task and is_apart else str(launch)

    @property
    def is_late(self) -> bool:
        """Whether the first trial is, or may be, another's."""
        with contextlib.suppress(OSError):
            return bool(self._settings.task or self._sweep.agreed(f"claim-{self.series}.1"))
        return False

    def key(self, ahead: int = 0) -> str:
        """By which this process and its peers claim their current trial, or a later one."""
        return f"{self._key}.{self._nth + ahead}"

    def join_group(self, rank: int, world_size: int, label: str | None) -> None:
        """The process brings its trial along, unless that is its task's."""
        self.rank, self.world_size, self.is_alone = rank, world_size, False
        launch = f"{self._settings.launch}-" + re.sub(r"\W", "", os.environ.get("MASTER_PORT", ""))
        meeting = os.path.join(self._sweep.marks, f"port-{launch}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(meeting)
        self._key, self._nth = f"{launch}-{claim_attempt(meeting, rank, world_size)}", 0
        if label is not None and label.rpartition(".")[0] == self.series:
            self._sweep.agree(f"of-{self._key}.0", label)

    def obvious(self) -> str | None:
        """The trial, where nothing that the process has yet to do can change it."""
        sweep, series = self._sweep, self.series
        if has_declared_parent():
            return os.environ.get(variables.TRIAL, f"{self._settings.launch}.1")
        if label := sweep.agreed(f"of-{self._key}.0"):
            return label
        if self._settings.task and self.rank and not launcher_rank() and spawn_frame():
            return None  # its rank 0 may be in this very task
        if label := sweep.claim(series, f"{self._key}.0", 1):
            return self._agree(label)
        latest = sweep.latest(series) or f"{series}.1"
        previous = self._previous_owner(latest)
        if _is_restarted() or (previous is not None and previous.is_retried):
            return self._agree(latest)
        return None

    def choose(self, model: NewModel | None, declared: bool, run_id: str | None) -> str:
        if label := self.obvious():
            return label
        sweep, series = self._sweep, self.series
        if model and model.saved_at is None and (loaded := sweep.agreed(f"loaded-{self._key}")):
            model.saved_at = float(loaded)
        latest = sweep.latest(series)
        if latest is not None:
            previous = self._previous_owner(latest)
            if model is not None and model.is_shared:  # Hogwild, or the workers of a driver
                return self._agree(latest)
            is_free = previous is not None and previous.is_continued(model, declared, run_id)
            if is_free and model is not None and previous is not None and not previous.has_trained:
                is_free = self._is_first_to_train(latest)  # several may come at once
            if is_free:
                return self._agree(latest)
        return self._agree(sweep.claim_next(series, f"{self._key}.0"))

    def next(self, label: str | None, after: int | None) -> str:
        """The trial after this one. The other ranks follow once they have made `after` updates."""
        self._nth += 1
        key = self.key()
        label = self._sweep.agreed(f"of-{key}") or label or self._sweep.claim_next(self.series, key)
        label = self._agree(label)
        if after is not None and not self.is_alone:
            self._sweep.agree(f"after-{key}", str(after))
        return label

    def tell_of_load(self, saved_at: float) -> None:
        """One rank may read a checkpoint for all, and broadcast its weights."""
        self._sweep.agree(f"loaded-{self._key}", repr(saved_at))

    def agree_on_next(self, updates: int, is_next: bool) -> bool:
        """Whether a trial begins at this update. Of ranks that differ, the first decides."""
        with contextlib.suppress(OSError):
            if not self.is_alone:
                return self._sweep.agree(f"at-{self._key}.{updates}", str(is_next)) == "True"
        return is_next

    def may_be_left_behind(self) -> bool:
        return not self.is_alone and self._sweep.has_agreed(f"after-{self._key}.{self._nth + 1}")

    def is_left_behind(self, updates: int) -> bool:
        """Whether another rank has gone on. If so, `next` gives the trial that it has come to."""
        nth = self._nth
        while (after := self._sweep.agreed(f"after-{self._key}.{nth + 1}")) is not None:
            if int(after) > updates:
                break
            nth += 1
        is_behind = nth > self._nth
        self._nth = nth - is_behind
        return is_behind

    def note(self, label: str, model: NewModel | None, declared: bool, run_id: str | None) -> None:
        note = self._sweep.noted(label) or TrialNote()
        note = note._replace(host=socket.gethostname(), pid=os.getpid(), command=_command())
        if declared:
            note = note._replace(declared=True, id=run_id)
        if model is not None:
            self._is_first_to_train(label)
            began = note.began or model.time
            note = note._replace(began=began, saved_at=model.saved_at, settings=model.settings)
        self._sweep.note(label, note)

    def is_own(self, label: str) -> bool:
        """Whether these ranks were the first to come to it."""
        return self._sweep.agreed(f"claim-{label}") == self.key()

    def _agree(self, label: str) -> str:
        return self._sweep.agree(f"of-{self.key()}", label)

    def _is_first_to_train(self, label: str) -> bool:
        return self._sweep.agree(f"trains-{label}", self._key) == self._key

    def _previous_owner(self, label: str) -> PreviousOwner | None:
        noted = self._sweep.noted(label)
        return None if noted is None else PreviousOwner(noted, folder_of(self._sweep.first, label))


class PreviousOwner:
    """The process that last took up a trial."""

    def __init__(self, noted: TrialNote, folder: str) -> None:
        self._noted, self._folder = noted, folder
        self.has_trained = noted.began is not None
        self._is_alive = is_alive(noted.host, noted.pid)
        own, theirs = _command(), tuple(noted.command)
        self._is_same_program = own[:1] == theirs[:1]
        words = iter(own)  # a script often gets `--resume` the second time
        self._is_same_command = all(word in words for word in theirs)

    @property
    def is_retried(self) -> bool:
        """Whether it failed, and this process is its command once more."""
        if self._is_alive or not self._is_same_command:
            return False
        logs = logs_of(self._folder, self._noted.host, self._noted.pid)
        if not logs:
            return False
        ending = ending_of(logs[-1])
        return ending is None or (isinstance(ending, ExitEvent) and bool(ending.code))

    def is_continued(self, model: NewModel | None, declared: bool, run_id: str | None) -> bool:
        """Whether this process, with that model or `init`, belongs in the same run."""
        noted = self._noted
        if declared:
            is_taken = self.has_trained or noted.declared
            return not is_taken or (run_id is not None and run_id == noted.id)
        if model is None or noted.began is None:  # so only the arguments can show a sweep
            return self._is_same_command or not self._is_same_program
        if model.resumes(noted.began, noted.saved_at, noted.settings):
            return True
        return model.is_copy and self._is_same_command and not self._is_alive


def has_declared_parent() -> bool:
    """Whether a process that started this one was between `init` and `finish`."""
    return os.environ.get(variables.DECLARED, str(os.getpid())) != str(os.getpid())


def _is_restarted() -> bool:
    names = ("TORCHELASTIC_RESTART_COUNT", variables.ROUND)
    return any(os.environ.get(name, "0") != "0" for name in names)


def _command() -> tuple[int, ...]:
    """Too little of each word to give away a secret."""
    words = [str(word) for word in getattr(sys, "argv", [])]
    if words and words[0].endswith(_RAY_WORKER):
        del words[1:]
    return tuple(zlib.crc32(os.fsencode(word)) & 0xFFFF for word in words)
