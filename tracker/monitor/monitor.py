"""Follows a run's logs and keeps its assessment current."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.logs.cache import DecodeCache
from tracker.logs.folder import LogFile, RunFolder
from tracker.logs.reader import CHUNK, LogReader, all_events
from tracker.monitor import published
from tracker.monitor.run_analysis import RunAnalysis
from tracker.monitor.whereabouts import whereabouts
from tracker.runners.probe.events import FindingEvent, UpdateEvent
from tracker.runners.probe.log import Log

# Logs are read in turns, so that few steps wait in memory for those of the other ranks.
_BYTES_PER_ROUND = 8 << 20
_MIN_BYTES_PER_TURN = 16 << 10  # so that a live pass takes one turn, however many ranks there are
_MAX_STEPS_AHEAD = 16
_MAX_BYTES_TO_REREAD = 32 << 20


class Monitor:
    """Each poll reads only what has arrived since the last one."""

    def __init__(
        self,
        folder: RunFolder,
        supervisor_log: Log | None = None,
        cache: DecodeCache | None = None,
        leads: bool = False,
    ) -> None:
        """One that `leads` publishes its assessment, and asks the ranks for detail after an alarm.

        With the supervisor's log it does so too, and records hangs there.
        """
        self.folder = folder
        self.analysis = RunAnalysis(folder.id)
        self._log, self._leads = supervisor_log, leads or supervisor_log is not None
        self._cache = cache or DecodeCache()
        self._readers: dict[str, LogReader] = {}
        self._polled_at = float("-inf")
        self._was_live = False
        self._hangs: dict[str, object] = {}
        self._alarms: set[str] = set()
        self._publisher = published.Publisher(folder)

    def poll(self) -> Assessment:
        # `cut_logs` first: a log has been repaired by the time that it leaves that list.
        began, cut, logs = time.time(), self.folder.cut_logs(), self._logs()
        if not self._readers.keys() <= {log.name for log in logs}:  # a deleted log is not silent
            self.analysis, self._readers = RunAnalysis(self.folder.id), {}
        if cut or self.folder.takes_no_more():
            self.analysis.state.unwritable_at = began
        # What the supervisor says has ended must be read before those processes' last events.
        if self._read([log for log in logs if log.name.startswith("supervisor-")]):
            logs = self._logs()
        self._read([log for log in logs if not log.name.startswith("supervisor-")])
        self._polled_at = began
        damaged = sum(reader.damaged for reader in self._readers.values())
        torn = [name for name, reader in self._readers.items() if reader.is_torn]
        # Not the time after reading: a long read would make every log seem silent.
        run = self.analysis.assess(began, damaged, torn, cut)
        is_over = run.ended_at is not None
        # Reading a large run again would hold up detection, so that waits for its end.
        should_reread = self._was_live and self.analysis.has_missed_steps
        if should_reread and (is_over or sum(log.size for log in logs) < _MAX_BYTES_TO_REREAD):
            self.analysis, self._readers, self._was_live = RunAnalysis(self.folder.id), {}, False
            return self.poll()
        self._was_live |= not is_over
        if self._log is not None:
            self._record_hangs(run, self._log)
        if self._leads:
            self._ask_for_detail(run)
        if self._leads or is_over:
            self._publisher.offer(run, logs, partial(whereabouts, self.analysis.latest, run, began))
        return run

    def _logs(self) -> list[LogFile]:
        return [log for log in self.folder.logs() if not log.is_edit]

    def _read(self, logs: list[LogFile]) -> bool:
        """Whether anything was new."""
        readers = self._readers
        readers |= {
            log.name: self._cache.reader(marks=True) for log in logs if log.name not in readers
        }
        unread = [log for log in logs if readers[log.name].offset < log.size]
        found = bool(unread)
        while unread:
            limit = min(CHUNK // 8, max(_MIN_BYTES_PER_TURN, _BYTES_PER_ROUND // len(unread)))
            behind = [
                log for log in unread if not self.analysis.is_ahead(log.name, _MAX_STEPS_AHEAD)
            ]
            done = {log.name for log in behind or unread if not self._read_some(log, limit)}
            unread = [log for log in unread if log.name not in done]
            self.analysis.advance()
        return found

    def _read_some(self, log: LogFile, limit: int) -> bool:
        """Whether there is more."""
        reader = self._readers[log.name]
        before = reader.offset
        # The file system's clock may be another host's, so it is held to what this one has seen.
        heard_at = max(self._polled_at, min(log.modified, time.time()))
        self.analysis.see(log.name, reader.read(log, limit), heard_at)
        return before < reader.offset < log.size

    def _record_hangs(self, run: Assessment, log: Log) -> None:
        if self.analysis.latest.attempt.kill or self.analysis.state.over:
            return
        for finding in run.findings:
            state = (finding.resolved, finding.ranks, finding.step)
            if finding.kind == "hang" and self._hangs.get(finding.id) != state:
                self._hangs[finding.id] = state
                log.write(FindingEvent(id=finding.id, finding=finding.to_json()))

    def _ask_for_detail(self, run: Assessment) -> None:
        alarms = {finding.id for finding in run.findings if finding.is_alarm}
        if alarms - self._alarms and run.ended_at is None:
            self.folder.ask_for_detail()
        self._alarms |= alarms


class Assessor:
    """Assesses any run at the least cost. Keep one for as long as the process lives."""

    def __init__(self, known: Callable[[RunFolder], Assessment | None] | None = None) -> None:
        """`known` gives the latest assessment of a run that this process monitors already."""
        self._known = known or (lambda folder: None)
        self._live: dict[Path, Monitor] = {}

    def assess(self, folder: RunFolder, afresh: bool = False) -> Assessment:
        """The run as it stands now, edits included. `afresh` reads its logs from the start."""
        logs = folder.logs()
        monitor = self._live.pop(folder.path, None)
        run = None if afresh else self._known(folder) or published.current(folder, logs)
        if run is None:
            monitor = Monitor(folder) if afresh or monitor is None else monitor
            run = monitor.poll()
            if run.ended_at is None:
                self._live[folder.path] = monitor
                published.leave_follower(folder)
        readers = {log: LogReader() for log in logs if log.is_edit}
        edits = [event for log, reader in readers.items() for event in all_events(log, reader)]
        if lost := sum(reader.damaged for reader in readers.values()):
            gap = f"{phrases.count(lost, 'damaged line')} in edits of the name, tags or note."
            gaps = [*run.coverage.not_checked, gap]
            run = replace(run, coverage=replace(run.coverage, not_checked=gaps))
        description = run.description
        for event in sorted(edits, key=lambda event: event.time):
            if type(event) is UpdateEvent:
                description = description.edited(event)
        return replace(run, description=description)
