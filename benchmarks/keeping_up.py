"""What import and detection cost, on simulated ranks, and how that grows."""

import gc
import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from click.testing import CliRunner

from benchmarks.peak import peak_bytes
from benchmarks.results import Row
from benchmarks.simulation import Drift, Layout, SimulatedRun
from benchmarks.timing import in_new_process, interleave, noise, seconds
from benchmarks.workspace import Workspace
from tracker.cli import cli
from tracker.logs.cache import DecodeCache
from tracker.logs.folder import DataFolder, RunFolder
from tracker.monitor import Assessor, Monitor
from tracker.store import Store

# As `tracker run` does: the pause after a look at the logs, and the steps between store updates.
_PAUSE_S, _STEPS_A_SYNC = 0.25, 5
_RANKS, _PARAMETERS, _STEPS, _LAST_STEPS = 4096, 300, 45, 10

cpu_seconds = partial(seconds, clock=time.process_time)


class Follower:
    """Does what a supervisor does for a run that takes one step a second."""

    def __init__(self, data: DataFolder, run: SimulatedRun) -> None:
        cache = DecodeCache()
        cache.run_ids.add(run.folder.id)
        self.run, self.monitor = run, Monitor(run.folder, run.supervisor, cache)
        self.store = Store(data, cache, Assessor(lambda _: self._assessment))
        self.first_pass = cpu_seconds(self.poll) + cpu_seconds(self.store.sync)

    def poll(self) -> None:
        self._assessment = self.monitor.poll()

    def follow(self) -> float:
        """The seconds of work for each of the next few steps."""
        spent = 0.0
        for _ in range(_STEPS_A_SYNC):
            self.run.step()
            elapsed = 0.0
            while elapsed < 1:
                poll = cpu_seconds(self.poll)
                spent, elapsed = spent + poll, elapsed + poll + _PAUSE_S
        return (spent + cpu_seconds(self.store.sync)) / _STEPS_A_SYNC


def many_ranks(workspace: Workspace) -> list[Row]:
    data = workspace.new_data()
    try:
        first, steps, peak = in_new_process(_follow_shards, data, _RANKS)
    finally:
        shutil.rmtree(data.path)  # 8 GB
    last = steps[-_LAST_STEPS // _STEPS_A_SYNC :]
    steady, whole = sum(last) / len(last), (first + _STEPS_A_SYNC * sum(steps)) / _STEPS
    what = f"Import and detection on one core, {_RANKS:,} sharded ranks × {_PARAMETERS} parameters"
    memory, target = f"{peak / 1e9:.2f} GB", "≤ 1 s a step in ≤ 2 GB"
    return [
        Row(
            f"{what}, not thinned",
            f"{steady:.2f} s a step in {memory}",
            f"steps {_STEPS - _LAST_STEPS + 1} to {_STEPS}",
            target,
            steady <= 1 and peak <= 2e9,
        ),
        Row(
            f"The same over the first {_STEPS} steps, with the first pass and 8 sketched steps",
            f"{whole:.2f} s a step in {memory}",
            f"first pass {first:.1f} s; steps 1 to 5, {steps[0]:.1f} s each",
            target,
            whole <= 1 and peak <= 2e9,
        ),
    ]


def _follow_shards(data: DataFolder, ranks: int) -> tuple[float, list[float], int]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    gc.set_threshold(50_000)  # as the command `tracker` does
    follower = Follower(data, SimulatedRun(data, ranks, _PARAMETERS, layout="sharded"))
    steps = [follower.follow() for _ in range(_STEPS // _STEPS_A_SYNC)]
    peak, run = peak_bytes(), follower.monitor.poll()
    if run.findings or (run.steps, run.coverage.ranks_recorded) != (_STEPS, ranks):
        raise RuntimeError(f"the detectors saw {run.steps} steps, and found {run.findings}")
    query = "SELECT count(*) AS n FROM checksums WHERE parameter = 'layers.0.up.bias'"
    _expect(follower.store, query, ranks * (_STEPS + 1))
    return follower.first_pass, steps, peak


def _expect(store: Store, query: str, count: int) -> None:
    if (rows := store.rows(query)) != [{"n": count}]:
        raise RuntimeError(f"{query} gave {rows}, and not {count}")


def many_keys(workspace: Workspace) -> list[Row]:
    def import_time(keys: int, steps: int) -> float:
        data = workspace.new_data()
        run = SimulatedRun(data, 1, 2, keys=keys, ago=steps)
        run.train(steps)
        run.finish()
        spent = cpu_seconds(Store(data).sync)
        _expect(Store(data), "SELECT count(value) AS n FROM metrics", keys * steps)
        return spent

    import_time(1, 1)  # loads the modules
    base, wide = import_time(500, 200), import_time(5000, 200)
    measured, beside = f"{wide:.2f} s of CPU, {wide / base:.1f}×", f"500 keys: {base:.2f} s"
    return [Row("Import of 200 steps of 5,000 keys", measured, beside, "≤ 12×", wide <= 12 * base)]


class _Size(NamedTuple):
    steps: int = 100
    ranks: int = 16
    parameters: int = 12


def scaling(workspace: Workspace) -> list[Row]:
    """Each command's own time and memory, without the loading of its modules."""
    base = _Size()
    sizes = {name: base._replace(**{name: 10 * getattr(base, name)}) for name in base._fields}
    costs = {
        name: in_new_process(_costs, workspace.new_data().path, size)
        for name, size in ({"base": base} | sizes).items()
    }
    rows = []
    for command, (spent, peak) in costs.pop("base").items():
        times, peaks = zip(*(own[command] for own in costs.values()), strict=True)
        time_ratios, most = [one / spent for one in times], max(peaks) / peak
        rows.append(
            Row(
                f"`tracker {command}` at ten times the steps, ranks and parameters",
                ", ".join(f"{ratio:.1f}×" for ratio in time_ratios) + f"; memory {most:.1f}×",
                f"{base.steps} steps, {base.ranks} ranks, {base.parameters} parameters: "
                f"{spent:.2f} s of CPU",
                "≤ 12×",
                max(*time_ratios, most) <= 12,
            )
        )
    return rows


def _costs(path: Path, size: _Size) -> dict[str, tuple[float, int]]:
    """The seconds of each command, and the peak memory so far."""
    costs = {}
    for name, own in ("modules", _Size(5, 16, 2)), ("measured", size):
        data = DataFolder(path / name)
        for command, run in _commands(data, own).items():
            costs[command] = cpu_seconds(run), peak_bytes()
    return costs


def _commands(data: DataFolder, size: _Size) -> dict[str, Callable[[], None]]:
    def finished(layout: Layout, drift: Drift | None = None) -> RunFolder:
        run = SimulatedRun(
            data, size.ranks, size.parameters, layout=layout, ago=size.steps, drift=drift
        )
        run.train(size.steps)
        run.finish()
        return run.folder

    def command(*arguments: str, shows: str = "") -> None:
        result = CliRunner(env={"TRACKER_DIR": str(data.path)}).invoke(cli, arguments)
        if shows not in result.output or not isinstance(result.exception, SystemExit | None):
            raise RuntimeError(f"tracker {arguments[0]} gave {result.output}") from result.exception

    one, other = finished("hybrid"), finished("hybrid")
    drifted = finished("replicated", Drift(rank=9, step=size.steps - 1))
    return {
        "findings": partial(command, "findings", drifted.id, shows="replica_desync"),
        "rebuild": partial(command, "rebuild"),
        "compare": partial(command, "compare", one.id, other.id, shows="MATCH"),
    }


def late_pass(workspace: Workspace) -> list[Row]:
    def follower(steps: int) -> Follower:
        data = workspace.new_data()
        run = SimulatedRun(data, ranks=2)
        run.train(steps)
        return Follower(data, run)

    ages = {"early": 100, "late": 10_000, "again": 100}
    followers = {name: follower(steps) for name, steps in ages.items()}
    times = interleave({name: f.follow for name, f in followers.items()}, rounds=10)
    early = (times["early"] + times["again"]) / 2
    ratio = times["late"] / early
    beside = f"at step 100: {early * 1e3:.0f} ms a step, {noise(times['early'], times['again'])}"
    return [Row("A live pass at step 10,000", f"{ratio:.2f}×", beside, "≤ 1.2×", ratio <= 1.2)]
