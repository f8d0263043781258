"""A running job that is suspended whenever it is not its turn, its supervisor included."""

import contextlib
import signal
import subprocess
import time
from collections import deque
from typing import Self

import psutil


class Job:
    """A command whose output is read line by line. Nothing of it outlives the `with` block."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        pipe, both = subprocess.PIPE, subprocess.STDOUT
        self._launched = time.perf_counter()
        self._process = subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, stderr=both, text=True
        )
        self._family = [psutil.Process(self._process.pid)]
        self._recent: deque[str] = deque(maxlen=40)
        self._step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()

    def line_with(self, text: str) -> str:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            self._recent.append(line)
            if text in line:
                return line
        raise RuntimeError(f"the job ended before it printed {text!r}:\n{''.join(self._recent)}")

    def tell(self, line: object) -> None:
        print(line, file=self._process.stdin, flush=True)

    def start(self) -> float:
        """The seconds until it prints `step 0`. It runs on, so its first turn must follow."""
        self.line_with("step 0\n")
        return time.perf_counter() - self._launched

    def turn(self, steps: int) -> float:
        """The seconds that each of the next steps takes. The job prints `step N` after each."""
        began = time.perf_counter()
        if not self._step:
            self.find_family()
        self._step += steps
        self._send(signal.SIGCONT)
        self.line_with(f"step {self._step}\n")
        self._send(signal.SIGSTOP)
        return (time.perf_counter() - began) / steps

    def finish(self) -> float:
        """The seconds that it takes to end."""
        began = time.perf_counter()
        self._send(signal.SIGCONT)
        rest, _ = self._process.communicate()
        if self._process.returncode:
            raise RuntimeError(f"the job exited {self._process.returncode}:\n{rest}")
        return time.perf_counter() - began

    def find_family(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._family[1:] = self._family[0].children(recursive=True)

    def kill(self) -> None:
        """SIGKILL to the processes already known, at once, and to any that have come since."""
        self._send(signal.SIGSTOP)
        self.find_family()
        self._send(signal.SIGKILL)
        self._process.wait()

    def _send(self, number: int) -> None:
        for process in reversed(self._family):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
