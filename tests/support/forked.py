"""The real `tracker` command, forked from a process that has it loaded, which saves a second."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

from tests.support.command_line import CommandLine
from tests.support.fuses import phases_cut_short
from tracker.cli import main

_LOADED = [
    *("pytest", __name__, "duckdb_engine", "tracker.store.sync", "tracker.store.migration"),
    *(f"tracker.cli.{name}" for name in ("run", "runs", "sql", "importing", "cleanup")),
]
# Starting one process polls the others, and of two threads that poll one, one gets no exit code.
_POLLING = threading.Lock()
# Small runs are then treated as large ones are.
EAGER = {
    "tracker.logs.compression.MIN_BYTES": 0,
    "tracker.launch.background._FIRST_SYNC_S": 0.0,
}


class Forked:
    """In a session of its own. `constants` gives new values to some of tracker's, by full name."""

    def __init__(self, data, *arguments, constants=None, fuse=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_LOADED)
        self._scratch = Path(tempfile.mkdtemp(dir=data.path.parent))
        self._stdout, end = context.Pipe(duplex=False)
        arguments = (data, CommandLine(data).env, arguments, constants or {}, fuse)
        self._process = context.Process(target=_run, args=(*arguments, end, self._scratch))
        with end, _POLLING:
            self._process.start()

    def is_running(self):
        with _POLLING:
            return self._process.is_alive()

    def wait(self):
        """Until it has ended, and every process that it left its stdout to."""
        try:
            with self._stdout, open(self._stdout.fileno(), closefd=False) as stdout:
                self.stdout = stdout.read()
        except BaseException:
            self.end()
            raise
        with _POLLING:
            self._process.join()
        self.code, self.stderr = self._process.exitcode, (self._scratch / "stderr").read_text()
        return self

    def end(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def phases_cut_short(self):
        return phases_cut_short(self._scratch / "trail")


def _run(data, environment, arguments, constants, fuse, stdout, scratch):
    os.setsid()
    os.dup2(stdout.fileno(), 1)
    os.dup2(os.open(scratch / "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    stdout.close()
    os.chdir(data.path.parent)
    os.environ.clear()
    os.environ.update(environment)
    for name, value in constants.items():
        holder, _, attribute = name.rpartition(".")
        assert hasattr(pkgutil.resolve_name(holder), attribute), name
        setattr(pkgutil.resolve_name(holder), attribute, value)
    if fuse:
        fuse.lay(data.path, scratch / "trail")
    sys.argv = ["tracker", *map(str, arguments)]
    main()
