"""Beside a script that calls `init` with no supervisor: shows findings, and empties its spools.

It reads requests from stdin, and answers with text to show, or with null once a run is dealt with.
"""

import contextlib
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracker.launch.cluster.membership import Heartbeat, new_node_key
from tracker.launch.cluster.segments import SpoolCopier
from tracker.launch.cluster.shipping import Spool
from tracker.launch.console import Console
from tracker.launch.notifications import Notifier
from tracker.launch.tasks import Task
from tracker.logs.compression import writer_is_gone
from tracker.logs.folder import DataFolder
from tracker.logs.reader import writer_of
from tracker.runners.probe.log import warn
from tracker.runners.probe.variables import SPOKEN_FOR
from tracker.storage import Folder

if TYPE_CHECKING:
    from tracker.launch.follower import Follower

_POLL_S = 0.5
_RANKS_WAIT_S = 3.0  # the others finish at about the same time as rank 0
_STALLED_S = 3.0


class WatchedRun:
    def __init__(self, request: dict[str, Any], answer: Callable[[str], None]) -> None:
        data = DataFolder(Path(request["data"]))
        console = Console(write=answer, since=request["time"])
        self.folder, self._console = data.run(request["watch"]), console
        self._pid, self._leads, self._since = request["pid"], request["leads"], request["time"]
        self._spool: Spool | None = None  # in which the script and its children write
        if home := request.get("spool"):
            heartbeat = Heartbeat(new_node_key(0, may_lead=True))
            self._spool = Spool.label(Path(home), self.folder.id, Folder(str(data.path)), heartbeat)
            self._copier = SpoolCopier(self._spool.folder, self.folder)
        self._follower: Follower | None = None
        self._copying = Task("copying the logs", console.warn)
        self._detection = Task("detection", console.warn)
        urls = request.get("notify", "").split() if self._leads else []
        self._notifier = Notifier.of_script(
            urls, request.get("notify_on"), self._since, console.warn
        )
        self.has_ended = False

    @property
    def is_done(self) -> bool:
        return self.has_ended and (self._spool is None or self._copying.is_failing)

    def update(self, ends_now: bool = False, was_killed: bool = False) -> None:
        is_shown = self._leads and not self.has_ended
        self.has_ended |= ends_now
        self._copying.run(self._copy)
        if is_shown:
            self._detection.run(lambda: self._show(was_killed))
            if self.has_ended:
                self._notifier.finish()

    def close(self) -> None:
        if self._follower is not None:
            self._follower.close()

    def _copy(self) -> None:
        """At the end the spool is removed, unless a child of the script still writes in it."""
        if (spool := self._spool) is None:
            return
        is_complete = self.has_ended and all(
            ((writer := writer_of(log)) and writer.pid == self._pid) or writer_is_gone(log)
            for log in spool.folder.logs()
        )
        self._copier.catch_up()
        # What rank 0 has said of the run, the other ranks leave alone.
        source, target = (spool.folder, self.folder) if self._leads else (self.folder, spool.folder)
        with contextlib.suppress(FileNotFoundError), (target.path / SPOKEN_FOR).open("ab") as file:
            file.write((source.path / SPOKEN_FOR).read_bytes()[file.tell() :])
        if is_complete:
            spool.remove()
            self._spool = None

    def _show(self, was_killed: bool) -> None:
        from tracker.launch.follower import Follower  # slow to import, and only rank 0 needs it

        follower = self._follower = self._follower or Follower(self.folder)
        run, deadline = follower.poll(), time.monotonic() + _RANKS_WAIT_S
        # A process closes its pipes a moment before it is gone.
        awaits_ranks = self.has_ended and (run.world_size > 1 or was_killed)
        while awaits_ranks and not run.ended_at and time.monotonic() < deadline:
            time.sleep(_POLL_S / 5)
            run = follower.poll()
        # What went wrong before a resume has been shown.
        processes = follower.monitor.analysis.processes.values()
        own = {p.attempt for p in processes if p.rank is not None and p.started >= self._since}
        is_resumed = any(p.rank is not None and p.started < self._since for p in processes)
        first = min(own, default=run.attempts if is_resumed else 0)
        news = tuple(finding for finding in run.findings if finding.attempt >= first)
        run_now = replace(run, findings=news)
        # A run that is being resumed seems ended until its new log has been read.
        self._notifier.see(run_now if self.has_ended else replace(run_now, ended_at=None))
        if self.has_ended and run.ended_at and (run.updates or news):
            self._console.show_ending(run, news)
        else:
            self._console.show_news(run_now)


class Watcher:
    """One thread does all that may wait for the data folder."""

    def __init__(self, answer: Callable[[str | None], None]) -> None:
        self._answer, self._console = answer, Console(write=answer)
        self._requests: queue.SimpleQueue[tuple[dict[str, Any], threading.Event]]
        self._requests = queue.SimpleQueue()
        self.open: dict[str, dict[str, Any]] = {}  # by run: the request to watch it
        self._worker = threading.Thread(target=self._work)
        self._worker.start()

    def take(self, request: dict[str, Any]) -> None:
        done = threading.Event()
        self._requests.put((request, done))
        if "watch" in request:
            self.open[request["watch"]] = request
        if "end" in request:
            run = self.open.pop(request["end"], {})
            spool, data = run.get("spool"), run.get("data", "")
            while not done.wait(_POLL_S) and self._worker.is_alive():
                if spool and not _answers(data):
                    self._console.warn(
                        f"{data} does not answer. The run's logs wait in {spool}, and are copied "
                        "when it is back."
                    )
                    break
            self._answer(None)

    def _work(self) -> None:
        runs: list[WatchedRun] = []
        is_last = False
        while runs or not is_last:
            try:
                request, done = self._requests.get(timeout=_POLL_S)
            except queue.Empty:
                request, done = {}, threading.Event()
            is_last |= "last" in request
            if "watch" in request:
                runs.append(WatchedRun(request, self._answer))
            for run in runs:
                if not run.has_ended and (run.folder.id == request.get("end")):
                    run.update(ends_now=True, was_killed="killed" in request)
                elif self._requests.empty():
                    run.update()
            done.set()
            for run in [run for run in runs if run.is_done]:
                runs.remove(run)
                run.close()


def _answers(folder: str) -> bool:
    """A network file system gives no error: it keeps its caller waiting."""
    asking = Task("asking", warn=lambda _: None).start(lambda: os.statvfs(folder))
    return asking.join(_STALLED_S)


def main() -> None:
    lock = threading.Lock()

    def answer(text: str | None) -> None:
        try:
            with lock, open(1, "w", closefd=False) as pipe:
                print(json.dumps(text), file=pipe)
        except OSError:  # the job is gone
            if text is not None:
                warn(text if os.isatty(2) else click.unstyle(text))

    watcher = Watcher(answer)
    for request in map(json.loads, sys.stdin):
        watcher.take(request)
    for run_id in list(watcher.open):  # the job was killed
        watcher.take({"end": run_id, "killed": True})
    # Whoever reads the job's stderr to its end must not wait for a folder that stalls.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    watcher.take({"last": True})
