"""The supervisor's log in each run of one command: the first, and each later trial of a sweep."""

from __future__ import annotations

import contextlib
import copy
import os
import shutil
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tracker.analysis.assessment import Assessment, Status
from tracker.launch.cluster.launchers import Launcher
from tracker.launch.trial import Trial
from tracker.logs.cache import DecodeCache
from tracker.logs.compression import writer_is_gone
from tracker.logs.folder import LogFile, RunFolder
from tracker.logs.reader import all_events, writer_of
from tracker.logs.trials import later_trials, open_trial, trial_of
from tracker.runners.probe import events
from tracker.runners.probe.attempts import claim_attempt
from tracker.runners.probe.events import Event, KillEvent, ProcessEvent, ReapedEvent, RunEvent
from tracker.runners.probe.instruments.code.launch import launch_path, taken_path
from tracker.runners.probe.log import Log, stamp
from tracker.runners.probe.process_log import has_ranks
from tracker.runners.probe.trials import buffer
from tracker.runners.probe.trials.sweep import Sweep, SweepSettings, marks_of, name_of

if TYPE_CHECKING:
    from tracker.launch.cluster.assignment import Node

_MAX_OPEN_LOGS = 64


class SupervisorLog:
    """Finds the command's trials, and writes each event in those that it concerns."""

    def __init__(self, folder: RunFolder, node: Node | None) -> None:
        self.follow: Callable[[int, int | None], None] = lambda pid, parent: None
        self.rank_pids: set[int] = set()  # on this host
        self.node, self.cache = node, DecodeCache()
        self.trials: list[Trial] = []
        self.launch_file: str | None = None  # for a `Launch`, if rank 0 may be of this supervisor
        self.launch_code: list[Event] = []  # written only if the job fails before it records any
        self._writer = node.writer if node else ProcessEvent(role="supervisor")
        self._launch = node.launch if node else 0
        self._lock = threading.RLock()
        self._reaped: dict[int, int | None] = {}
        self._repeated: list[Event] = []  # in each later trial
        local = node.spool.folder if node and node.spool else folder
        self.first = self._add(f"{self._launch}.1", local, folder)

    @property
    def has_recorded(self) -> bool:
        return any(trial.pids for trial in self.trials)

    def open_sweep(self, name: str, launcher: Launcher) -> SweepSettings:
        """Make the folder in which the job's processes agree on their trials."""
        firsts = [str(one.path) for one in dict.fromkeys([self.first.local, self.first.folder])]
        for first in firsts:
            os.makedirs(marks_of(first), exist_ok=True)
        if not (self._writer.within and launcher.slurm and launcher.slurm.task):
            self.launch_file = launch_path(firsts[0], self._launch)
            Path(self.launch_file).touch()
        settings = SweepSettings(firsts, self._launch, name)
        if launcher.slurm and (launcher.is_one_of_tasks or self._writer.within):
            return settings._replace(task=launcher.slurm.task, apart=launcher.is_single_node)
        return settings

    def assessment_of(self, folder: RunFolder) -> Assessment | None:
        return next((trial.assessment() for trial in self.trials if trial.folder == folder), None)

    def gpus(self) -> dict[int, Sequence[str]]:
        return {pid: gpus for trial in self._open() for pid, gpus in trial.gpus().items()}

    def write(self, event: Event) -> None:
        with self._lock:
            match event:
                case events.EndedEvent():
                    self._end_all(event.code)
                    return
                case ReapedEvent():
                    self._reaped[event.pid] = event.code
                case events.UpdateEvent() | events.LaunchedEvent():
                    self._repeated.append(event)
            for trial in self.trials if type(event) is events.UpdateEvent else self._open():
                if own := event if len(self.trials) == 1 else self._as_seen_by(trial, event):
                    trial.log.write(own)

    def scan(self, other_nodes: bool) -> None:
        """Find new trials and processes, and end the trials that are over.

        With `other_nodes`, also the trials that only they take part in.
        """
        local, folder = self.first.local, self.first.folder
        recovered = self._recover_buffers()
        labels = later_trials(local)
        labels |= later_trials(folder) if other_nodes and local != folder else {}
        known = {trial.folder.id for trial in self.trials}
        for label, found in labels.items():
            # The tasks of an `srun` that this supervisor has started are a later launch.
            if int(label.partition(".")[0]) >= self._launch and found.id not in known:
                known.add(found.id)
                self._add(label, open_trial(local, label), trial_of(folder, label))
        for trial in self._open():
            trial.log.look()
            before = set(trial.pids)
            for writer in trial.find_processes():
                if writer.host == socket.gethostname():
                    self.follow(writer.pid, writer.parent)
                    if writer.role == "rank":
                        self.rank_pids.add(writer.pid)
            for pid in recovered & (trial.pids - before):
                trial.log.write(ReapedEvent(pid=pid, code=self._reaped.get(pid)))
            if self._is_overtaken(trial) and (code := trial.exit_code(self._reaped)) is not None:
                self._end(trial, code)

    def end_late_trials(self) -> None:
        """After the job's end: those of other nodes, which have come with their last logs."""
        self.scan(other_nodes=True)
        for trial in self._open():
            self._end(trial, 0)

    def close(self) -> None:
        for trial in self.trials:
            trial.log.close()

    def remove_marks(self) -> None:
        shutil.rmtree(marks_of(str(self.first.folder.path)), ignore_errors=True)

    def discard(self) -> None:
        """What other nodes or earlier launches have put in the run's folder stays."""
        self.close()
        self.remove_marks()
        with contextlib.suppress(OSError):
            os.unlink(self.first.log.path)
        with contextlib.suppress(OSError):
            self.first.folder.path.rmdir()

    def _open(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.is_open]

    def _add(self, label: str, local: RunFolder, folder: RunFolder) -> Trial:
        writer = copy.copy(self._writer)
        if label.count(".") == 2:  # a task's or a side run, which not every node takes part in
            writer.nodes = None
        trial = Trial(label, local, folder, writer, self.cache)
        with self._lock:
            for event in map(copy.copy, self._repeated):
                if isinstance(event, RunEvent):  # the trial's script may have set these already
                    event.name, event.tags, event.add_tags = None, None, event.tags or ()
                trial.log.write(event)
            self.trials = [*self.trials, trial]  # other threads may be going through the old list
        return trial

    def _as_seen_by(self, trial: Trial, event: Event) -> Event | None:
        match event:
            case ReapedEvent() | events.SystemEvent() if event.pid not in trial.pids:
                return None
            case KillEvent() if not trial.pids or trial.exit_code(self._reaped) is not None:
                return None
            case KillEvent() if trial.run and trial.run.status is Status.RUNNING:
                if any(one.run and one.run.status is Status.HUNG for one in self._open()):
                    return KillEvent(reason="finding")  # the hang is another trial's
        return event

    def _is_overtaken(self, trial: Trial) -> bool:
        """A process that starts later may still restart or resume the latest of a series."""
        _, *task, number = trial.label.split(".")
        if task and task[0].startswith("side"):  # it has no later one, and ends with `finish`
            return all(one and one.dismissed for one in trial.exits(self._reaped))
        others = (other.label.split(".") for other in self.trials)
        return any(theirs == task and int(n) > int(number) for _, *theirs, n in others)

    def _end(self, trial: Trial, code: int) -> None:
        with self._lock:
            trial.is_open = False
            trial.log.write(events.EndedEvent(code=code))
            # Not at once: the git commit may be read after a short trial's end.
            for earlier in self.trials[1:-_MAX_OPEN_LOGS]:
                if not earlier.is_open:
                    earlier.log.close()

    def _end_all(self, code: int) -> None:
        """The command's exit code goes to the trials that it can be meant for."""
        with contextlib.suppress(OSError):
            if buffers := self._buffers():
                for log, writer in buffers:
                    if writer_is_gone(log):
                        self._reaped.setdefault(writer.pid, None)
                self.scan(other_nodes=False)
        if len(self.trials) == 1:
            for event in self.launch_code if code and self._lacks_code() else ():
                self.first.log.write(event)
            finished = (one.code for one in self.first.exits(self._reaped) if one and one.dismissed)
            self._end(self.first, code or next(filter(None, finished), 0))
            return
        codes = {trial: trial.exit_code(self._reaped) for trial in self._open()}
        here = [trial for trial in codes if trial.pids]
        is_explained = any(codes[trial] != 0 for trial in here)
        for trial in codes:
            own = codes[trial] if trial in here else 0
            is_last = bool(here) and trial is here[-1] and (len(here) == 1 or not is_explained)
            self._end(trial, code if own is None or (is_last and code) else own)

    def _lacks_code(self) -> bool:
        """False too where another node or launch may have recorded it, or declined to."""
        is_alone = not (self._launch or self._writer.within or (self._writer.nodes or 1) > 1)
        has_others_ranks = not self.rank_pids and has_ranks(str(self.first.folder.path))
        is_taken = os.path.exists(taken_path(str(self.launch_file)))
        return is_alone and not (has_others_ranks or is_taken)

    def _buffers(self) -> list[tuple[LogFile, ProcessEvent]]:
        """The copies of events that processes buffer while their trial is not known."""
        logs = RunFolder(Path(marks_of(str(self.first.local.path)))).logs()
        copies = (log for log in logs if log.name.startswith(f"{buffer.ROLE}-"))
        return [(log, writer) for log in copies if (writer := writer_of(log))]

    def _recover_buffers(self) -> set[int]:
        """Returns the processes that have died with events in their buffer."""
        recovered = set()
        for log, writer in self._buffers():
            if writer.host == socket.gethostname():
                self.follow(writer.pid, writer.parent)
                if writer.pid in self._reaped:
                    with contextlib.suppress(OSError):  # it has written them since
                        self._recover(log, writer)
                        recovered.add(writer.pid)
        return recovered

    def _recover(self, buffered: LogFile, dead: ProcessEvent) -> None:
        """As a log of the process's trial, or the only one of the trial that it was beginning."""
        held = list(all_events(buffered))[1:]
        if placements := [event for event in held if isinstance(event, events.PlacementEvent)]:
            place, sweep = placements[-1], Sweep(str(self.first.local.path))
            label = place.label or sweep.claim_next(place.series, place.key)
            folder, is_new = sweep.open(label), not place.label
            writer = ProcessEvent(role="driver", host=dead.host, pid=dead.pid, parent=dead.parent)
            writer.node = self._writer.node
            if is_new and place.rank is not None:
                writer.role, writer.rank, writer.world_size = "rank", place.rank, place.world_size
                writer.attempt = claim_attempt(folder, place.rank, place.world_size)
            log = Log(folder, writer)
            if is_new and not place.rank:
                log.write(RunEvent(name=name_of(place.name, label)))
            for event in held:
                if type(event) is events.UpdateEvent:  # it must count as later than the name
                    event.time = stamp()
                if not isinstance(event, events.PlacementEvent):
                    log.write(event)
            if not is_new:
                log.write(events.HandoverEvent())
            log.close()
        os.unlink(buffered.path)
