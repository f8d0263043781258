"""Nodes of one job on this machine: each has its own `tracker run`, data folder and spool."""

import contextlib
import signal
import sys

import psutil
import pytest

from tests.support.command_line import ROOT, CommandLine
from tests.support.supervised import LIMIT_S, default_signals, eventually
from tracker.logs.folder import DataFolder
from tracker.monitor import Monitor
from tracker.runners.process.process_tree import is_alive, send
from tracker.store.example_queries import EXAMPLES

RESUMING = ROOT / "tests/tracker/launch/cluster/jobs/resuming.py"


def agent(position, port, *options):
    """One of the two torchrun agents of a job, with a rank each."""
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--node-rank={position}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", *meeting, *options]


def losses(folder, rank):
    """The job's own record: each step's number and loss, repeated steps included."""
    file = folder / f"losses-{rank}.txt"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [(int(step), float(loss)) for step, loss in map(str.split, lines)]


def recorded_losses(cli, rank):
    query = f"SELECT job_step, loss FROM steps WHERE rank = {rank} ORDER BY attempt, step"
    return [(row["job_step"], pytest.approx(row["loss"])) for row in cli.sql(query)]


def whole_curve(cli):
    """By the query that the docs give."""
    [query] = (sql for title, sql in EXAMPLES.items() if "one curve" in title)
    return [(row["job_step"], row["loss"]) for row in cli.sql(query)]


def only_run(data):
    """The assessment of the one run in a data folder, or None while there is none."""
    folders = [folder for folder in data.runs() if folder.logs()]
    assert len(folders) < 2
    return Monitor(folders[0]).poll() if folders else None


class Machine:
    """Use it in a `with`, which ends whatever it has left."""

    def __init__(self, folder, name, data=None, **variables):
        self.data = DataFolder(data or folder / name)
        self.disk = folder / f"{name}-disk"
        self.disk.mkdir()
        self.cli = CommandLine(self.data)
        self.cli.env |= {"TMPDIR": str(self.disk), **variables}
        self._output = folder / f"{name}.txt"
        self.process = None

    def start(self, *arguments, **variables):
        with self._output.open("w") as output:
            self.process = self.cli.start(
                *("run", *arguments),
                env=variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=default_signals,
            )
        return self

    def wait(self):
        return self.process.wait(LIMIT_S)

    @property
    def output(self):
        return self._output.read_text()

    @property
    def spools(self):
        return list(self.disk.glob("tracker-spool-*"))

    def run(self):
        return only_run(self.data)

    def lose_power(self):
        if self.process is not None and self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                supervisor = psutil.Process(self.process.pid)
                everything = [supervisor, *supervisor.children(recursive=True)]
                send(everything, signal.SIGKILL)
                eventually(lambda: not any(map(is_alive, everything)))
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.lose_power()
