"""One fault at a random place in a random layout is found, and nothing else is."""

import random
import tempfile
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.layouts import STEPS, Fault, Job
from tracker.logs.folder import DataFolder
from tracker.monitor import Monitor
from tracker.runners.probe import events
from tracker.runners.probe.log import Log

JOBS = st.builds(
    Job,
    dp=st.integers(1, 4),
    tp=st.integers(1, 3),
    pp=st.integers(1, 3),
    declared=st.booleans(),
    seed=st.integers(0, 2**16),
)
KINDS = (
    *("replica_desync", "tied_weight_desync", "overflow_disagreement", "hyperparameter_desync"),
    *("non_finite", "frozen_parameters", "stale_gradients", "duplicate_data"),
)


def assessed(job, fault):
    """The ranks write at uneven paces while a monitor watches; a rebuild must agree with it."""
    chance, size = random.Random(job.seed), len(job.places)
    with tempfile.TemporaryDirectory() as scratch:
        folder = DataFolder(Path(scratch)).new_run()
        supervisor, monitor = (
            Log(folder.path, events.ProcessEvent(role="supervisor")),
            Monitor(folder),
        )
        logs = [
            Log(folder.path, events.ProcessEvent(role="rank", attempt=0, rank=r, world_size=size))
            for r in range(size)
        ]
        unwritten = {rank: job.events(rank, fault) for rank in range(size)}
        while unwritten:
            rank = chance.choice(list(unwritten))
            if event := next(unwritten[rank], None):
                logs[rank].write(event)
            else:
                del unwritten[rank]
                logs[rank].close()
            if chance.random() < 0.5 / size:
                live = monitor.poll()
                assert fault.kind or live.findings == ()
        supervisor.write(events.EndedEvent(code=0))
        supervisor.close()
        live, rebuilt = monitor.poll(), Monitor(folder).poll()
    assert live == rebuilt
    return rebuilt


def expected(job, fault):
    """The step, ranks and parameters that the finding must give; None where any will do."""
    everyone, rank, name = range(len(job.places)), fault.rank, fault.parameter
    holders = tuple(r for r in everyone if name in job.names(r))
    match fault.kind:
        case "replica_desync" | "hyperparameter_desync":
            is_drift = fault.kind == "replica_desync"
            copies = job.copies(rank, name if is_drift else "norm")
            assume(len(copies) > 1)
            ranks = (rank,) if len(copies) > 2 else tuple(copies)
            return fault.step, ranks, (name,) if is_drift else None
        case "tied_weight_desync":
            assume(not name.startswith("block"))
            ends = (r for r in everyone if job.places[r][0] in (0, job.pp - 1))
            return fault.step, tuple(ends), ("embed.weight", "out.weight")
        case "overflow_disagreement":
            assume(len(everyone) > 1)
            return fault.step, (rank,), ()
        case "frozen_parameters":
            assume(name.endswith("up.weight"))
            return 1, holders, (name,)
        case "duplicate_data":
            assume(job.dp > 1)
            return fault.step, tuple(everyone), ()
    return fault.step, (rank,), (name,)


@settings(max_examples=150)
@given(JOBS, st.sampled_from(KINDS), st.data())
def test_one_fault_is_found_and_nothing_else(job, kind, data):
    rank = data.draw(st.integers(0, len(job.places) - 1))
    # Copies that nothing declares are certain only once an update has left them equal.
    step = data.draw(st.integers(2, STEPS - 2))
    fault = Fault(kind, rank, step, data.draw(st.sampled_from(job.names(rank))))
    step, ranks, parameters = expected(job, fault)
    (found,) = assessed(job, fault).findings
    assert (found.kind, found.step, found.ranks) == (kind, step, ranks)
    assert parameters in (None, found.parameters)
    assert found.is_alarm


@settings(max_examples=30)
@given(JOBS)
def test_no_fault_gives_no_finding_and_the_right_layout(job):
    run = assessed(job, Fault())
    axes = [f"{axis}{getattr(job, axis)}" for axis in ("dp", "tp", "pp") if getattr(job, axis) > 1]
    assert run.findings == ()
    has_shards_without_replicas = job.dp == 1 and len(job.places) > 1
    assert len(run.coverage.not_checked) == has_shards_without_replicas
    assert (run.coverage.parameters_compared == run.coverage.parameters) == (job.dp > 1)
    assert run.layout == (" × ".join(axes) or "single")
