"""Writes the logs of a large data-parallel run with the probe's own writer. Nothing is trained.

python -m benchmarks.simulation --ranks 1024 --steps 60 --drift 37 40
"""

import math
import random
import resource
import time
from array import array
from dataclasses import dataclass
from functools import partial

import click
import numpy as np

from tracker.logs.folder import DataFolder
from tracker.runners.probe.checksums import gradient_marks as marks
from tracker.runners.probe.checksums.definition import whole_digest
from tracker.runners.probe.events import (
    BaselineEvent,
    EndedEvent,
    Event,
    ExitEvent,
    GroupEvent,
    HeartbeatEvent,
    ParameterRow,
    ParametersEvent,
    ProcessEvent,
    RunEvent,
    SettingsEvent,
    StepEvent,
)
from tracker.runners.probe.instruments.heartbeat import STEPPING_BEAT_S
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
        self.supervisor = Log(self.folder.path, ProcessEvent(role="supervisor", time=self._started))
        self._write(self.supervisor, RunEvent(name=name, tags=["simulated"], config={"lr": 3e-4}))
        self.logs = [self._open(rank, ranks) for rank in range(ranks)]
        everyone = list(range(ranks))
        table = ParametersEvent(rows=parameter_rows(parameters), groups=[everyone], device="cpu")
        [start] = self._weights(detailed=True)
        baseline = BaselineEvent(
            step=0, constant=[], digest=start.digest, digests=start.digests, norms=start.norms
        )
        for log in self.logs:
            self._write(log, GroupEvent(name="0", ranks=everyone, description="default_pg"))
            self._write(log, table)
            self._write(log, baseline)
            self._write(log, SettingsEvent(optimizer=0, kind="AdamW", groups=[{"eps": 1e-8}]))

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.step()

    def step(self, detailed: bool = True) -> None:
        """Every rank logs one step; without `detailed`, as on a step that a budget thins."""
        self.steps += 1
        versions = self._weights(detailed)
        trend = 2 + 8 / math.sqrt(1 + self.steps / 10)
        grad_norm = trend * self._random.uniform(0.2, 0.3)
        for rank, log in enumerate(self.logs):
            step = versions[-1 if self._drift and rank == self._drift.rank else 0]
            step.job_step = step.batch_number = self.steps
            step.grad_norm, step.lr = grad_norm, 3e-4
            step.loss, batch = self._random.gauss(trend, 0.05), self._random.getrandbits(32)
            step.own_gradient = marks.mark(batch, 1.0)
            step.batch = step.inputs = f"{batch:08x}"
            waited = 60 + batch % 20
            step.seconds = 1 + batch % 999 / 1e5
            step.spent = [4, 310, 646 - waited, 40, waited, 990, 2]
            self._write(log, step)
            if self.steps % STEPPING_BEAT_S == 0:
                beat = HeartbeatEvent(step=self.steps + 1, progress=self.steps)
                beat.issued = {"0": 12 * self.steps}
                self._write(log, beat)

    def finish(self) -> None:
        for log in self.logs:
            self._write(log, ExitEvent(code=0))
            log.close()
        self._write(self.supervisor, EndedEvent(code=0))
        self.supervisor.close()

    def _open(self, rank: int, ranks: int) -> Log:
        node, local_rank = divmod(rank, _RANKS_PER_HOST)
        writer = ProcessEvent(role="rank", attempt=0, rank=rank, world_size=ranks)
        writer.host, writer.pid, writer.time = f"node{node:03}", 4000 + local_rank, self._started
        return Log(self.folder.path, writer)

    def _write(self, log: Log, event: Event) -> None:
        event.time = round(self._started + self.steps, 4)
        log.write(event)

    def _weights(self, detailed: bool) -> list[StepEvent]:
        """This step's checksums on a healthy rank, then on one that has drifted."""
        count = len(self._norms)
        versions = [digests := array("Q", self._random.randbytes(8 * count))]
        if self._drift and self.steps >= self._drift.step:
            versions.append(digests[:-1] + array("Q", [digests[-1] ^ 1]))
        steps = [StepEvent(step=self.steps, digest=whole_digest(one)) for one in versions]
        if detailed:
            self._norms *= self._arrays.normal(1, 1e-4, count)
            gradients = self._arrays.integers(marks.REAL, 2**16, count, dtype=np.uint16)
            for step, version in zip(steps, versions, strict=True):
                step.digests = pack(version)
                step.norms = pack(array("f", self._norms.astype(np.float32).tobytes()))
                step.gradients = pack(array("H", gradients.tobytes()))
        return steps


def parameter_rows(parameters: int) -> list[ParameterRow]:
    row = partial(ParameterRow, model="Transformer", dtype="float32", ddp=0, optimizer=0, group=0)
    rows = [
        row(name=f"layers.{layer}.{name}", module=module, shape=shape)
        for layer in range(math.ceil(parameters / len(_LAYER)))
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
