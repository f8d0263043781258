"""A run that is thinned for its length gets the findings that a whole one would."""

from pathlib import Path

import pytest

from tests.support.writing import WrittenRun
from tracker.monitor import Monitor
from tracker.runners.probe.events import StepEvent

JOB = Path(__file__).with_name("jobs") / "long_runs.py"
DESYNC = "replica_desync"
ALL = tuple(f"{name}.{kind}" for name in ("stem", "norm", "head") for kind in ("weight", "bias"))


@pytest.fixture
def run(record, monkeypatch):
    # How soon the ranks hear of an alarm varies. Never is the latest.
    monkeypatch.setattr(Monitor, "_ask_for_detail", lambda self, run: None)
    return lambda job, ranks, **env: record(JOB, job, ranks=ranks, env=env)


def faults(recorded):
    kinds = ("straggler", "loss_spike")
    return [one for one in recorded.assessment.findings if one.kind not in kinds]


def whole_steps(recorded):
    return [event.step for event in recorded.events("step") if event.digests and event.step > 14]


@pytest.mark.parametrize(
    ("job", "ranks", "step", "culprits", "parameters", "reason"),
    [
        ("gradient_changed", 3, 41, (1,), ("head.bias",), "gradients"),
        ("weight_changed", 3, 41, (1,), ("stem.weight",), "update"),
        ("loaded_on_one_rank", 3, 42, (1,), ALL, "outside"),
        ("hybrid_shard_changed", 4, 41, (1, 3), ("stem.weight",), "update"),
    ],
)
def test_a_drift_has_its_exact_step_its_parameters_and_its_cause(
    run, job, ranks, step, culprits, parameters, reason
):
    recorded = run(job, ranks)
    assert whole_steps(recorded) == [15, 16, 32, 64, 128]
    (found,) = faults(recorded)
    assert (found.kind, found.step, found.ranks) == (DESYNC, step, culprits)
    assert (found.parameters, found.evidence["reason"]) == (parameters, reason)
    assert found.evidence["last_equal_step"] == step - 1
    assert (
        "each parameter from step 16 on, except at as few as one step in 64, since the run is "
        "long. Each step has a digest of all the weights."
    ) in recorded.assessment.coverage.not_checked


def test_a_second_rank_that_drifts_has_its_exact_step_too(run):
    found = faults(run("two_ranks_in_turn", 4))
    assert [(one.kind, one.step, one.ranks) for one in found] == [
        (DESYNC, 41, (1,)),
        (DESYNC, 81, (3,)),
    ]


def test_a_drift_that_is_mended_between_two_whole_steps_is_still_reported(run):
    (found,) = faults(run("mended_by_broadcast", 3))
    assert (found.kind, found.step, found.ranks, found.resolved) == (DESYNC, 41, (1,), True)
    assert found.summary == (
        "The weights on rank 1 diverged from ranks 0, 2 at step 41, and were equal again at step "
        "43. No step in between recorded each parameter."
    )


def test_ranks_that_share_only_some_parameters_are_not_thinned(run):
    recorded = run("tensor_parallel_norm_changed", 2)
    assert whole_steps(recorded) == list(range(15, 131))
    found = faults(recorded)[0]
    assert (found.kind, found.step, found.parameters[0]) == (DESYNC, 41, "norm.weight")


@pytest.mark.parametrize(
    ("job", "kinds"),
    [
        ("gradient_not_finite", ["non_finite"]),
        ("labels_masked", ["empty_loss"]),
        ("stem_cut_off", ["untrained_parameters"]),
        ("stem_learns_at_odd_steps", []),
    ],
)
def test_gradients_that_come_and_go_are_judged_as_in_a_whole_run(run, job, kinds):
    thinned, whole = run(job, 0), run(job, 0, TRACKER_DISK_BUDGET="off")
    assert len(whole_steps(thinned)) < 10 < len(whole_steps(whole))
    assert [(one.kind, one.step) for one in faults(thinned)] == [(kind, 41) for kind in kinds]
    assert faults(thinned) == faults(whole)


@pytest.mark.parametrize("first_to_hear", [[0], [0, 1], [1, 2]])
def test_ranks_that_hear_of_an_alarm_at_different_steps_do_not_move_the_drift(data, first_to_hear):
    run = WrittenRun(data, ranks=4).step(4)
    for step in range(5, 9):
        for rank, log in enumerate(run.ranks):
            fields = run.checksums(step, drifted=rank == 2 and step >= 6)
            is_whole = step == 8 and rank in first_to_hear
            log.write(
                StepEvent(**fields) if is_whole else StepEvent(step=step, digest=fields["digest"])
            )
    monitor, run.steps = Monitor(run.folder), 8
    (early,) = monitor.poll().findings
    assert (early.step, early.ranks, early.awaits_detail) == (6, (2,), True)
    run.step(drifted=[2])
    (found,) = monitor.poll().findings
    assert (found.id, found.step, found.ranks) == (early.id, 6, (2,))
    assert (found.parameters, found.awaits_detail) == (("head.weight",), False)
