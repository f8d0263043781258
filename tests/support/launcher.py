"""Records a script on real gloo ranks, standing in for torchrun and the supervisor."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import TCPStore

from tracker.analysis.assessment import Assessment
from tracker.logs.folder import RunFolder
from tracker.logs.reader import all_events
from tracker.monitor import Monitor
from tracker.monitor.attempt_analysis import FAILED
from tracker.runners.probe.events import (
    EndedEvent,
    KillEvent,
    ProcessEvent,
    ReapedEvent,
    RunEvent,
    RunSettings,
)
from tracker.runners.probe.log import Log

ROOT = Path(__file__).parents[2]
LIMIT_S = 600


@dataclass
class Recorded:
    folder: RunFolder
    codes: list[int]
    outputs: list[str]
    live: Assessment  # as concluded while the job ran
    assessment: Assessment  # as concluded afterwards, from the logs alone

    @property
    def alarms(self):
        return [finding for finding in self.assessment.findings if finding.is_alarm]

    def events(self, kind, rank=0):
        """One rank's events of a type; with rank None, those of drivers and the supervisor."""
        logs = [list(all_events(log)) for log in self.folder.logs()]
        own = [events for events in logs if events and events[0].rank == rank]
        return [event for events in own for event in events if kind == event.TYPE]


class Launcher:
    def __init__(self, home=None, preload=()):
        """`home` is an `Environment` that sees the tests' packages, with modules to import once."""
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        environment |= home.variables if home else {}
        self._server = subprocess.Popen(
            [home.python if home else sys.executable, "-m", "tests.support.fork_server", *preload],
            cwd=ROOT,
            env=environment | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._answers = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for line in self._server.stdout:
            self._answers.put(json.loads(line))

    def close(self):
        self._server.stdin.close()
        self._server.wait()

    def record(
        self, data, *command, ranks=0, name="run", env=None, settings=None, until=None, probe=True
    ):
        """Run a script, or `-m` and a module. `ranks=0` is a plain process with no launcher.

        The job is killed as hung once `until(assessment)` holds. Without `until` it must succeed;
        pass `until=lambda run: False` for one that fails by itself.
        """
        folder = data.new_run()
        log = Log(folder.path, ProcessEvent(role="supervisor"))
        command = [str(part) for part in command]
        log.write(RunEvent(name=name, command=command, settings=RunSettings(**settings or {})))
        # As under torchrun, the launcher holds the rendezvous store, so no port can be lost.
        store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        rendezvous = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_USE_AGENT_STORE": str(bool(ranks)),
            "TORCHELASTIC_RESTART_COUNT": "0",
        }
        with tempfile.TemporaryDirectory() as scratch:
            request = {
                "command": command,
                "ranks": ranks,
                "folder": str(folder.path) if probe else None,
                "env": rendezvous | {"TRACKER_DIR": str(data.path)} | (env or {}),
                "cwd": str(data.path.parent),
                "scratch": scratch,
            }
            print(json.dumps(request), file=self._server.stdin, flush=True)
            monitor = Monitor(folder, log)
            codes = self._supervise(self._answers.get(timeout=LIMIT_S), monitor, log, until)
            outputs = [Path(scratch, f"output-{r}.txt").read_text() for r in range(len(codes))]
        log.write(EndedEvent(code=next(filter(None, codes), 0)))
        live = monitor.poll()
        log.close()
        assert until or not any(codes), "\n".join(outputs)
        recorded = Recorded(folder, codes, outputs, live, Monitor(folder).poll())
        assert recorded.assessment.findings == live.findings
        assert not [gap for gap in live.coverage.not_checked if FAILED in gap]
        return recorded

    def _supervise(self, pids, monitor, log, until):
        codes, deadline, killed = {}, time.monotonic() + LIMIT_S, False
        try:
            while len(codes) < len(pids):
                with contextlib.suppress(queue.Empty):
                    pid, code = self._answers.get(timeout=0.2)
                    codes[pid] = code
                    log.write(ReapedEvent(pid=pid, code=code))
                run = monitor.poll()
                assert time.monotonic() < deadline, f"the job did not end: {run.findings}"
                if until and not killed and until(run):
                    killed = True
                    log.write(KillEvent(reason="hang"))
                    self._kill(set(pids) - set(codes))
        finally:
            self._kill(set(pids) - set(codes))
            for _ in range(len(pids) - len(codes)):
                self._answers.get(timeout=LIMIT_S)
        return [codes[pid] for pid in pids]

    def _kill(self, pids):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
