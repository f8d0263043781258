"""Kept stores of many short runs: tracker's, and the peers' with the same values."""

import os
import re
import shutil
from functools import partial
from pathlib import Path

from benchmarks.jobs.histories import CONFIG, logged_values
from benchmarks.simulation import SimulatedRun
from benchmarks.workspace import Workspace, environment, output, script
from tracker.logs.folder import DataFolder
from tracker.runners.probe.events import (
    ConsoleEvent,
    EnvironmentEvent,
    MetricsEvent,
    Package,
    UpdateEvent,
)
from tracker.store import Store

_PACKAGES = [Package(f"package-{number}", f"1.{number}.0", None) for number in range(50)]
_A_DAY = 24 * 3600


def tracker_store(workspace: Workspace, runs: int) -> DataFolder:
    """The caller may add runs. They are removed the next time, which takes less than a copy."""
    data = workspace.stored(f"runs-{runs}", partial(_write_runs, runs=runs))
    store = Store(data)
    for run in store.entries():
        if not re.fullmatch(r"run\d+", run.name):
            shutil.rmtree(data.run(run.id).path)
    store.sync()
    return data


def peer_store(workspace: Workspace, name: str, runs: int) -> Path:
    def fill(folder: Path) -> None:
        command = script("histories", "fill", name, folder, runs)
        output([workspace.peer(), *command], environment(TRACKIO_DIR=folder))

    return workspace.kept(f"runs-{runs}-{name}", fill)


def _write_runs(data: DataFolder, runs: int) -> None:
    """They are named `run0`, `run1` and so on, and ended at least a day ago."""
    for number in range(runs):
        run = short_run(data, f"run{number}", ago=_A_DAY + 60 * (runs - number))
        run.finish()
        for path in (*run.folder.path.iterdir(), run.folder.path):
            os.utime(path, (path.stat().st_mtime - _A_DAY,) * 2)


def short_run(data: DataFolder, name: str, ago: float) -> SimulatedRun:
    """Up to its last step. Besides what the peers get, it has what the probe records."""
    run = SimulatedRun(data, ranks=1, parameters=6, name=name, ago=ago, sketches=False)
    [log] = run.logs
    log.write(UpdateEvent(config=CONFIG))
    log.write(EnvironmentEvent(values={"python": "3.11"}, packages=_PACKAGES))
    for step, values in enumerate(logged_values()):
        run.step()
        log.write(MetricsEvent(step=step, train_step=run.steps, source="tracker", values=values))
    log.write(ConsoleEvent(stream="stdout", train_step=run.steps, lines=["Done."]))
    return run
