"""A real Slurm with two nodes, for heavy tests. It needs root, and Debian's packages below.

It lives in a network namespace that has only loopback, because srun listens on every address.
Each node has a host name and a temporary folder of its own.
"""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess

import psutil
import pytest

from tests.support.supervised import LIMIT_S, default_signals, eventually
from tracker.runners.process.process_tree import send

NODES = ("node1", "node2")
_PACKAGES = "slurmctld slurmd slurm-client munge iproute2"
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
TaskProlog={home}/prolog.sh
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
MpiDefault=none
MailProg=/bin/true
NodeName=node1 NodeAddr=127.0.0.1 Port=6821 CPUs=4
NodeName=node2 NodeAddr=127.0.0.1 Port=6822 CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    """Use it in a `with`."""

    def __init__(self, home):
        if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))):
            pytest.skip(f"Slurm needs root, and `apt-get install {_PACKAGES}`.")
        self.home, self._daemons = home, []
        self.variables = {"SLURM_CONF": str(home / "slurm.conf")}
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(_CONFIG.format(home=home, host=host))
        (home / "munge.key").write_bytes(secrets.token_bytes(64))
        prolog = home / "prolog.sh"
        prolog.write_text(f"#!/bin/sh\necho export TMPDIR={home}/$SLURMD_NODENAME-disk\n")
        prolog.chmod(0o755)
        for name in ("state", *NODES, *(f"{node}-disk" for node in NODES)):
            (home / name).mkdir()

    @property
    def spools(self):
        return list(self.home.glob("*-disk/tracker-spool-*"))

    def __call__(self, *command, cli=None, code=0):
        """Run a command on the login node, in the folder and the environment of `cli`."""
        done = subprocess.run(
            [*self._inside, *map(str, command)],
            cwd=cli.cwd if cli else self.home,
            env=(cli.env if cli else os.environ) | self.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=LIMIT_S,
            preexec_fn=default_signals,
        )
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done

    def state(self, job):
        return self("squeue", "-h", "--states=all", "--format=%T", f"--jobs={job}").stdout.strip()

    def requeue(self, job):
        self("scontrol", "requeue", job)
        eventually(lambda: self.state(job) == "PENDING")
        self("scontrol", "update", f"JobId={job}", "StartTime=now")

    def _start(self, *command):
        with (self.home / "output.txt").open("a") as output:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            environment = os.environ | self.variables
            self._daemons.append(
                subprocess.Popen(command, cwd=self.home, env=environment, **options)
            )

    def _once(self, condition):
        def holds():
            is_up = all(daemon.poll() is None for daemon in self._daemons)
            assert is_up, (self.home / "output.txt").read_text()[-3000:]
            return condition()

        eventually(holds)

    def _boot(self):
        files = [f"--{name}-file={self.home}/munge.{name}" for name in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={self.home}/munge.socket", *files]
        # With 127.0.0.1 alone, getaddrinfo tells Slurm that the machine has no IPv4.
        network = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
        self._start("unshare", "--net", "sh", "-c", network, "-", *munged)
        self._once((self.home / "munge.socket").exists)
        self._inside = ["nsenter", f"--target={self._daemons[0].pid}", "--net"]
        self._start(*self._inside, "slurmctld", "-D")
        for node in NODES:
            script = f"hostname {node} && exec slurmd -D -N {node}"
            self._start(*self._inside, "unshare", "--uts", "sh", "-c", script)
        self._once(lambda: self("sinfo", "-hN", "-o%t", code=None).stdout.split() == ["idle"] * 2)

    def __enter__(self):
        try:
            self._boot()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        """slurmd detaches each step, so those are found by this cluster's own config file."""
        started = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SLURM_CONF") == self.variables["SLURM_CONF"]:
                    started.append(process)
        send(started, signal.SIGKILL)
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
