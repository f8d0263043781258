"""Has a process killed with SIGKILL at a chosen point of its work, however busy the machine is."""

import ctypes
import functools
import itertools
import os
import pkgutil
import signal
import struct
import sys
import time
from collections import Counter
from dataclasses import dataclass

PHASES = {
    "launching": "tracker.launch.supervisor._start_job",
    "writing its log": "tracker.runners.probe.durable_log.DurableLog.write",
    "detecting": "tracker.monitor.Monitor.poll",
    "concluding": "tracker.launch.detection.Detection.conclude",
    "compressing": "tracker.logs.compression._compress",
    "importing a file": "tracker.importers.importer.write_run",
    "updating the store": "tracker.store.sync.Sync.run",
    "running revisions": "tracker.store.migration.upgrade",
    "loading rows": "tracker.store.loader.Loader._insert",
    "sealing": "tracker.store.segments.Segments._write",
    "committing": "tracker.store.transaction.Transaction.commit",
    "publishing": "tracker.store.files.StoreFiles.publish",
}
_FILE_OPERATIONS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink"}


def die_after(cpu_seconds):
    """The kernel sends the signal, so it can land anywhere, in native code too."""
    if not cpu_seconds:
        os.kill(os.getpid(), signal.SIGKILL)
    timers, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    event = struct.pack("Pii48x", 0, signal.SIGKILL, 0)
    once = struct.pack("4l", 0, 0, *divmod(int(cpu_seconds * 1e9) + 1, 10**9))
    assert timers.timer_create(time.CLOCK_PROCESS_CPUTIME_ID, event, ctypes.byref(timer)) == 0
    assert timers.timer_settime(timer, 0, once, None) == 0


@dataclass(frozen=True)
class Fuse:
    """Burns from the start of one call of a phase: through operations on files, then CPU time."""

    phase: str
    call: int = 0
    operations: int = 0
    cpu_seconds: float = 0.0

    def lay(self, folder, trail):
        """Operations count within `folder`. The file `trail` gets each phase's start and end."""
        descriptor = os.open(trail, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        calls, operations = itertools.count(), itertools.count(1)

        def hear(event, arguments):
            counts = event in _FILE_OPERATIONS and str(folder) in str(arguments)
            if counts and next(operations) == self.operations:
                die_after(self.cpu_seconds)

        def watched(phase, function):
            @functools.wraps(function)
            def call(*args, **kwargs):
                os.write(descriptor, f"+{phase}\n".encode())
                if phase == self.phase and next(calls) == self.call:
                    sys.addaudithook(hear) if self.operations else die_after(self.cpu_seconds)
                try:
                    return function(*args, **kwargs)
                finally:
                    os.write(descriptor, f"-{phase}\n".encode())

            return call

        for phase, name in PHASES.items():
            holder, _, attribute = name.rpartition(".")
            holder = pkgutil.resolve_name(holder)
            setattr(holder, attribute, watched(phase, getattr(holder, attribute)))


def phases_cut_short(trail):
    marks = Counter(trail.read_text().splitlines())
    return [phase for phase in PHASES if marks[f"+{phase}"] > marks[f"-{phase}"]]
