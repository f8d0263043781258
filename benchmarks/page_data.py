"""The runs whose pages are timed. With `shrink`, there is that much less of everything."""

from typing import Any

from benchmarks.jobs.peer_stores import KEY_STEPS, SWEEP_STEPS, config_of
from benchmarks.simulation import Drift, SimulatedRun
from tracker.logs.folder import DataFolder
from tracker.runners.probe.events import UpdateEvent

RUNS, KEYS, STEPS = 1_000, 5_000, 1_000_000
MODEL_STEPS, PARAMETERS, RANK_STEPS = 100_000, 3_000, 4_000


def write(data: DataFolder, shrink: int = 1) -> None:
    def record(name: str, steps: int, every: int, ranks: int = 1, **shape: Any) -> SimulatedRun:
        """Per-parameter records are kept on one step in `every`."""
        run = SimulatedRun(data, ranks, name=name, ago=steps + 100, sketches=False, **shape)
        for step in range(1, steps + 1):
            run.step(detailed=step <= 8 or step % every == 0)
        run.finish()
        return run

    for number in range(RUNS // shrink):
        run = record(f"run{number}", SWEEP_STEPS, 1, parameters=2)
        run.folder.edit(UpdateEvent(project="sweep", config=config_of(number)))
    record("keys", KEY_STEPS, 1, parameters=2, keys=KEYS // shrink)
    record("long", STEPS // shrink, 1024, parameters=2)
    record("deep", MODEL_STEPS // shrink, 8, parameters=300)
    record("wide", 200, 1, parameters=PARAMETERS // shrink)
    steps = RANK_STEPS // shrink
    record("ranks", steps, 1, ranks=16, parameters=300, drift=Drift(5, steps * 9 // 10))
