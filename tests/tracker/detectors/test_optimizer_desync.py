from pathlib import Path

import pytest

JOB = Path(__file__).with_name("jobs") / "optimizer_state.py"
NAMES = {f"{layer}.{own}" for layer in ("stem", "norm", "head") for own in ("weight", "bias")}


@pytest.fixture
def alarms(record):
    def of(job, ranks=2):
        recorded = record(JOB, job, ranks=ranks)
        assert not [gap for gap in recorded.assessment.coverage.not_checked if "instrument" in gap]
        return [one for one in recorded.alarms if one.kind != "straggler"]

    return of


def test_a_reset_between_full_readings_is_dated_and_explains_the_drift(alarms, snapshot):
    cause, drift = alarms("reset_on_one_rank", ranks=3)
    assert (cause.kind, cause.severity, cause.step) == ("optimizer_desync", "error", 37)
    assert (cause.ranks, set(cause.parameters)) == ((1,), NAMES)
    assert (drift.kind, drift.step, drift.caused_by) == ("replica_desync", 37, cause.id)
    assert (cause.summary, cause.evidence["details"], cause.advice) == snapshot


def test_the_drift_dates_state_that_is_not_read_at_every_step(alarms):
    cause, drift = alarms("one_moment_cleared")
    assert (cause.kind, cause.step, cause.parameters) == ("optimizer_desync", 34, ("stem.weight",))
    assert (drift.kind, drift.step, drift.caused_by) == ("replica_desync", 34, cause.id)


def test_state_that_one_rank_alone_began_with_explains_the_drift(alarms, snapshot):
    cause, drift = alarms("loaded_on_rank_zero")
    assert (cause.kind, cause.step, set(cause.parameters)) == ("optimizer_desync", 0, NAMES)
    assert (drift.kind, drift.caused_by) == ("replica_desync", cause.id)
    assert (cause.summary, cause.advice) == snapshot


def test_one_unequal_gradient_dates_state_that_a_broadcast_hides(alarms, snapshot):
    (found,) = alarms("one_gradient_scaled_and_weights_broadcast")
    assert (found.kind, found.step, found.parameters) == ("optimizer_desync", 34, ("stem.weight",))
    assert found.evidence["keys"] == ["exp_avg", "exp_avg_sq"]
    assert (found.summary, found.advice) == snapshot


def test_a_count_that_is_no_tensor_is_compared(alarms):
    (found,) = alarms("count_rewound")
    assert (found.kind, found.step, found.parameters) == ("optimizer_desync", 5, ("head.weight",))
    assert found.evidence["keys"] == ["step"]


def test_state_that_follows_diverged_weights_is_no_second_alarm(alarms):
    assert [one.kind for one in alarms("weights_drift_and_state_follows")] == ["replica_desync"]


@pytest.mark.parametrize(
    "job", ["local_steps", "zero_redundancy", "sharded_by_hand", "each_updates_its_own_parameters"]
)
def test_state_that_rightly_differs_is_no_alarm(alarms, job):
    assert alarms(job) == []


def test_master_weights_are_named_after_their_parameters(record, snapshot):
    recorded = record(JOB, "masters_differ", ranks=2)
    (found,) = recorded.alarms
    assert (found.kind, found.step, found.parameters) == ("replica_desync", 0, ("head.weight",))
    assert (found.summary, found.advice) == snapshot
    rows = recorded.assessment.placements
    assert [(row.model, row.parameter) for row in rows if row.role == "copy"] == [
        ("Sequential masters", f"{layer}.{own}")
        for own in ("bias", "weight")
        for layer in ("stem", "norm", "head")
    ]


def test_a_flat_master_is_named_after_the_parameters_in_it(alarms):
    (found,) = alarms("flat_master_copied_early")
    assert (found.kind, found.step, set(found.parameters)) == ("replica_desync", 0, NAMES)
    assert found.summary.startswith("The master weights")


def test_ranks_that_split_the_updates_must_broadcast_them(alarms):
    found = next(one for one in alarms("own_parameters_never_broadcast") if "desync" in one.kind)
    assert (found.kind, found.step, set(found.parameters)) == ("replica_desync", 1, NAMES)


@pytest.mark.heavy
def test_the_drift_dates_a_reset_once_the_sample_is_no_longer_read(alarms):
    cause, drift = alarms("reset_late")
    assert (cause.kind, cause.step, drift.caused_by) == ("optimizer_desync", 1030, cause.id)
