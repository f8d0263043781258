"""Real ranks with no declared replicas: the finding, the layout and the coverage say the same."""

from pathlib import Path

import pytest

from tracker.render import terminal

JOBS = Path(__file__).with_name("jobs")
STEM, NORM, HEAD = ((f"{name}.weight", f"{name}.bias") for name in ("stem", "norm", "head"))


def alarms(recorded):
    return [alarm for alarm in recorded.alarms if alarm.kind != "straggler"]


def roles(recorded):
    return {(row.role, str(row.groups)) for row in recorded.assessment.placements}


@pytest.mark.parametrize(
    ("job", "parameters"),
    [
        ("never_wrapped", (*STEM, *HEAD)),
        ("never_wrapped_with_a_norm_and_a_logged_loss", (*STEM, *HEAD, *NORM)),
        ("never_wrapped_with_a_pretrained_body", (*HEAD, *STEM, *NORM)),
    ],
)
def test_ranks_that_split_the_data_and_share_nothing_else_are_reported(
    record, snapshot, job, parameters
):
    recorded = record(JOBS / "apart.py", job, ranks=2)
    (found,) = alarms(recorded)
    assert (found.kind, found.severity, found.step) == ("replica_desync", "warning", 0)
    assert (found.ranks, found.parameters) == ((0, 1), parameters)
    assert found.evidence["basis"] == "same_model"
    if job == "never_wrapped":
        assert (found.summary, found.advice) == snapshot
    assert roles(recorded) == {("copy", "[[0, 1]]")}
    assert recorded.assessment.coverage.not_checked == []


@pytest.mark.parametrize(
    ("job", "role"),
    [
        ("trials_by_seed", "unknown"),
        ("trials_by_rate", "unknown"),
        ("averaged_now_and_then", "copy"),
        ("tensor_parallel", "shard"),
        ("sharded_by_hand", "shard"),
    ],
)
def test_trials_and_shards_raise_no_alarm_and_are_listed_as_not_checked(
    record, snapshot, job, role
):
    recorded = record(JOBS / "apart.py", job, ranks=2)
    assert alarms(recorded) == []
    assert {name for name, groups in roles(recorded) if groups == "[]"} == {role}
    (gap,) = recorded.assessment.coverage.not_checked
    assert gap == snapshot


@pytest.mark.parametrize(
    ("job", "compared"),
    [("never_averaged", 6), ("one_layer_not_averaged", 6), ("backward_all_reduce_missing", 4)],
)
def test_an_undeclared_replica_that_drifts_is_a_replica_everywhere(record, job, compared):
    recorded = record(JOBS / "replicas.py", job, ranks=2)
    run, (found,) = recorded.assessment, alarms(recorded)
    placed = [(row.role, row.groups) for row in run.placements if row.parameter in found.parameters]
    assert placed == [("copy", [[0, 1]])] * len(found.parameters)
    assert (run.coverage.parameters_compared, run.coverage.steps_compared) == (compared, 8)
    assert not any(name in gap for gap in run.coverage.not_checked for name in found.parameters)
    assert "DDP" not in terminal.finding_text(found)
    assert found.evidence["details"][0].startswith("At step 8 ")


def test_a_drift_is_found_while_the_job_runs_though_one_rank_takes_no_steps(record, tmp_path):
    seen = tmp_path / "seen"

    def release(run):
        if any(finding.kind == "replica_desync" for finding in run.findings):
            seen.touch()

    recorded = record(JOBS / "apart.py", "drift_beside_an_evaluator", seen, ranks=4, until=release)
    (found,) = alarms(recorded)
    assert (found.step, found.ranks, found.parameters) == (4, (1,), ("head.bias",))
    assert recorded.codes == [0] * 4


def test_a_suspected_replica_is_named_by_the_certain_drift_before_it(record):
    job = "one_layer_seeded_by_rank_and_one_not_averaged"
    (found,) = alarms(record(JOBS / "replicas.py", job, ranks=2))
    assert (found.severity, found.step, found.parameters) == ("error", 0, (*STEM, *HEAD))
