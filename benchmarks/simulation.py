"""Writes the logs of a large data-parallel run with the probe's own writer. Nothing is trained.

python -m benchmarks.simulation --ranks 1024 --steps 60 --drift 37 40
"""

import math
import random
import resource
import time
from array import array
from dataclasses import dataclass
from typing import Any

import click
import numpy as np

from tracker.logs.folder import DataFolder
from tracker.runners.probe import gradient_marks as marks
from tracker.runners.probe.instruments.training.tally import whole_digest
from tracker.runners.probe.instruments.waits.heartbeat import STEPPING_BEAT_S
from tracker.runners.probe.log import Log, pack

_RANKS_PER_HOST = 8
_LAYER = {
    "norm.weight": ("LayerNorm", [768]),
    "norm.bias": ("LayerNorm", [768]),
    "up.weight": ("Linear", [3072, 768]),
    "up.bias": ("Linear", [3072]),
    "down.weight": ("Linear", [768, 3072]),
    "down.bias": ("Linear", [768]),
}


@dataclass(frozen=True)
class Drift:
    """From this step on, the last parameter differs on this rank."""

    rank: int
    step: int


class SimulatedRun:
    """One step a second, by a clock that starts `ago` seconds in the past."""

    def __init__(
        self,
        data: DataFolder,
        ranks: int,
        parameters: int = 300,
        *,
        name: str = "simulated",
        ago: float = 0.0,
        drift: Drift | None = None,
    ) -> None:
        _allow_open_files()
        self.folder = data.new_run()
        self.steps, self._started, self._drift = 0, time.time() - ago, drift
        self._random, self._arrays = random.Random(0), np.random.default_rng(0)
        self._norms = self._arrays.uniform(1, 30, parameters)
        self.supervisor = Log(self.folder.path, "supervisor", time=self._started)
        self._write(self.supervisor, "run", name=name, tags=["simulated"], config={"lr": 3e-4})
        self.logs = [self._open(rank, ranks) for rank in range(ranks)]
        everyone = list(range(ranks))
        table = {"rows": _rows(parameters), "groups": [everyone], "device": "cpu"}
        [weights] = self._weights(detailed=True)
        del weights["gradients"]
        for log in self.logs:
            self._write(log, "group", name="0", ranks=everyone, description="default_pg")
            self._write(log, "parameters", **table)
            self._write(log, "baseline", step=0, constant=[], **weights)
            self._write(log, "settings", optimizer=0, kind="AdamW", groups=[{"eps": 1e-8}])

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.step()

    def step(self, detailed: bool = True) -> None:
        """Every rank logs one step; without `detailed`, as on a step that a budget thins."""
        self.steps += 1
        versions = self._weights(detailed)
        trend = 2 + 8 / math.sqrt(1 + self.steps / 10)
        shared = {
            "step": self.steps,
            "job_step": self.steps,
            "grad_norm": trend * self._random.uniform(0.2, 0.3),
            "lr": 3e-4,
            "batch_number": self.steps,
        }
        for rank, log in enumerate(self.logs):
            loss, batch = self._random.gauss(trend, 0.05), self._random.getrandbits(32)
            weights = versions[-1 if self._drift and rank == self._drift.rank else 0]
            own: dict[str, Any] = {"loss": loss, "own_gradient": marks.mark(batch, 1.0)}
            own |= dict.fromkeys(("batch", "inputs"), f"{batch:08x}")
            waited = 60 + batch % 20
            pace = {
                "seconds": 1 + batch % 999 / 1e5,
                "spent": [4, 310, 646 - waited, 40, waited, 990, 2],
            }
            self._write(log, "step", **shared, **own, **weights, **pace)
            if self.steps % STEPPING_BEAT_S == 0:
                beat = {"step": self.steps + 1, "progress": self.steps}
                self._write(log, "heartbeat", **beat, issued={"0": 12 * self.steps})

    def finish(self) -> None:
        for log in self.logs:
            self._write(log, "exit", code=0)
            log.close()
        self._write(self.supervisor, "ended", code=0)
        self.supervisor.close()

    def _open(self, rank: int, ranks: int) -> Log:
        place = {"host": f"node{rank // _RANKS_PER_HOST:03}", "pid": 4000 + rank % _RANKS_PER_HOST}
        identity = {"attempt": 0, "rank": rank, "world_size": ranks, "time": self._started}
        return Log(self.folder.path, "rank", **place, **identity)

    def _write(self, log: Log, kind: str, /, **fields: Any) -> None:
        log.write(kind, {"time": round(self._started + self.steps, 4), **fields})

    def _weights(self, detailed: bool) -> list[dict[str, str]]:
        """This step's fields on a healthy rank, then on one that has drifted."""
        count = len(self._norms)
        versions = [digests := array("Q", self._random.randbytes(8 * count))]
        if self._drift and self.steps >= self._drift.step:
            versions.append(digests[:-1] + array("Q", [digests[-1] ^ 1]))
        if not detailed:
            return [{"digest": whole_digest(version)} for version in versions]
        self._norms *= self._arrays.normal(1, 1e-4, count)
        gradients = self._arrays.integers(marks.REAL, 2**16, count, dtype=np.uint16)
        rest = {
            "norms": pack(array("f", self._norms.astype(np.float32).tobytes())),
            "gradients": pack(array("H", gradients.tobytes())),
        }
        return [{"digest": whole_digest(v), "digests": pack(v), **rest} for v in versions]


def _rows(parameters: int) -> list[dict[str, Any]]:
    layers = range(math.ceil(parameters / len(_LAYER)))
    shared = {"model": "Transformer", "dtype": "float32", "ddp": 0, "optimizer": 0, "group": 0}
    rows = [
        {"name": f"layers.{layer}.{name}", "module": module, "shape": shape, **shared}
        for layer in layers
        for name, (module, shape) in _LAYER.items()
    ]
    return rows[:parameters]


def _allow_open_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@click.command()
@click.option("--ranks", type=click.IntRange(1), default=1024, show_default=True)
@click.option("--parameters", type=click.IntRange(1), default=300, show_default=True)
@click.option("--steps", type=click.IntRange(0), default=60, show_default=True)
@click.option("--drift", type=click.IntRange(1), nargs=2, metavar="RANK STEP")
def main(ranks: int, parameters: int, steps: int, drift: tuple[int, int] | None) -> None:
    """Write a finished run of simulated ranks into $TRACKER_DIR, and print its id."""
    fault = Drift(*drift) if drift else None
    run = SimulatedRun(DataFolder.from_environment(), ranks, parameters, ago=steps, drift=fault)
    run.train(steps)
    run.finish()
    click.echo(run.folder.id)


if __name__ == "__main__":
    main()
