"""Catches the signals that reach the supervisor, and tells which the job has not had itself.

The job shares the supervisor's process group, so that the terminal, Ctrl-Z and pipelines treat it
as ever. Ctrl-C, or any signal to the group, then reaches both, and passing it on would double it.
A signal does not say whom else it was sent to; so a witness waits in the same group with these
signals blocked, and what is pending there went to the job too.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any, NamedTuple

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
FORWARDED = (*ENDING, signal.SIGUSR1, signal.SIGUSR2)

_WITNESS = """
import os, signal
while os.read(0, 1):
    os.write(1, bytes([0, *[signal.sigwait([number]) for number in signal.sigpending()]]))
"""
_DELIVERY_S = 0.05  # a scheduler signals the processes of a job one after another
_MAX_ROUNDS = 5
_ANSWER_LIMIT_S = 30


class Received(NamedTuple):
    number: int
    reached_job: bool


class Signals:
    """Create it in the main thread. `fileno` is readable when a signal or `wake` has come."""

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self.ignored = {n for n in FORWARDED if signal.getsignal(n) is signal.SIG_IGN}
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        os.set_blocking(self._wakeup_reader, False)
        os.set_blocking(self._wakeup_writer, False)
        self._previous_wakeup = signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        self._witness: subprocess.Popen[bytes] | None = None
        for number in {*FORWARDED, signal.SIGCHLD} - self.ignored:
            self._catch(number)

    def job_started(self) -> None:
        """Only now: the job inherits what is ignored, as under nohup, and missed what came yet."""
        for number in self.ignored:
            self._catch(number)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
        try:
            with contextlib.suppress(OSError):
                self._witness = subprocess.Popen(
                    [os.path.realpath(sys.executable), "-I", "-S", "-c", _WITNESS],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def fileno(self) -> int:
        return self._wakeup_reader

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wakeup_writer, b"\0")

    def take(self) -> list[Received]:
        numbers: list[int] = []
        witnessed = b""
        # The witness may answer for a signal that came after the last read, so read again.
        for _ in range(_MAX_ROUNDS):
            if not (news := self._read()):
                break
            numbers += news
            time.sleep(_DELIVERY_S)
            witnessed += self._ask_witness()
        return [Received(number, number in witnessed) for number in dict.fromkeys(numbers)]

    def close(self) -> None:
        signal.set_wakeup_fd(self._previous_wakeup)
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._witness is not None:
            with self._witness:
                self._witness.kill()
        os.close(self._wakeup_reader)
        os.close(self._wakeup_writer)

    def _catch(self, number: int) -> None:
        self._previous[number] = signal.signal(number, lambda *_: None)

    def _read(self) -> list[int]:
        try:
            return [number for number in os.read(self._wakeup_reader, 4096) if number in FORWARDED]
        except BlockingIOError:
            return []

    def _ask_witness(self) -> bytes:
        if self._witness is None:
            return b""
        question, answer = self._witness.stdin, self._witness.stdout
        assert question is not None and answer is not None
        with contextlib.suppress(OSError):
            question.write(b"?")
            if select.select([answer], [], [], _ANSWER_LIMIT_S)[0]:
                return answer.read(256)
        return b""
