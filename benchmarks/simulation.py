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
from typing import Any, Literal, get_args

import click
import numpy as np

from tracker.logs.folder import DataFolder
from tracker.runners.probe import norm_codes
from tracker.runners.probe.checksums import gradient_marks as marks
from tracker.runners.probe.checksums.definition import whole_digest
from tracker.runners.probe.events import (
    BaselineEvent,
    Collective,
    CollectivesEvent,
    EndedEvent,
    Event,
    ExitEvent,
    GroupEvent,
    HeartbeatEvent,
    MemoryEvent,
    MeshAxis,
    MetricsEvent,
    ParameterRow,
    ParametersEvent,
    ProcessEvent,
    RunEvent,
    SettingsEvent,
    StateDigests,
    StepEvent,
)
from tracker.runners.probe.instruments.heartbeat import STEPPING_BEAT_S
from tracker.runners.probe.instruments.replicas import readings
from tracker.runners.probe.instruments.training.sketches import SMALL_MODEL, is_sketched
from tracker.runners.probe.instruments.training.state_sketches import STATE_STEPS
from tracker.runners.probe.log import Log, pack
from tracker.runners.probe.projections.definition import ERROR
from tracker.runners.probe.sketches.definition import RECORD

# As under DDP; as under FSDP; sharded within each host, and replicated between the hosts.
Layout = Literal["replicated", "sharded", "hybrid"]

_RANKS_PER_HOST = 8
_STEPS_WITH_CALLS, _PARAMETERS_A_CALL = 3, 12
_ADAM = ("exp_avg", "exp_avg_sq")
_LAYER = {
    "norm.weight": ("LayerNorm", [4096]),
    "norm.bias": ("LayerNorm", [4096]),
    "up.weight": ("Linear", [16384, 4096]),
    "up.bias": ("Linear", [16384]),
    "down.weight": ("Linear", [4096, 16384]),
    "down.bias": ("Linear", [4096]),
}


@dataclass(frozen=True)
class Drift:
    """From this step on, the last parameter differs on this rank."""

    rank: int
    step: int


class SimulatedRun:
    """One step a second, by a clock that starts `ago` seconds in the past.

    Each record comes at the steps at which the probe writes it for a large model. Rank 0 also logs
    `keys` metrics at every step.
    """

    def __init__(
        self,
        data: DataFolder,
        ranks: int,
        parameters: int = 300,
        *,
        layout: Layout = "replicated",
        keys: int = 0,
        sketches: bool = True,
        name: str = "simulated",
        ago: float = 0.0,
        drift: Drift | None = None,
    ) -> None:
        _allow_open_files()
        self.folder = data.new_run()
        self.steps, self._started, self._drift = 0, time.time() - ago, drift
        self._ranks, self._parameters, self._sketches = ranks, parameters, sketches
        self._shards = {"replicated": 1, "sharded": ranks, "hybrid": _RANKS_PER_HOST}[layout]
        if ranks % self._shards:
            raise ValueError(f"a hybrid layout takes a multiple of {_RANKS_PER_HOST} ranks")
        self._random, self._arrays = random.Random(0), np.random.default_rng(0)
        self._norms = self._arrays.uniform(1, 30, (self._shards, parameters))
        self._keys = [f"group{key // 10}/metric{key % 10}" for key in range(keys)]
        self._memory_due = 1
        each = (
            ["all_reduce"] if self._shards == 1 else ["all_gather", "all_gather", "reduce_scatter"]
        )
        self._operations = each * math.ceil(parameters / _PARAMETERS_A_CALL)
        self.supervisor = Log(self.folder.path, ProcessEvent(role="supervisor", time=self._started))
        self.write(self.supervisor, RunEvent(name=name, tags=["simulated"], config={"lr": 3e-4}))
        self.logs = [self._open(rank) for rank in range(ranks)]
        everyone = GroupEvent(name="0", ranks=list(range(ranks)), description="default_pg")
        for shard in range(self._shards):
            rows = parameter_rows(parameters, layout, shard, self._shards)
            baseline = BaselineEvent(step=0, **self._weights(shard, detailed=True))
            for rank in range(shard, ranks, self._shards):
                log, groups = self.logs[rank], self._groups(layout, rank)
                self.write(log, everyone)
                self.write(log, ParametersEvent(rows=rows, groups=groups, device="cpu"))
                self.write(log, baseline)
                self.write(log, SettingsEvent(optimizer=0, kind="AdamW", groups=[{"eps": 1e-8}]))

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.step()

    def step(self, detailed: bool = True, norms: bool | None = None) -> None:
        """Every rank logs one step; without `detailed`, as on a step that a budget thins.

        Gradient and update norms go with the detail, unless `norms` says otherwise.
        """
        self.steps += 1
        trend = 2 + 8 / math.sqrt(1 + self.steps / 10)
        shared: dict[str, Any] = {"step": self.steps, "job_step": self.steps, "lr": 3e-4}
        shared |= {"batch_number": self.steps, "grad_norm": trend * self._random.uniform(0.2, 0.3)}
        for shard in range(self._shards):
            fields = shared | self._weights(shard, detailed) | self._training(detailed)
            first = self._shard_norms(shard) if (detailed if norms is None else norms) else {}
            for rank in range(shard, self._ranks, self._shards):
                own = self._own(trend) | (first if rank == shard else {})
                if self._drift and rank == self._drift.rank and self.steps >= self._drift.step:
                    own |= self._checksums(self._digests[:-1] + array("Q", [1]), detailed)
                self.write(self.logs[rank], StepEvent(**fields | own))
        self._write_the_rest(trend)

    def finish(self) -> None:
        for log in self.logs:
            self.write(log, ExitEvent(code=0))
            log.close()
        self.write(self.supervisor, EndedEvent(code=0))
        self.supervisor.close()

    def _open(self, rank: int) -> Log:
        node, local_rank = divmod(rank, _RANKS_PER_HOST)
        writer = ProcessEvent(role="rank", attempt=0, rank=rank, world_size=self._ranks)
        writer.host, writer.pid, writer.time = f"node{node:03}", 4000 + local_rank, self._started
        return Log(self.folder.path, writer)

    def write(self, log: Log, event: Event) -> None:
        event.time = round(self._started + self.steps, 4)
        log.write(event)

    def _groups(self, layout: Layout, rank: int) -> list[list[int]]:
        if layout != "hybrid":
            return [list(range(self._ranks))]
        shard = rank % self._shards
        host = range(rank - shard, rank - shard + self._shards)
        return [list(host), list(range(shard, self._ranks, self._shards))]

    def _write_the_rest(self, trend: float) -> None:
        events: list[Event] = []
        if self.steps <= _STEPS_WITH_CALLS:
            events.append(CollectivesEvent(entries=self._calls()))
        if self.steps >= self._memory_due:
            self._memory_due = self.steps + min(max(4, self.steps // 32), 30)
            events.append(MemoryEvent(step=self.steps, host=3 << 30, host_free=100 << 30))
        if self.steps % STEPPING_BEAT_S == 0:
            issued = {"0": len(self._operations) * self.steps}
            events.append(HeartbeatEvent(step=self.steps + 1, progress=self.steps, issued=issued))
        for event in events:
            for log in self.logs:
                self.write(log, event)
        if self._keys:
            values = self._arrays.normal(trend, 0.05, len(self._keys)).tolist()
            logged = MetricsEvent(values=dict(zip(self._keys, values, strict=True)))
            logged.step, logged.train_step, logged.source = self.steps, self.steps, "tracker"
            self.write(self.logs[0], logged)

    def _calls(self) -> list[Collective]:
        call = partial(Collective, step=self.steps, group="0", shape=[1 << 20], dtype="float32")
        first = len(self._operations) * (self.steps - 1) + 1
        numbered = enumerate(self._operations, first)
        return [call(seq=seq, op=op, site="train.py:40") for seq, op in numbered]

    def _is_sketched(self) -> bool:
        return self._sketches and is_sketched(self.steps, SMALL_MODEL + 1)

    def _weights(self, shard: int, detailed: bool) -> dict[str, Any]:
        """What the replicas of a shard record of their weights."""
        self._digests = array("Q", self._random.randbytes(8 * self._parameters))
        fields = self._checksums(self._digests, detailed)
        if detailed:
            self._norms[shard] *= self._arrays.normal(1, 1e-4, self._parameters)
            fields["norms"] = _packed("f", self._norms[shard])
        if self._is_sketched():
            fields["weight_sketches"] = self._sketch()
        return fields

    def _checksums(self, digests: "array[int]", detailed: bool) -> dict[str, Any]:
        return {"digest": whole_digest(digests), "digests": pack(digests) if detailed else None}

    def _training(self, detailed: bool) -> dict[str, Any]:
        """What they record of their gradients and their optimizer's state."""
        fields: dict[str, Any] = {}
        if detailed:
            fields["gradients"] = self._random_packed("H", marks.REAL, 2**16)
        if self._is_sketched():
            fields["gradient_sketches"] = self._sketch()
            if self.steps in STATE_STEPS:
                fields["state_sketches"] = {key: self._sketch() for key in _ADAM}
        if self._ranks > self._shards and self.steps > 1:
            is_full = readings.last_full_reading(self.steps) == self.steps
            if is_full or self.steps <= readings.SAMPLED_STEPS:
                fields["state_sample"] = self._random.getrandbits(31)
            if is_full:
                state = [self._random_packed("I", readings.FINITE, 2**32) for _ in _ADAM]
                keyed = zip(_ADAM, state, strict=True)
                fields["state_digests"] = {0: [StateDigests(key, True, one) for key, one in keyed]}
        return fields

    def _shard_norms(self, shard: int) -> dict[str, Any]:
        """What only the lowest of them records."""

        def codes(share: float) -> str:
            norms = self._norms[shard] * share * self._arrays.uniform(0.9, 1.1, self._parameters)
            return _packed("H", np.log2(norms) * norm_codes.PER_DOUBLING + norm_codes.ONE)

        fields: dict[str, Any] = {"grad_norms": codes(1e-2)}
        every = 8 if self.steps < 256 else 16 if self.steps < 512 else 32
        if self.steps % every == 0 or self._is_sketched():
            fields |= {"update_norms": codes(1e-3), "weight_norms": codes(1), "update_error": ERROR}
        return fields

    def _own(self, trend: float) -> dict[str, Any]:
        """What differs even between replicas."""
        batch = self._random.getrandbits(32)
        waited = 60 + batch % 20
        spent = [4, 310, 646 - waited, 40, waited]
        return {
            "loss": self._random.gauss(trend, 0.05),
            "own_gradient": marks.mark(batch, 1.0),
            "batch": f"{batch:08x}",
            "inputs": f"{batch:08x}",
            "seconds": 1 + batch % 999 / 1e5,
            "spent": [*spent, 990, 2],
            "phases": [1000 * one for one in spent] + [batch % 999] if self.steps > 1 else None,
        }

    def _sketch(self) -> str:
        records = self._arrays.random((self._parameters, RECORD), np.float32)
        records[:, 0] = np.arange(self._parameters)
        return _packed("f", records)

    def _random_packed(self, code: str, low: int, high: int) -> str:
        return _packed(code, self._arrays.integers(low, high, self._parameters))


def _packed(code: str, values: np.ndarray) -> str:
    return pack(array(code, values.astype(code).tobytes()))


def parameter_rows(
    parameters: int, layout: Layout = "replicated", shard: int = 0, shards: int = 1
) -> list[ParameterRow]:
    mesh = [MeshAxis(name="shard", ranks=0, placement="shard:0", data_parallel=True)]
    if layout == "hybrid":
        mesh.insert(0, MeshAxis(name="copy", ranks=1, placement="replicate", data_parallel=True))
    rows = []
    for layer in range(math.ceil(parameters / len(_LAYER))):
        for name, (module, shape) in _LAYER.items():
            row = ParameterRow(
                model="Transformer", name=f"layers.{layer}.{name}", shape=shape, dtype="float32"
            )
            row.module, row.optimizer, row.group = module, 0, 0
            if layout == "replicated":
                row.ddp = 0
            else:
                size = math.ceil(shape[0] / shards)
                start, end = (min(size * edge, shape[0]) for edge in (shard, shard + 1))
                row.shape, row.mesh, row.full_shape = [end - start, *shape[1:]], mesh, shape
                row.offset = [start] + [0] * len(shape[1:])
            rows.append(row)
    return rows[:parameters]


def _allow_open_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@click.command()
@click.option("--ranks", type=click.IntRange(1), default=1024, show_default=True)
@click.option("--parameters", type=click.IntRange(1), default=300, show_default=True)
@click.option("--steps", type=click.IntRange(0), default=60, show_default=True)
@click.option("--layout", type=click.Choice(get_args(Layout)), default="replicated")
@click.option("--keys", type=click.IntRange(0), default=0, help="Metrics logged at each step.")
@click.option("--drift", type=click.IntRange(1), nargs=2, metavar="RANK STEP")
def main(
    ranks: int,
    parameters: int,
    steps: int,
    layout: Layout,
    keys: int,
    drift: tuple[int, int] | None,
) -> None:
    """Write a finished run of simulated ranks into $TRACKER_DIR, and print its id."""
    fault = Drift(*drift) if drift else None
    data = DataFolder.from_environment()
    run = SimulatedRun(data, ranks, parameters, layout=layout, keys=keys, ago=steps, drift=fault)
    run.train(steps)
    run.finish()
    click.echo(run.folder.id)


if __name__ == "__main__":
    main()
