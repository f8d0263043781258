"""Starts and talks to the process that watches runs which have no supervisor.

Detection is kept out of the job's own process, where it would compete for the interpreter, and so
is every write to a data folder that may stall.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from typing import Any

from tracker.runners.probe import variables
from tracker.runners.probe.log import warn
from tracker.runners.process.injection import own_python

_START = "from tracker.launch.watcher import main; main()"
# A job that waits for all of its children must not wait for this one.
_DETACH = ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "sh"]
_WAIT_S = 60.0
_NOT_PASSED_ON = (variables.RECORD, variables.RUN_FOLDER)


class WatcherProcess:
    def __init__(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("there is no Python to start")
        environment = {k: v for k, v in os.environ.items() if k not in _NOT_PASSED_ON}
        (their_in, self._requests), (self._answers, their_out) = os.pipe(), os.pipe()
        try:
            subprocess.run(
                [*_DETACH, *own_python(_START)],
                stdin=their_in,
                stdout=their_out,
                env=environment | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                cwd="/",
                start_new_session=True,  # it outlives Ctrl-C and a launcher's kill
                check=False,
            )
        finally:
            os.close(their_in)
            os.close(their_out)
        self.is_alive = True
        self._open: list[str] = []
        self._answered = threading.Semaphore(0)
        threading.Thread(target=self._listen, name="tracker-findings", daemon=True).start()

    def watch(self, run_id: str, **facts: Any) -> None:
        self._open.append(run_id)
        notify, on = os.environ.get(variables.NOTIFY, ""), os.environ.get(variables.NOTIFY_ON)
        self._ask(watch=run_id, notify=notify, notify_on=on, **facts)

    def end(self, only: str | None) -> None:
        """Returns once the runs' logs are in the data folder and their findings have been shown."""
        for run_id in [one for one in self._open if only in (None, one)]:
            self._open.remove(run_id)
            self._ask(end=run_id)
            if self.is_alive:
                self._answered.acquire(timeout=_WAIT_S)

    def forget(self) -> None:
        """In a forked child, which must not keep the parent's pipe open."""
        self.is_alive, self._open = False, []
        os.close(self._requests)
        os.close(self._answers)

    def _ask(self, **request: Any) -> None:
        if self.is_alive:
            with contextlib.suppress(OSError):
                os.write(self._requests, json.dumps(request).encode() + b"\n")

    def _listen(self) -> None:
        rest = b""
        with contextlib.suppress(OSError, ValueError):
            while news := os.read(self._answers, 1 << 16):
                *lines, rest = (rest + news).split(b"\n")
                for answer in map(json.loads, lines):
                    if answer is None:
                        self._answered.release()
                    else:
                        _show(answer)
        self.is_alive = False
        if self._open:
            warn("the run is no longer watched. Run `tracker sync` and `tracker findings` later.")
        self._answered.release()


def _show(text: str) -> None:
    """In a notebook, under the cell. It bypasses the instrument that records what is printed."""
    import click

    stream = sys.stderr
    with contextlib.suppress(OSError, ValueError, AttributeError):
        text = text if stream.isatty() else click.unstyle(text)
        if stream is sys.__stderr__:
            warn(text)
        else:
            write = getattr(type(stream), "write", lambda _, line: stream.write(line))
            write(stream, f"tracker: {text}\n")
            stream.flush()


_process: WatcherProcess | None = None


def watcher_process() -> WatcherProcess | None:
    """This process's own, started if need be."""
    global _process
    if _process is None or not _process.is_alive:
        try:
            _process = WatcherProcess()
        except OSError as error:
            warn(f"findings cannot be shown here ({error}); `tracker findings latest` has them.")
            return None
    return _process


def end_runs(only: str | None = None) -> None:
    if _process is not None:
        with contextlib.suppress(KeyboardInterrupt):  # the record is complete
            _process.end(only)


def _forked() -> None:
    global _process
    if _process is not None:
        _process.forget()
        _process = None


# Before the probe's own, so that it runs after the probe has written its last event.
atexit.register(end_runs)
os.register_at_fork(after_in_child=_forked)
