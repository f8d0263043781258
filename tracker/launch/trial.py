"""One run as a supervisor follows it: its processes on this node, and its assessment."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tracker.analysis.assessment import Assessment
from tracker.logs.cache import DecodeCache
from tracker.logs.folder import RunFolder
from tracker.logs.reader import LogReader, all_events
from tracker.runners.probe.durable_log import DurableLog
from tracker.runners.probe.events import ExitEvent, HandoverEvent, ParametersEvent, ProcessEvent
from tracker.runners.probe.log import SUFFIX
from tracker.runners.probe.trials.sweep import ending_of

if TYPE_CHECKING:
    from tracker.monitor import Monitor

Reaped = Mapping[int, int | None]  # exit codes by pid

_FOLLOW_S = 2.0  # for the other ranks, once one has gone on to the next trial
_FRESH_S = 5.0  # a live assessment that is older is no longer being kept up


@dataclass
class _Process:
    writer: ProcessEvent
    location: str  # of its log
    reader: LogReader  # which goes no further than its first table of parameters
    gpus: Sequence[str] | None = None
    ending: ExitEvent | HandoverEvent | None = None


class Trial:
    def __init__(
        self, label: str, local: RunFolder, folder: RunFolder, own: ProcessEvent, cache: DecodeCache
    ) -> None:
        """This node writes in `local`: the run's `folder`, or a spool. `own` begins our log."""
        self.label, self.local, self.folder = label, local, folder
        self.log = DurableLog(local.path, own)
        self.pids: set[int] = set()
        self.is_open = True  # this supervisor has not ended it
        self.run: Assessment | None = None
        self.monitor: Monitor | None = None
        self._node, self._cache = own.node, cache
        self._processes: dict[str, _Process] = {}  # by log
        self._seen_files: set[str] = set()
        self._left_at: float | None = None
        self._polling, self._polled_at = threading.Lock(), 0.0
        self._polled_sizes: dict[str, int] | None = None
        cache.run_ids.add(folder.id)

    def poll(self) -> Assessment:
        """Run the detectors over what is new."""
        with self._polling:
            if self.monitor is None:
                if self.run is not None:
                    return self.run
                from tracker.monitor import Monitor  # slow to import, so after the job's start

                self.monitor = Monitor(self.folder, self.log, self._cache)
            self._polled_sizes = None if self.is_open else self._log_sizes()
            self.run, self._polled_at = self.monitor.poll(), time.monotonic()
            if not self.is_open and self.run.ended_at is not None:
                self.monitor = None  # a sweep may have thousands
            return self.run

    def assessment(self) -> Assessment | None:
        """The latest, if it still holds. The store keeps that of an ended run for good."""
        with self._polling:  # the store waits for a poll under way, and never makes one
            run, sizes = self.run, self._polled_sizes
            is_fresh = time.monotonic() - self._polled_at < _FRESH_S
        if run is None or run.ended_at is None:
            return run if is_fresh else None
        return run if sizes == self._log_sizes() else None

    def find_processes(self) -> list[ProcessEvent]:
        """This node's ranks and drivers that have opened a log since the last call."""
        with contextlib.suppress(FileNotFoundError):
            names = os.listdir(self.local.path)
            if self._seen_files.issuperset(name for name in names if name.endswith(SUFFIX)):
                return []
        found = []
        for log in self.local.logs():
            if log.name + SUFFIX in self._seen_files:
                continue
            for writer in self._cache.reader().read(log, limit=1)[:1]:
                self._seen_files.add(log.name + SUFFIX)
                if not isinstance(writer, ProcessEvent) or writer.node != self._node:
                    continue
                if writer.role in ("rank", "driver"):
                    self._processes[log.name] = _Process(writer, log.location, self._cache.reader())
                    self.pids.add(writer.pid)
                    found.append(writer)
        return found

    def gpus(self) -> dict[int, Sequence[str]]:
        """By pid: the UUIDs of the GPUs that hold the parameters of this host's ranks."""
        found, host = {}, socket.gethostname()
        for log in self.local.logs():
            process = self._processes.get(log.name)
            if process is None or process.writer.rank is None or process.writer.host != host:
                continue
            if process.gpus is None:
                events = all_events(log, process.reader)
                process.gpus = next((e.gpus for e in events if type(e) is ParametersEvent), None)
            if process.gpus is not None:
                found[process.writer.pid] = process.gpus
        return found

    def exits(self, reaped: Reaped) -> list[ExitEvent | None]:
        """Of the ranks of the last attempt, or else of the drivers. None for one that goes on."""
        processes = list(self._processes.values())
        attempts = (one.writer.attempt for one in processes if one.writer.attempt is not None)
        last = max(attempts, default=None)
        found: list[ExitEvent | None] = []
        for process in (one for one in processes if one.writer.attempt == last):
            process.ending = process.ending or ending_of(process.location)
            if process.ending is None and process.writer.pid in reaped:
                found.append(ExitEvent(code=reaped[process.writer.pid]))
            elif not isinstance(process.ending, HandoverEvent):
                found.append(process.ending)
        return found

    def exit_code(self, reaped: Reaped) -> int | None:
        """How the trial's own processes have ended. None while they go on."""
        exits = self.exits(reaped)
        if not exits:  # other nodes' supervisors give theirs
            members = self.run.members if self.run else ()
            return 0 if members and all(m.exit_code is not None for m in members) else None
        ended = [one for one in exits if one is not None]
        if len(ended) < len(exits):
            if not any(one.dismissed for one in ended):
                return None
            self._left_at = self._left_at or time.monotonic()
            if time.monotonic() - self._left_at < _FOLLOW_S:
                return None
        codes = (-signal.SIGKILL if one.code is None else one.code for one in ended)
        return next(filter(None, codes), 0)

    def _log_sizes(self) -> dict[str, int]:
        return {log.name: log.size for log in self.folder.logs() if not log.is_edit}
