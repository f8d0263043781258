"""Jobs under a real `tracker run`, for tests that act on them while they run."""

import contextlib
import signal
import sys
import textwrap
import time

import psutil

from tracker.logs.reader import all_events
from tracker.runners.process.process_tree import is_alive, send
from tracker.runners.process.signals import FORWARDED

LIMIT_S = 300

# What a job's script may use besides its own imports. Files order the job and the test.
PRELUDE = """
import os, signal, subprocess, sys, time

# Under `tracker run`, the probe's declarations.
events = sys.modules.get("_tracker_probe.events")

def announce(name):
    with open(f"{name}.draft", "w") as file:
        file.write(str(os.getpid()))
    os.rename(f"{name}.draft", f"{name}.pid")

def wait_for(name):
    deadline = time.monotonic() + 600
    while not os.path.exists(name):
        assert time.monotonic() < deadline, name
        time.sleep(0.02)

def become_rank(rank=0, world_size=1):
    probe = sys.modules["_tracker_probe.startup"].install(os.environ["TRACKER_RUN_FOLDER"])
    probe.take_rank((rank, world_size))
    return probe
"""


def python_job(folder, source, name="job.py"):
    (folder / name).write_text(PRELUDE + textwrap.dedent(source))
    return [sys.executable, name]


def eventually(condition):
    deadline = time.monotonic() + LIMIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def events(data, kind):
    logs = [log for run in data.runs() for log in run.logs()]
    return [event for log in logs for event in all_events(log) if kind == event.TYPE]


def default_signals():
    """A test runner that was started in the background passes some on as ignored."""
    for number in FORWARDED:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


class Supervised:
    """`tracker run` in a session of its own. Whatever it leaves is ended with the test."""

    def __init__(self, cli, data, *arguments, **options):
        self.folder = cli.cwd
        self._announced = []
        self._output = self.folder / "output.txt"
        with self._output.open("a") as output:
            defaults = {"stdout": output, "stderr": output, "preexec_fn": default_signals}
            self.process = cli.start(
                "run", *arguments, start_new_session=True, **defaults | options
            )
        eventually(lambda: events(data, "launched") or self.process.poll() is not None)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._announced += psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
        send(self._announced, signal.SIGKILL)
        self.process.wait()

    @property
    def output(self):
        return self._output.read_text()

    def announced(self, name):
        """The process that has called `announce(name)`, which must go on living."""
        file = self.folder / f"{name}.pid"
        eventually(lambda: file.exists() or self.process.poll() is not None)
        assert file.exists(), self.output
        self._announced.append(psutil.Process(int(file.read_text())))
        return self._announced[-1]

    def release(self, name="go"):
        (self.folder / name).touch()

    def wait(self):
        return self.process.wait(LIMIT_S)

    def survivors(self):
        return list(filter(is_alive, self._announced))
