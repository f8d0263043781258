"""The real `tracker` command, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from tracker.cli import cli

ROOT = Path(__file__).parents[2]


def torchrun(ranks, *script):
    """A real torchrun on loopback, on a port that it picks itself."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *rendezvous]
    return [*launcher, f"--nproc-per-node={ranks}", *map(str, script)]


class CommandLine:
    def __init__(self, data):
        self.cwd = data.path.parent
        self.env = os.environ | {
            "TRACKER_DIR": str(data.path),
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def start(self, *args, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, "-m", "tracker", *map(str, args)]
        environment = self.env | (env or {})
        return subprocess.Popen(
            command, cwd=self.cwd, env=environment, text=True, **pipes | options
        )

    def __call__(self, *args, code=0, **options):
        """Run to the end, and check the exit code unless `code` is None."""
        with self.start(*args, **options) as process:
            try:
                out, err = process.communicate(timeout=600)
            except BaseException:
                process.terminate()
                raise
        assert code in (None, process.returncode), f"exit {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def here(self, *args, code=0, input=None):
        """In this process, which is several times faster."""
        result = CliRunner().invoke(cli, args, input=input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def sql(self, query):
        return json.loads(self("sql", "--format", "json", query).stdout)
