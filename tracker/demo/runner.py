"""Runs a scenario's jobs as `tracker run` would, and checks tracker's diagnosis."""

import os
import shlex
import signal
import site
import socket
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import click

from tracker.analysis.phrases import listed
from tracker.compare import compare_runs
from tracker.demo.scenarios import CHECKPOINT, Comparison, Job, Scenario
from tracker.errors import TrackerError, UsageError
from tracker.launch.options import Options
from tracker.launch.supervisor import supervise
from tracker.logs.folder import RunFolder
from tracker.render.comparison import report_text

_REQUIRED_PACKAGES = {"torch": "torch", "sklearn": "scikit-learn"}
_INTERRUPTED = {128 + signal.SIGINT, 128 + signal.SIGTERM}


def run_scenario(scenario: Scenario) -> None:
    if missing := [name for module, name in _REQUIRED_PACKAGES.items() if not find_spec(module)]:
        raise UsageError(
            f"the demo needs {listed(missing)}; install with `pip install {' '.join(missing)}`."
        )
    runs: dict[str, RunFolder] = {}
    with tempfile.TemporaryDirectory(prefix="tracker-demo-") as scratch:
        for command in scenario.commands:
            if isinstance(command, Job):
                runs[command.name] = _train(command, Path(scratch))
            else:
                _compare(command, runs)


def trainer_arguments(job: Job, scratch: Path) -> list[str]:
    words = [str(scratch / word) if word == CHECKPOINT else word for word in job.arguments.split()]
    return ["-m", "tracker.runners.reference", *words]


def _train(job: Job, scratch: Path) -> RunFolder:
    flags = ["--on-hang", "kill"] * job.hangs + ["--module-outputs"] * job.module_outputs
    launcher = ["torchrun", "--nproc-per-node", str(job.ranks)] if job.ranks else ["python"]
    trainer = trainer_arguments(job, scratch)
    _announce(job.description, ["run", "--name", job.name, *flags, "--", *launcher, *trainer])
    options = Options(
        name=job.name,
        project="demo",
        on_hang="kill" if job.hangs else "report",
        module_outputs=job.module_outputs,
        environment=_environment(),
    )
    # This Python's own torchrun, which need not be on the PATH.
    torchrun = ["-m", "torch.distributed.run", *launcher[1:]] if job.ranks else []
    outcome = supervise([sys.executable, *torchrun, *trainer], options)
    run = outcome.assessment
    if outcome.exit_code in _INTERRUPTED or (run and run.status == "killed"):
        raise SystemExit(outcome.exit_code)
    if outcome.exit_code and not (job.hangs or job.finding == "crash"):
        raise TrackerError(f"the demo's job {job.name} failed, with exit code {outcome.exit_code}.")
    alarms = [finding.kind for finding in run.findings if finding.is_alarm] if run else []
    if job.finding and job.finding not in alarms:
        raise TrackerError(f"expected a {job.finding} finding in {job.name}, but there is none.")
    return outcome.folder


def _compare(command: Comparison, runs: dict[str, RunFolder]) -> None:
    _announce("Do the two compute the same?", ["compare", command.reference, command.candidate])
    comparison = compare_runs(runs[command.reference], runs[command.candidate])
    click.echo(report_text(comparison))
    if comparison.verdict != command.verdict:
        raise TrackerError(f"the verdict should have been {command.verdict}.")


def _announce(description: str, arguments: list[str]) -> None:
    click.secho(f"\n{description}", bold=True)
    click.secho(f"$ tracker {shlex.join(arguments)}", dim=True)


def _environment() -> dict[str, str]:
    variables = {
        "OMP_NUM_THREADS": "1",
        "PYTHONSAFEPATH": "1",  # the working directory may hold a tracker.py
        # torchrun's options: a free port, and no need for this host's name to resolve.
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ENDPOINT": "127.0.0.1:0",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            variables["GLOO_SOCKET_IFNAME"] = interface
    home = str(Path(__file__).parents[2])
    if home not in site.getsitepackages():  # a checkout, which may not be installed
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [home, os.getenv("PYTHONPATH")]))
    return variables
