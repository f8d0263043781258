"""How a framework's job is run, and what tracker must make of it."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.frameworks.jobs.witness import FAULT_RANK, FAULT_STEP, STEPS

JOBS = Path(__file__).parent / "jobs"
# Reasons that only an adapter's declarations bring about.
REPLICATED, SHARDED = "replicated on its device mesh", "sharded on its device mesh"
FLAT, TIED = "a flat slice, as FSDP1 and ZeRO keep", "one tensor when the model was built"


def marks(case):
    # The first test in an environment also builds it.
    return [pytest.mark.heavy, pytest.mark.timeout(3600)] if case.heavy else []


def torchrun(ranks):
    rendezvous = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    return f"python -m torch.distributed.run {rendezvous} --nproc-per-node={ranks}"


@dataclass(frozen=True)
class Fault:
    """What `--fault NAME` does to the job. None stands for anything."""

    name: str = "drift"
    kind: str = "replica_desync"
    step: int | None = FAULT_STEP
    rank: int | None = FAULT_RANK  # is among those named
    parameter: str | None = None  # is among those named
    code: int | None = 0


@dataclass(frozen=True)
class Case:
    name: str
    job: str  # a script in jobs/, and its arguments
    parameters: tuple[str, ...]  # some of the names that must have checksums
    faults: tuple[Fault, ...]
    environment: str | None = None  # a recipe in tests/environments, or the tests' own
    launcher: str = torchrun(2)  # `{port}` is a free one
    ranks: int = 2
    steps: int = STEPS
    layout: str | None = None  # as `tracker layout` gives it
    reasons: tuple[str, ...] = ()  # some of those that it gives for copies and shards
    metrics: tuple[str, ...] = ()  # keys that the framework logs
    config: dict = field(default_factory=dict)  # part of the run's
    tolerance: float = 1e-5  # relative, between the framework's values and the recorded ones
    variables: dict = field(default_factory=dict)
    heavy: bool = True
