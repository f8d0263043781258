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

from tracker.launch.chores import Errand
from tracker.launch.console import Console
from tracker.logs.folder import DataFolder, RunFolder
from tracker.logs.reader import header
from tracker.runners.probe.log import warn
from tracker.runners.probe.variables import SPOKEN_FOR

if TYPE_CHECKING:
    from tracker.monitor import Monitor

_POLL_S = 0.5
_FOR_RANKS_S = 3.0  # the others finish at about the same time as rank 0
_STALLED_S = 3.0


class Copy:
    """Keeps a run's folder up with the spool that one process and its children write in."""

    def __init__(self, data: DataFolder, folder: RunFolder, home: Path, leads: bool) -> None:
        from tracker.launch.cluster.parcels import Tail
        from tracker.launch.cluster.pulses import Pulse, new_key
        from tracker.launch.cluster.spools import Spool
        from tracker.storage import Folder

        pulse = Pulse(new_key(0, follows=False), 0, "")
        self._spool = Spool.label(home, folder.id, Folder(str(data.path)), pulse)
        self._folder, self._tail, self._leads = folder, Tail(self._spool.folder), leads

    def catch_up(self) -> None:
        from tracker.launch.cluster.parcels import Gap, Tail, copy_news

        try:
            copy_news(self._tail, self._folder)
        except Gap:  # a log was deleted there, and the spool still has all of it
            self._tail = Tail(self._spool.folder)
            copy_news(self._tail, self._folder)
        # What rank 0 has said of the run, the other ranks leave alone.
        source, target = (self._spool.folder, self._folder)[:: 1 if self._leads else -1]
        with contextlib.suppress(FileNotFoundError), (target.path / SPOKEN_FOR).open("ab") as file:
            file.write((source.path / SPOKEN_FOR).read_bytes()[file.tell() :])

    def finish(self, job: int) -> bool:
        """Removes the spool, unless a child of the job still writes in it."""
        from tracker.logs.compression import writer_is_gone

        logs = self._spool.folder.logs()
        is_complete = all(header(log).get("pid") == job or writer_is_gone(log) for log in logs)
        self.catch_up()
        if is_complete:
            self._spool.remove()
        return is_complete


class Watched:
    def __init__(self, request: dict[str, Any], console: Console) -> None:
        data = DataFolder(Path(request["data"]))
        self.folder, self._console = data.run(request["watch"]), console
        self._job, self._leads, self._since = request["pid"], request["leads"], request["time"]
        spool = request.get("spool")
        self._copy = Copy(data, self.folder, Path(spool), self._leads) if spool else None
        self._monitor: Monitor | None = None
        self._copying = Errand("copying the logs", self._catch_up, console.warn)
        self._detection = Errand("detection", self._show, console.warn)
        self.has_ended = False

    @property
    def is_done(self) -> bool:
        return self.has_ended and (self._copy is None or self._copying.is_failing)

    def attend(self) -> None:
        self._copying()
        if self._leads and not self.has_ended:
            self._detection()

    def end(self) -> None:
        self.has_ended = True
        self._copying()
        if self._leads:
            self._detection()

    def _catch_up(self) -> None:
        if self._copy is not None and not self.has_ended:
            self._copy.catch_up()
        elif self._copy is not None and self._copy.finish(self._job):
            self._copy = None

    def _show(self) -> None:
        from tracker.monitor import Monitor

        monitor = self._monitor = self._monitor or Monitor(self.folder)
        run, deadline = monitor.poll(), time.monotonic() + _FOR_RANKS_S
        while self.has_ended and run.world_size > 1 and not run.ended_at:
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_S / 5)
            run = monitor.poll()
        # What went wrong before a resume has been told.
        processes = monitor.analysis.processes.values()
        own = {p.attempt for p in processes if p.rank is not None and p.started >= self._since}
        is_resumed = any(p.rank is not None and p.started < self._since for p in processes)
        first = min(own, default=run.attempts if is_resumed else 0)
        news = tuple(finding for finding in run.findings if finding.attempt >= first)
        if not self.has_ended or not run.ended_at:
            self._console.show_news(replace(run, findings=news))
        elif run.updates or news:
            self._console.show_ending(run, news)


class Companion:
    """One thread does all that may wait for the data folder."""

    def __init__(self, answer: Callable[[str | None], None]) -> None:
        self._answer, self._console = answer, Console(write=answer)
        self._requests: queue.SimpleQueue[tuple[dict[str, Any], threading.Event]]
        self._requests = queue.SimpleQueue()
        self._spools: dict[str, tuple[str, str]] = {}  # by run: the spool and the data folder
        self._worker = threading.Thread(target=self._work)
        self._worker.start()

    def take(self, request: dict[str, Any]) -> None:
        done = threading.Event()
        self._requests.put((request, done))
        if "spool" in request:
            self._spools[request["watch"]] = request["spool"], request["data"]
        if "end" in request:
            spool, data = self._spools.pop(request["end"], ("", ""))
            while not done.wait(_POLL_S) and self._worker.is_alive():
                if data and not _answers(data):
                    self._console.warn(
                        f"{data} does not answer. The run's logs wait in {spool}, and are copied "
                        "when it is back."
                    )
                    break
            self._answer(None)

    def _work(self) -> None:
        runs: list[Watched] = []
        is_last = False
        while runs or not is_last:
            try:
                request, done = self._requests.get(timeout=_POLL_S)
            except queue.Empty:
                request, done = {}, threading.Event()
            is_last |= "last" in request
            if "watch" in request:
                runs.append(Watched(request, self._console))
            for run in runs:
                if not run.has_ended and (run.folder.id == request.get("end")):
                    run.end()
                elif self._requests.empty():
                    run.attend()
            done.set()
            runs = [run for run in runs if not run.is_done]


def _answers(folder: str) -> bool:
    """A network file system gives no error: it keeps its caller waiting."""

    def ask() -> None:
        with contextlib.suppress(OSError):
            os.statvfs(folder)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_STALLED_S)
    return not thread.is_alive()


def main() -> None:
    lock = threading.Lock()

    def answer(text: str | None) -> None:
        try:
            with lock, open(1, "w", closefd=False) as pipe:
                print(json.dumps(text), file=pipe)
        except OSError:  # the job is gone
            if text is not None:
                warn(text if os.isatty(2) else click.unstyle(text))

    companion = Companion(answer)
    ids: set[str | None] = set()
    for request in map(json.loads, sys.stdin):
        ids = (ids | {request.get("watch")}) - {request.get("end"), None}
        companion.take(request)
    for run_id in ids:  # the job was killed
        companion.take({"end": run_id})
    # Whoever reads the job's stderr to its end must not wait for a folder that stalls.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    companion.take({"last": True})
