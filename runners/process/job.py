"""Runs one command to its end, and writes what happens to it in the supervisor's log."""

import contextlib
import os
import queue
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from ..probe import variables
from ..probe.events import EndedEvent, Event, KillEvent, LaunchedEvent, ReapedEvent, SignalEvent
from .process_tree import ExitWatcher, ProcessTree, adopt_orphans, send
from .signals import ENDING, Received, Signals

_TICK_S = 0.5
_QUICK_TICK_S = 0.02
_SCAN_S = 5.0
_SIGNAL_GRACE_S = 5.0  # for processes that are still acting on a signal when the command ends
_GRACE_S = 30.0  # between SIGTERM and SIGKILL: time to save a checkpoint
_HUNG_GRACE_S = 5.0
_REMOTE_TASKS_S = 20.0  # for word of a kill to reach other nodes, and their last logs to leave them
_UNKILLABLE_S = 30.0  # a process stuck in a driver can outlast SIGKILL


class Job:
    """Create it, `wait` and `linger` in the main thread. Any thread may call the other methods."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        record: Callable[[Event], None],
    ) -> None:
        self.killed_for: str | None = None
        self.interrupted_at: float | None = None  # when a signal last asked it to end
        self.has_remote_tasks = False  # whose own supervisors end them after a kill
        self.command, self.environment, self._record = command, environment, record
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._received: list[Received] = []
        self._exits = ExitWatcher()
        self._seen: set[int] = set()
        self._followed: set[int] = set()
        self._codes: dict[int, int] = {}
        self._scanned_at = 0.0
        self._signals = Signals()
        adopt_orphans(True)
        try:
            # Descriptors that the caller left open are meant for the job.
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError:
            self.close()
            raise
        self.pid, self._started_at = self._process.pid, time.monotonic()
        self._signals.job_started()
        self._tree = ProcessTree(self.pid, environment[variables.SWEEP])
        record(LaunchedEvent(pid=self.pid))

    def wait(self) -> int:
        """The command's exit code, -n for signal n, once all that must end with it has ended."""
        while self._process.poll() is None and self.killed_for is None:
            self._poll(_TICK_S)
        if self.killed_for is not None:
            grace = _HUNG_GRACE_S if self.killed_for == "hang" else _GRACE_S
            if self.has_remote_tasks:  # srun answers SIGTERM by killing them outright
                self._wait_for_all(grace + _REMOTE_TASKS_S)
            self._end_all(grace)
        elif self._was_interrupted():
            if self._received[-1].reached_job and any(map(_shares_group, self._scan())):
                was_terminated = self._received[-1].number == signal.SIGTERM
                self._wait_for_all(_GRACE_S if was_terminated else _SIGNAL_GRACE_S)
            self._end_all(_GRACE_S)
        code = self._process.poll()
        return -signal.SIGKILL if code is None else code

    def record_end(self, code: int) -> None:
        """Write `ended`, after the ends of the processes that were followed up to now."""
        self._poll(0)
        self._record(EndedEvent(code=code))

    def linger(self, seconds: float) -> None:
        """Sleep, once the job has ended, and note a signal that asks the supervisor to go."""
        time.sleep(seconds)
        if any(received.number in ENDING for received in self._signals.take()):
            self.interrupted_at = time.monotonic()

    def close(self) -> None:
        adopt_orphans(False)
        self._exits.close()
        self._signals.close()

    def processes(self) -> list[psutil.Process]:
        """The job's processes as of a moment ago."""
        return list(self._tree.members.values())

    def follow(self, pid: int, parent: int | None) -> None:
        """Write `reaped` when this process is gone, provided that it is one of the job's."""
        self._request(lambda: self._follow(pid, parent))

    def kill(self, reason: str) -> None:
        def kill() -> None:
            if self.killed_for is None and self._process.poll() is None:
                self.killed_for = reason
                self._record(KillEvent(reason=reason))

        self._request(kill)

    def send_signal(self, number: int) -> None:
        def send_signal() -> None:
            if self._process.poll() is None:
                self._record(SignalEvent(number=number))
                self._process.send_signal(number)

        self._request(send_signal)

    def _request(self, action: Callable[[], None]) -> None:
        """Have the main thread call it."""
        self._requests.put(action)
        self._signals.wake()

    def _follow(self, pid: int, parent: int | None) -> None:
        if pid in self._followed:
            return
        if pid not in self._tree.members:
            self._scan()
        if pid in self._tree.members:
            self._followed.add(pid)
            self._exits.watch(self._tree.members[pid])
        # A pid from inside a container means nothing here, and its parent is unknown as well.
        elif not self._seen.isdisjoint((pid, parent)) or pid == self.pid:
            self._followed.add(pid)
            self._write_reaped(pid, None)

    def _poll(self, longest: float) -> None:
        """Sleep until something happens, and deal with it."""
        poller = select.poll()
        for handle in (self._signals.fileno(), *self._exits.handles.values()):
            poller.register(handle, select.POLLIN)
        poller.poll(1000 * (min(longest, _QUICK_TICK_S) if self._exits.needs_polling else longest))
        ended = self._exits.take()
        for received in self._signals.take():
            self._forward(received)
        while not self._requests.empty():
            self._requests.get()()
        self._codes |= self._tree.reap_orphans()
        for pid, code in (ended | self._exits.take()).items():
            self._write_reaped(pid, code)
        # Most processes start early, and a scan reads every process of the machine.
        now = time.monotonic()
        if now - self._scanned_at > min(_SCAN_S, (now - self._started_at) / 20):
            self._scan()

    def _forward(self, received: Received) -> None:
        self._record(SignalEvent(number=received.number))
        if received.number not in self._signals.ignored:
            self._received.append(received)
            if received.number in ENDING:
                self.interrupted_at = time.monotonic()
        command = self._tree.members.get(self.pid)
        if not received.reached_job or (command is not None and not _shares_group(command)):
            self._process.send_signal(received.number)

    def _write_reaped(self, pid: int, code: int | None) -> None:
        code = self._process.poll() if pid == self.pid else self._codes.pop(pid, code)
        self._record(ReapedEvent(pid=pid, code=code))

    def _scan(self) -> list[psutil.Process]:
        alive = self._tree.scan()
        self._seen.update(self._tree.members)
        self._scanned_at = time.monotonic()
        return alive

    def _was_interrupted(self) -> bool:
        self._poll(0)  # Ctrl-C can end the command before its own copy has been read
        fatal = (*ENDING, -self._process.returncode)
        return any(received.number in fatal for received in self._received)

    def _wait_for_all(self, longest: float) -> None:
        """Until no process is left, the time is up, or the user presses Ctrl-C once more."""
        deadline, before = time.monotonic() + longest, len(self._received)
        while self._scan() and time.monotonic() < deadline:
            self._poll(_QUICK_TICK_S * 5)
            if any(received.number == signal.SIGINT for received in self._received[before:]):
                return

    def _end_all(self, grace: float) -> None:
        alive = self._scan()
        send(alive, signal.SIGTERM)
        send(alive, signal.SIGCONT)
        self._wait_for_all(grace)
        deadline = time.monotonic() + _UNKILLABLE_S
        while (alive := self._scan()) and time.monotonic() < deadline:
            send(alive, signal.SIGKILL)
            self._poll(_QUICK_TICK_S)


def _shares_group(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return os.getpgid(process.pid) == os.getpgrp()
    return False
