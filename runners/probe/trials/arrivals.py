"""Finds a new process its trial: a new one, or the latest, which it restarts, resumes or joins."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import sys
import time
import zlib
from typing import Any

from .. import variables
from ..attempts import claim_attempt, is_alive, logs_of
from ..journal import launched_place
from .starts import Start
from .sweep import Sweep, ending_of, folder_of, name_of

_RAY_WORKER = "default_worker.py"  # its arguments are Ray's own, and differ each time


def given() -> Any:
    """What the supervisor has told the job."""
    return json.loads(bytes.fromhex(os.environ[variables.SWEEP]))


class Arrival:
    """One process among the marks. Its methods raise OSError where those cannot be made."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self._given = given()
        self.place = (0, 1)
        # The ranks that were started together have one key, and count their trials alike.
        self._key, self._nth = f"{os.getpid()}-{time.time_ns()}", 0

    @property
    def is_task(self) -> bool:
        """One of an `srun`, other than the first."""
        return bool(self._given.get("task"))

    @property
    def series(self) -> str:
        """The tasks of an `srun` are one job only if they join one group."""
        rank, size = self.place
        is_apart = self._given.get("apart") or size == 1 or not (rank or launched_place())
        task = f".task{self._given['task']}" if self.is_task and is_apart else ""
        return f"{self._given['launch']}{task}"

    @property
    def is_late(self) -> bool:
        """Whether the first trial is, or may be, another's."""
        with contextlib.suppress(OSError):
            return self.is_task or self.sweep.agreed(f"claim-{self.series}.1") is not None
        return False

    def name(self, label: str) -> str:
        return name_of(self._given["name"], label)

    def further_trial(self, is_placed: bool) -> dict[str, Any]:
        """What it takes to claim the trial that this process would begin next."""
        key = f"{self._key}.{self._nth + is_placed}"
        return {"series": self.series, "key": key, "name": self._given["name"]}

    def meet(self, place: tuple[int, int], label: str | None) -> None:
        """The process has joined others, and brings its trial along unless that is its task's."""
        self.place = place
        launch = f"{self._given['launch']}-" + re.sub(r"\W", "", os.environ.get("MASTER_PORT", ""))
        meeting = os.path.join(self.sweep.marks, f"port-{launch}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(meeting)
        self._key, self._nth = f"{launch}-{claim_attempt(meeting, *place)}", 0
        if label is not None and label.rpartition(".")[0] == self.series:
            self.sweep.agree(f"of-{self._key}.0", label)

    def obvious(self) -> str | None:
        """The trial, where nothing that the process has yet to do can change it."""
        sweep, series = self.sweep, self.series
        if has_declared_parent():
            return os.environ.get(variables.TRIAL, f"{self._given['launch']}.1")
        if label := sweep.agreed(f"of-{self._key}.0"):
            return label
        if self.is_task and self.place[0] and not launched_place() and is_spawned():
            return None  # its rank 0 may be in this very task
        if label := sweep.claim(series, f"{self._key}.0", 1):
            return self._agree(label)
        latest = sweep.latest(series) or f"{series}.1"
        earlier = self._earlier(latest)
        if _is_restarted() or (earlier is not None and earlier.is_retried):
            return self._agree(latest)
        return None

    def choose(self, start: Start | None, declared: bool, run_id: str | None) -> str:
        if label := self.obvious():
            return label
        sweep, series = self.sweep, self.series
        if start and start.saved_at is None and (loaded := sweep.agreed(f"loaded-{self._key}")):
            start.saved_at = float(loaded)
        latest = sweep.latest(series)
        if latest is not None:
            earlier = self._earlier(latest)
            if start is not None and start.is_shared:  # Hogwild, or the workers of a driver
                return self._agree(latest)
            is_free = earlier is not None and earlier.is_continued(start, declared, run_id)
            if is_free and start is not None and earlier is not None and not earlier.has_trained:
                is_free = self._is_first_to_train(latest)  # several may come at once
            if is_free:
                return self._agree(latest)
        return self._agree(sweep.claim_next(series, f"{self._key}.0"))

    def next(self, label: str | None, after: int | None) -> str:
        """The trial after this one. The other ranks follow once they have made `after` updates."""
        self._nth += 1
        key = f"{self._key}.{self._nth}"
        label = self.sweep.agreed(f"of-{key}") or label or self.sweep.claim_next(self.series, key)
        label = self._agree(label)
        if after is not None and self.place[1] > 1:
            self.sweep.agree(f"after-{key}", str(after))
        return label

    def tell_of_load(self, saved_at: float) -> None:
        """One rank may read a checkpoint for all, and broadcast its weights."""
        self.sweep.agree(f"loaded-{self._key}", repr(saved_at))

    def agree_on_next(self, updates: int, is_next: bool) -> bool:
        """Whether a trial begins at this update. Of ranks that differ, the first decides."""
        with contextlib.suppress(OSError):
            if self.place[1] > 1:
                return self.sweep.agree(f"at-{self._key}.{updates}", str(is_next)) == "True"
        return is_next

    def is_left_behind(self, updates: int) -> bool:
        """Whether another rank has gone on. If so, `next` gives the trial that it has come to."""
        nth = self._nth
        while (after := self.sweep.agreed(f"after-{self._key}.{nth + 1}")) is not None:
            if int(after) > updates:
                break
            nth += 1
        is_behind = nth > self._nth
        self._nth = nth - is_behind
        return is_behind

    def note(self, label: str, start: Start | None, declared: bool, run_id: str | None) -> None:
        """For the processes that come later."""
        facts = self.sweep.noted(label) or {}
        facts.update(host=socket.gethostname(), pid=os.getpid(), command=_command())
        if declared:
            facts.update(declared=True, id=run_id)
        if start is not None:
            self._is_first_to_train(label)
            facts.setdefault("began", start.time)
            facts.update(saved_at=start.saved_at, settings=start.settings)
        self.sweep.note(label, facts)

    def is_own(self, label: str) -> bool:
        """Whether these ranks were the first to come to it."""
        return self.sweep.agreed(f"claim-{label}") == f"{self._key}.{self._nth}"

    def _agree(self, label: str) -> str:
        return self.sweep.agree(f"of-{self._key}.{self._nth}", label)

    def _is_first_to_train(self, label: str) -> bool:
        return self.sweep.agree(f"trains-{label}", self._key) == self._key

    def _earlier(self, label: str) -> Earlier | None:
        noted = self.sweep.noted(label)
        return None if noted is None else Earlier(noted, folder_of(self.sweep.first, label))


class Earlier:
    """The process that last took up a trial."""

    def __init__(self, noted: dict[str, Any], folder: str) -> None:
        self._noted, self._folder = noted, folder
        self.has_trained = "began" in noted
        self._is_alive = is_alive(noted["host"], noted["pid"])
        own, theirs = _command(), noted["command"]
        self._is_same_program = own[:1] == theirs[:1]
        words = iter(own)  # a script often gets `--resume` the second time
        self._is_same_command = all(word in words for word in theirs)

    @property
    def is_retried(self) -> bool:
        """Whether it failed, and this process is its command once more."""
        if self._is_alive or not self._is_same_command:
            return False
        logs = logs_of(self._folder, self._noted["host"], self._noted["pid"])
        ending = ending_of(logs[-1]) if logs else {}
        return ending is None or bool(ending.get("code"))

    def is_continued(self, start: Start | None, declared: bool, run_id: str | None) -> bool:
        """Whether this process, with that start or `init`, belongs in the same run."""
        noted = self._noted
        if declared:
            is_taken = self.has_trained or "declared" in noted
            return not is_taken or (run_id is not None and run_id == noted.get("id"))
        if start is None or not self.has_trained:  # so only the arguments can show a sweep
            return self._is_same_command or not self._is_same_program
        if start.resumes(noted["began"], noted["saved_at"], noted["settings"]):
            return True
        return start.is_copy and self._is_same_command and not self._is_alive


def has_declared_parent() -> bool:
    """Whether a process that started this one was between `init` and `finish`."""
    return os.environ.get(variables.DECLARED, str(os.getpid())) != str(os.getpid())


def is_spawned() -> bool:
    """By `mp.spawn`, whose processes learn their ranks only when they join a group."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.multiprocessing.spawn":
        frame = frame.f_back
    return frame is not None


def _is_restarted() -> bool:
    names = ("TORCHELASTIC_RESTART_COUNT", variables.ROUND)
    return any(os.environ.get(name, "0") != "0" for name in names)


def _command() -> list[int]:
    """Too little of each word to give away a secret."""
    words = [str(word) for word in getattr(sys, "argv", [])]
    if words and words[0].endswith(_RAY_WORKER):
        del words[1:]
    return [zlib.crc32(os.fsencode(word)) & 0xFFFF for word in words]
