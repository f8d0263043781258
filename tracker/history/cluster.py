"""A Spark master and two workers on loopback, to try `tracker sql --spark` on one machine."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from tracker.errors import TrackerError
from tracker.history.spark_session import LOOPBACK, check_installed, failure_reason

WORKERS = 2
_START_SECONDS = 300
_OPTIONS = "-Dspark.master.rest.enabled=false -Dspark.port.maxRetries=0 -XX:TieredStopAtLevel=1"


class Cluster:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, port: int) -> str:
        """Returns the master's URL, once every worker has joined it."""
        self._spawn("master", "master.Master", "--port", str(port))
        url = self._await("master", r"Starting Spark master at (spark://\S+)")[1]
        workers = [f"worker-{number}" for number in range(WORKERS)]
        for name in workers:
            offer = ["--cores", "1", "--memory", "1g", "--work-dir", str(self._folder / name)]
            self._spawn(name, "worker.Worker", *offer, url)
        for name in workers:
            self._await(name, "Successfully registered with master")
        return url

    def check(self) -> None:
        for name, daemon in self._daemons.items():
            if daemon.poll() is not None:
                raise TrackerError(
                    f"Spark's {name} has ended: {failure_reason(self._output(name))}."
                )

    def close(self) -> None:
        for daemon in self._daemons.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(daemon.pid, signal.SIGKILL)  # with a worker's executors
            daemon.wait()

    def _spawn(self, name: str, main: str, *arguments: str) -> None:
        import pyspark

        home = Path(pyspark.__file__).parent
        variables = {
            "SPARK_HOME": str(home),
            "SPARK_CONF_DIR": str(self._folder),  # none: a real cluster's must not apply
            "SPARK_LOCAL_IP": LOOPBACK,
            "SPARK_LOCAL_DIRS": str(self._folder),
            "SPARK_DAEMON_MEMORY": "256m",
            "SPARK_DAEMON_JAVA_OPTS": _OPTIONS,
        }
        command = [str(home / "bin" / "spark-class"), f"org.apache.spark.deploy.{main}"]
        with (self._folder / f"{name}.log").open("wb") as log:
            self._daemons[name] = subprocess.Popen(
                [*command, "--host", LOOPBACK, "--webui-port", "0", *arguments],
                cwd=self._folder,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _await(self, name: str, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + _START_SECONDS
        while not (found := re.search(f"{pattern}.*\n", self._output(name))):
            self.check()
            if time.monotonic() > deadline:
                raise TrackerError(f"Spark's {name} did not start in {_START_SECONDS} s.")
            time.sleep(0.2)
        return found

    def _output(self, name: str) -> str:
        return (self._folder / f"{name}.log").read_text(errors="replace")


@click.command(help=f"{__doc__} It prints the master's URL, and runs until Ctrl-C.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=7077, help="The master's; 0 takes a free one."
)
def main(port: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        check_installed()
        scratch = tempfile.TemporaryDirectory(prefix="tracker-spark-", ignore_cleanup_errors=True)
        cluster = Cluster(Path(scratch.name))
        with contextlib.suppress(KeyboardInterrupt), scratch, contextlib.closing(cluster):
            click.echo(cluster.start(port))
            while True:
                cluster.check()
                time.sleep(1)
    except TrackerError as error:
        click.echo(f"tracker: {error}", err=True)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
