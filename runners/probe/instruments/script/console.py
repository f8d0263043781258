"""Records what the process prints, as a terminal would show it.

Only `write` is replaced, on the stream itself. The job keeps the very same object, so `isatty`,
`fileno` and `buffer` are untouched, and a logging handler made earlier is recorded too.
"""

from __future__ import annotations

import contextlib
import functools
import io
import re
import sys
import time
from collections import deque
from typing import Any

from ...core import Instrument, Probe
from ...events import ConsoleEvent
from ...masking import MASK, mask_printed

MAX_LINE = 4096  # characters
_MAX_READ = MAX_LINE + 512  # a secret that the cut would halve is seen whole
MAX_HELD = 500  # lines, until the process has a log
BURST_BYTES = 1 << 20
BYTES_PER_S = 16 << 10
_EVENT_BYTES = 100  # what an event takes besides its lines
_STYLES = r"\x1b\[[0-9;?]*[A-Za-z]"


class LineBuffer:
    """Gathers writes into lines. A carriage return starts a line over, as progress bars expect."""

    def __init__(self) -> None:
        self._open = ""
        self._in_private_key = False

    def add(self, text: str) -> list[str]:
        text = self._open + text
        if "\n" not in text and "\r" not in text:  # `print` writes its newline apart
            self._open = text[:_MAX_READ]
            return []
        *ended, rest = text.split("\n")
        rest = rest[rest.rstrip("\r").rfind("\r") + 1 :]
        self._open = rest.rstrip("\r")[:_MAX_READ] + "\r" * rest.endswith("\r")
        return [self._without_key(_shown(line)) for line in ended]

    def end(self) -> list[str]:
        return self.add("\n") if self._open.strip() else []

    def _without_key(self, line: str) -> str:
        """Only the line that opens a private key tells what the next ones are."""
        if self._in_private_key and re.fullmatch(r"\s*[A-Za-z0-9+/=]*", line):
            return line and MASK
        self._in_private_key = line.endswith("PRIVATE KEY-----") and "-----END" not in line
        return line


def _shown(line: str) -> str:
    line = line.rstrip("\r").rpartition("\r")[2]
    is_long, line = len(line) > MAX_LINE, line[:_MAX_READ]
    if "\x1b" in line:
        line = re.sub(_STYLES, "", line)
    if is_long:
        line = mask_printed(line)[:MAX_LINE] + "…"
    return line if line.isascii() else line.encode(errors="replace").decode()


class RateLimit:
    """Lets a burst of output through, and after that a steady trickle."""

    def __init__(self, now: float) -> None:
        self._bytes = float(BURST_BYTES)
        self._at = now
        self._dropped = 0

    def admit(self, lines: list[str], now: float) -> list[str]:
        self._bytes = min(BURST_BYTES, self._bytes + (now - self._at) * BYTES_PER_S)
        self._at = now
        # Once spent, it saves up: a stretch of lines says more than every hundredth one.
        if self._dropped and self._bytes < BYTES_PER_S:
            self._dropped += len(lines)
            return []
        admitted = self.notice()
        self._bytes -= _EVENT_BYTES
        for index, line in enumerate(lines):
            if self._bytes < 0:
                self._dropped = len(lines) - index
                break
            self._bytes -= len(line) + 3
            admitted.append(line)
        return admitted

    def notice(self) -> list[str]:
        dropped, self._dropped = self._dropped, 0
        return [f"[tracker: too much output; lines not recorded: {dropped}]"] if dropped else []


class _Write(functools.partial):
    def __reduce__(self) -> Any:
        """As the stream's own method: cloudpickle would take the probe along."""
        return getattr, (self.args[0], "write")


class Console(Instrument):
    name = "console"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self.reset()

    def reset(self) -> None:
        self._lines = {"stdout": LineBuffer(), "stderr": LineBuffer()}
        self._held: deque[tuple[str, str]] = deque(maxlen=MAX_HELD)
        self._rate_limit = RateLimit(time.monotonic())
        self._listening = True

    def attach(self) -> None:
        for name in self._lines:
            # A script's own stand-in for a stream passes its text on to the original.
            self._listen(name, getattr(sys, f"__{name}__"))
            if type(getattr(sys, name)).__module__.startswith("ipykernel"):
                self._listen(name, getattr(sys, name))

    def on_rank(self) -> None:
        for descriptor, name in enumerate(self._lines, 1):
            # Scripts open the streams anew to change their encoding or buffering.
            stream = getattr(sys, name)
            with contextlib.suppress(OSError, ValueError):
                is_new = type(stream) is io.TextIOWrapper and "write" not in vars(stream)
                if is_new and stream.fileno() == descriptor:
                    self._listen(name, stream)
        self._release()

    def _listen(self, name: str, stream: Any) -> None:
        if stream is None:
            return
        original, run = stream.write, self.probe.guard.run

        def write(_: Any, text: Any, /) -> Any:
            written = original(text)
            if self._listening:
                run(self.name, self._on_write, name, text)
            return written

        with contextlib.suppress(AttributeError):
            stream.write = _Write(write, stream)

    def _on_write(self, name: str, text: Any) -> None:
        if isinstance(text, str) and (lines := self._lines[name].add(text)):
            # Printing alone opens no log: data workers and launchers print too.
            if self.probe.log.is_open:
                if self._held:
                    self._release()
                self._write(name, self._rate_limit.admit(lines, time.monotonic()))
            else:
                self._held.extend((name, line) for line in lines)

    def _release(self) -> None:
        with contextlib.suppress(IndexError):  # another thread was faster
            while self._held:
                name, line = self._held.popleft()
                self._write(name, [line])

    def _write(self, name: str, lines: list[str]) -> None:
        if lines:
            self.probe.emit(ConsoleEvent(stream=name, train_step=self.probe.completed, lines=lines))

    def on_exit(self) -> None:
        self._listening = False
        if self.probe.log.is_open:
            self._release()
            self._write("stderr", self._rate_limit.notice())
            for name, lines in self._lines.items():
                self._write(name, lines.end())

    def on_fork(self) -> None:
        self.reset()
