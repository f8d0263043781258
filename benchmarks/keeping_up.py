"""What import and detection cost, on simulated ranks, and how that grows."""

import os
import time

from benchmarks.peak import peak_bytes
from benchmarks.results import Row
from benchmarks.simulation import Drift, SimulatedRun
from benchmarks.timing import in_new_process, interleave, noise, seconds
from benchmarks.workspace import Workspace
from tracker.logs.folder import DataFolder
from tracker.monitor import Monitor
from tracker.store import Store

# As often as `tracker run` looks at the logs and updates the store.
_POLLS_A_STEP, _STEPS_A_SYNC = 4, 5


class Follower:
    """Does what a supervisor does for a run that takes one step a second."""

    def __init__(self, data: DataFolder, run: SimulatedRun) -> None:
        self.run, self._store = run, Store(data)
        self.monitor = Monitor(run.folder, run.supervisor)
        self.first_pass = seconds(self.monitor.poll) + seconds(self._store.sync)

    def follow(self) -> float:
        """The seconds of work for each of the next few steps."""
        spent = 0.0
        for _ in range(_STEPS_A_SYNC):
            self.run.step()
            spent += sum(seconds(self.monitor.poll) for _ in range(_POLLS_A_STEP))
        return (spent + seconds(self._store.sync)) / _STEPS_A_SYNC


def thousand_ranks(workspace: Workspace) -> list[Row]:
    first, each, peak = in_new_process(_follow_a_thousand, workspace.new_data())
    measured = f"{each:.2f} s a step in {peak / 1e9:.2f} GB, after a first pass of {first:.1f} s"
    what = "Import and detection on one core, 1,024 simulated ranks × 300 parameters, not thinned"
    return [Row(what, measured, "", "≤ 1 s a step in ≤ 2 GB", each <= 1 and peak <= 2e9)]


def _follow_a_thousand(data: DataFolder) -> tuple[float, float, int]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    drift = Drift(rank=37, step=28)
    follower = Follower(data, SimulatedRun(data, 1024, drift=drift))
    each = interleave({"step": follower.follow}, rounds=6)["step"]
    found = [(f.kind, f.step, *f.ranks) for f in follower.monitor.poll().findings]
    if found != [("replica_desync", drift.step, drift.rank)]:
        raise RuntimeError(f"the detectors found {found}, and not {drift} alone")
    return follower.first_pass, each, peak_bytes()


def scaling(workspace: Workspace) -> list[Row]:
    def import_time(ranks: int, steps: int) -> float:
        data = workspace.new_data()
        run = SimulatedRun(data, ranks, ago=steps)
        run.train(steps)
        run.finish()
        return seconds(Store(data).sync, time.process_time)

    import_time(2, 2)  # loads the modules
    base, longer, wider, again = map(import_time, (100, 100, 1000, 100), (30, 300, 30, 30))
    beside = f"100 ranks, 30 steps: {(base + again) / 2:.1f} s of CPU, {noise(base, again)}"
    ratios = {"steps": 2 * longer / (base + again), "ranks": 2 * wider / (base + again)}
    return [
        Row(f"Import and detection at ten times the {n}", f"{r:.1f}×", beside, "≤ 12×", r <= 12)
        for n, r in ratios.items()
    ]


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
