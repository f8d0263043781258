"""The runs of one command: the first, and one more for each further trial of a sweep."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tracker.analysis.assessment import Assessment, Status
from tracker.launch.adoption import adopt, held_logs
from tracker.launch.members import Members
from tracker.logs.compression import writer_is_gone
from tracker.logs.folder import RunFolder
from tracker.logs.reader import header
from tracker.logs.trials import later_trials, open_trial, trial_of
from tracker.runners.probe import variables
from tracker.runners.probe.durable_log import DurableLog
from tracker.runners.probe.events import Event
from tracker.runners.probe.log import Log
from tracker.runners.probe.trials.sweep import marks_of

if TYPE_CHECKING:
    from tracker.launch.cluster.launchers import Start
    from tracker.launch.cluster.seats import Seat
    from tracker.monitor import Monitor

_FOLLOW_S = 2.0  # for the other ranks, once one has gone on to the next trial
_KEPT_OPEN = 64  # logs


class Trial:
    def __init__(
        self, label: str, own: RunFolder, folder: RunFolder, log: DurableLog, members: Members
    ) -> None:
        """The job writes in `own`: the run's folder, or with a crew its spool."""
        self.label, self.own, self.folder = label, own, folder
        self.log, self.members = log, members
        self.is_open = True  # this supervisor has not ended it
        self.run: Assessment | None = None
        self.monitor: Monitor | None = None
        self.left_at: float | None = None

    def poll(self) -> Assessment:
        if self.monitor is None:
            if self.run is not None and self.run.ended_at is not None:
                return self.run
            from tracker.monitor import Monitor  # slow to import, so only once the job has started

            self.monitor = Monitor(self.folder, self.log)
        self.run = self.monitor.poll()
        if not self.is_open and self.run.ended_at is not None:
            self.monitor = None  # a sweep may have thousands
        return self.run


class Trials(Log):
    """Stands for the supervisor's log, and writes each event in the runs that it concerns."""

    def __init__(self, own: RunFolder, folder: RunFolder, seat: Seat | None) -> None:
        self._identity = seat.identity if seat else {}
        self._node, self._launch = seat.node if seat else None, seat.launch if seat else 0
        self.follow: Callable[[int, int | None], None] = lambda pid, parent: None
        self.rank_pids: list[int] = []  # on this host
        self._lock = threading.RLock()
        self._reaped: dict[int, int | None] = {}
        self._repeated: list[tuple[str, Event]] = []  # in each later trial
        self.all: list[Trial] = []
        self.first = self._add(f"{self._launch}.1", own, folder)
        self.path = self.first.log.path

    def job_variables(self, name: str, start: Start) -> dict[str, str]:
        firsts = [str(one.path) for one in dict.fromkeys([self.first.own, self.first.folder])]
        for first in firsts:
            os.makedirs(marks_of(first), exist_ok=True)
        told: dict[str, Any] = {"first": firsts, "launch": self._launch, "name": name}
        if start.slurm and (start.together or "within" in self._identity):
            told |= {"task": start.slurm.task, "apart": start.is_alone}
        # Some launchers pass the environment through a shell, which would strip JSON's quotes.
        return {variables.SWEEP: json.dumps(told).encode().hex()}

    @property
    def has_recorded(self) -> bool:
        return any(trial.members.pids for trial in self.all)

    def look(self, elsewhere: bool) -> None:
        """For new trials and processes, and for trials that have ended.

        With `elsewhere`, also for trials that only other nodes take part in.
        """
        own, folder = self.first.own, self.first.folder
        adopted = self._adopt()
        labels = later_trials(own) | (later_trials(folder) if elsewhere and own != folder else {})
        known = {trial.folder.id for trial in self.all}
        for label, found in labels.items():
            # The tasks of an `srun` that this supervisor has started are a later launch.
            if int(label.partition(".")[0]) >= self._launch and found.id not in known:
                known.add(found.id)
                self._add(label, open_trial(own, label), trial_of(folder, label))
        for trial in self._open():
            trial.log.look()
            pids = set(trial.members.pids)
            trial.members.look()
            for pid in adopted & (trial.members.pids - pids):
                code = self._reaped.get(pid)
                trial.log.write("reaped", {"pid": pid} | ({} if code is None else {"code": code}))
            if self._is_overtaken(trial) and (code := self._own_code(trial)) is not None:
                self._end(trial, code)

    def _look_for_last_words(self) -> None:
        if held := held_logs(self.first.own):
            for pid in (header(log).get("pid") for log in held if writer_is_gone(log)):
                self._reaped.setdefault(pid or 0, None)
            self.look(elsewhere=False)

    def _adopt(self) -> set[int]:
        """The processes that have died while they held events back."""
        adopted = set()
        for log in held_logs(self.first.own):
            if (writer := header(log)) and writer["host"] == socket.gethostname():
                self.follow(writer["pid"], writer["parent"])
                if writer["pid"] in self._reaped:
                    with contextlib.suppress(OSError, ValueError):  # it has let them go since
                        adopt(log, self.first.own, self._node)
                        adopted.add(writer["pid"])
        return adopted

    def look_once_more(self) -> None:
        """After the job's end, for trials of other nodes that have come with their last logs."""
        self.look(elsewhere=True)
        for trial in self._open():
            self._end(trial, 0)

    def write(self, kind: str, fields: dict[str, Any]) -> None:
        with self._lock:
            if kind == "ended":
                with contextlib.suppress(OSError):
                    self._look_for_last_words()
                self._end_all(fields["code"])
                return
            if kind == "reaped":
                self._reaped[fields["pid"]] = fields.get("code")
            elif kind in ("run", "update", "launched"):
                self._repeated.append((kind, fields))
            for trial in self.all if kind == "update" else self._open():
                if len(self.all) == 1:
                    trial.log.write(kind, fields)
                else:
                    self._tell(trial, kind, fields)

    def close(self) -> None:
        for trial in self.all:
            trial.log.close()

    def remove_marks(self) -> None:
        """Once nothing more is shipped."""
        shutil.rmtree(marks_of(str(self.first.folder.path)), ignore_errors=True)

    def _open(self) -> list[Trial]:
        return [trial for trial in self.all if trial.is_open]

    def _add(self, label: str, own: RunFolder, folder: RunFolder) -> Trial:
        identity = self._identity
        if "task" in label:
            identity = {key: value for key, value in identity.items() if key != "nodes"}
        log = DurableLog(own.path, "supervisor", **identity)
        trial = Trial(label, own, folder, log, Members(own, self._node, self._see))
        with self._lock:
            for kind, fields in self._repeated:
                if kind == "run":  # the trial's script may have spoken already
                    said = {key: fields[key] for key in fields.keys() - {"name", "tags"}}
                    fields = said | {"add_tags": fields.get("tags", ())}
                log.write(kind, fields)
            self.all = [*self.all, trial]
        return trial

    def _see(self, identity: Event) -> None:
        self.follow(identity["pid"], identity.get("parent"))
        if identity["role"] == "rank" and identity["pid"] not in self.rank_pids:
            self.rank_pids.append(identity["pid"])

    def _tell(self, trial: Trial, kind: str, fields: Event) -> None:
        if kind in ("reaped", "system") and fields["pid"] not in trial.members.pids:
            return
        if kind == "kill":
            if not trial.members.pids or self._own_code(trial) is not None:
                return
            is_fine = trial.run is not None and trial.run.status is Status.RUNNING
            others = (one.run for one in self._open() if one.run is not None)
            if is_fine and any(run.status is Status.HUNG for run in others):
                fields = {"reason": "finding"}  # the hang is another trial's
        trial.log.write(kind, fields)

    def _is_overtaken(self, trial: Trial) -> bool:
        """A process that starts later may still restart or resume the latest of a series."""
        _, *task, number = trial.label.split(".")
        others = (other.label.split(".") for other in self.all)
        return any(theirs == task and int(n) > int(number) for _, *theirs, n in others)

    def _own_code(self, trial: Trial) -> int | None:
        """How the trial's processes have ended. None while they go on."""
        endings = trial.members.endings(self._reaped)
        if not endings:  # other nodes' supervisors give theirs
            members = trial.run.members if trial.run else ()
            return 0 if members and all(m.exit_code is not None for m in members) else None
        ended = [ending for ending in endings if ending is not None]
        if len(ended) < len(endings):
            if not any("dismissed" in ending for ending in ended):
                return None
            trial.left_at = trial.left_at or time.monotonic()
            if time.monotonic() - trial.left_at < _FOLLOW_S:
                return None
        codes = (ending["code"] for ending in ended)
        return next(filter(None, (-signal.SIGKILL if code is None else code for code in codes)), 0)

    def _end(self, trial: Trial, code: int) -> None:
        with self._lock:
            trial.is_open = False
            trial.log.write("ended", {"code": code})
            # Not at once: git's word on the code may come after a short trial's end.
            for earlier in self.all[1:-_KEPT_OPEN]:
                if not earlier.is_open:
                    earlier.log.close()

    def _end_all(self, code: int) -> None:
        """The command's code goes to the trials that it can be meant for."""
        left = self._open()
        if len(self.all) == 1:
            endings = filter(None, self.first.members.endings(self._reaped))
            finished = (ending["code"] for ending in endings if "dismissed" in ending)
            self._end(self.first, code or next(filter(None, finished), 0))
            return
        own = {trial: self._own_code(trial) for trial in left}
        here = [trial for trial in left if trial.members.pids]
        is_explained = any(own[trial] != 0 for trial in here)
        for trial in left:
            given = own[trial] if trial in here else 0
            is_last = bool(here) and trial is here[-1] and (len(here) == 1 or not is_explained)
            self._end(trial, code if given is None or (is_last and code) else given)
