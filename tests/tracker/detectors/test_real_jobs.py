"""Each kind of fault on real ranks, beside the healthy jobs that look most like it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.support.command_line import ROOT

JOBS = Path(__file__).with_name("jobs")
STEM, NORM, HEAD = ((f"{name}.weight", f"{name}.bias") for name in ("stem", "norm", "head"))
ALL = (*STEM, *NORM, *HEAD)


PAGE = " ".join(
    word for page in ROOT.glob("docs/findings/*.md") for word in page.read_text().split()
)
SHOWN = {  # in that page
    *("replicas.rollback_on_rank_zero", "replicas.untied_by_assignment"),
    *("replicas.decay_on_one_rank", "replicas.same_loader_other_dropout"),
    *("updates.overflow_after_the_all_reduce", "updates.gradient_not_finite"),
    *("updates.optimizer_of_a_copy", "updates.one_optimizer_not_cleared"),
    *("checkpoints.resume_without_scheduler", "updates.labels_all_masked"),
    "saves.head_filtered_out",
}


def without_paths(text):
    return re.sub(r"\S*/", "", text)


@pytest.fixture
def run(record):
    def run(job, world_size=2, **options):
        script, function = job.split(".")
        recorded = record(JOBS / f"{script}.py", function, ranks=world_size, **options)
        assert not any("tracker:" in output for output in recorded.outputs), recorded.outputs
        return recorded

    return run


def alarms(recorded):
    """A rank that a busy machine holds back is truly a straggler, and no concern of these tests."""
    return [alarm for alarm in recorded.alarms if alarm.kind != "straggler"]


@dataclass
class Fault:
    job: str
    world_size: int
    kinds: str  # the cause first
    step: int | None
    ranks: tuple[int, ...]
    parameters: tuple[str, ...] | None
    evidence: dict = field(default_factory=dict)  # what tells this cause from the kind's others


DESYNC, OVERFLOW = "replica_desync", "overflow_disagreement"
RESUME = "stale_checkpoint"  # that leaves out a whole part
SETTINGS, FROZEN, STALE = "hyperparameter_desync", "frozen_parameters", "stale_checkpoint"
EMPTY, PARTIAL, TWICE = "empty_loss", "incomplete_checkpoint", "duplicate_data"
SPLIT = ("up.weight", "up.bias", "down.weight")
FAULTS = [
    Fault("replicas.rollback_on_rank_zero", 2, DESYNC, 5, (0,), ALL, {"reason": "outside"}),
    Fault("replicas.seeded_by_rank", 2, DESYNC, 0, (0, 1), (*STEM, *HEAD), {"reason": "start"}),
    Fault("replicas.one_layer_not_averaged", 2, DESYNC, 1, (0, 1), HEAD, {"reason": "gradients"}),
    Fault("replicas.never_averaged", 2, DESYNC, 1, (0, 1), ALL, {"basis": "suspected"}),
    Fault("replicas.layer_outside_ddp", 2, DESYNC, 1, (0, 1), None, {"basis": "suspected"}),
    Fault(
        "replicas.backward_all_reduce_missing", 2, DESYNC, 1, (0, 1), NORM, {"basis": "suspected"}
    ),
    Fault(
        "replicas.dtensor_norm_seeded_by_rank",
        2,
        DESYNC,
        0,
        (0, 1),
        ("0.weight",),
        {"basis": "presumed"},
    ),
    Fault("replicas.hsdp_shard_drifts", 4, DESYNC, 4, (1, 3), STEM[:1], {"reason": "update"}),
    Fault(
        "replicas.untied_by_assignment",
        2,
        "tied_weight_desync",
        1,
        (0, 1),
        ("embed.weight", "out.weight"),
        {"basis": "tied"},
    ),
    Fault("replicas.fsdp_rate_on_one_rank", 3, SETTINGS, 1, (0,), ALL, {"setting": "lr"}),
    Fault(
        "replicas.decay_on_one_rank",
        3,
        f"{SETTINGS} {DESYNC}",
        1,
        (1,),
        ALL,
        {"setting": "weight_decay"},
    ),
    Fault("replicas.same_loader_other_dropout", 2, "duplicate_data", 1, (0, 1), ()),
    Fault("replicas.same_batches_by_hand", 2, "duplicate_data", 1, (0, 1), ()),
    Fault(
        "updates.overflow_after_the_all_reduce",
        3,
        f"{OVERFLOW} {DESYNC}",
        4,
        (2,),
        (),
        {"clean": [0, 1]},
    ),
    Fault("updates.scale_set_by_rank", 3, f"{OVERFLOW} {DESYNC}", 1, (1,), ()),
    Fault(
        "updates.gradient_not_finite", 3, "non_finite", 5, (1,), ALL[::-1], {"source": "gradient"}
    ),
    Fault("updates.scale_collapses", 2, "non_finite", 4, (1,), ALL[::-1]),
    Fault("updates.epsilon_too_small", 0, "non_finite", 1, (0,), None, {"source": "update"}),
    Fault("updates.optimizer_of_a_copy", 2, FROZEN, 1, (0, 1), ALL, {"reason": "orphans"}),
    Fault(
        "updates.second_optimizer_never_steps", 2, FROZEN, 1, (0, 1), HEAD, {"reason": "unstepped"}
    ),
    Fault("updates.updates_below_rounding", 2, FROZEN, 1, (0, 1), None, {"reason": "lost"}),
    Fault("updates.one_optimizer_not_cleared", 2, "stale_gradients", 2, (0, 1), HEAD),
    Fault("updates.shards_not_cleared", 2, "stale_gradients", 2, (0, 1), ALL),
    Fault("updates.cleared_before_the_step", 2, FROZEN, 1, (0, 1), ALL, {"reason": "no_gradients"}),
    Fault("updates.zeroed_before_the_step", 2, FROZEN, 1, (0, 1), ALL, {"reason": "no_gradients"}),
    Fault(
        "updates.head_frozen_with_the_body",
        0,
        FROZEN,
        1,
        (0,),
        (*HEAD, *NORM),
        {"reason": "holds_frozen"},
    ),
    Fault(
        "updates.optimizer_of_an_unused_layer", 0, FROZEN, 1, (0,), None, {"reason": "holds_unused"}
    ),
    Fault("updates.generator_never_steps", 0, FROZEN, 3, (0,), None),
    Fault(
        "updates.layer_never_initialised", 0, "non_finite", 0, (0,), NORM[1:], {"source": "start"}
    ),
    Fault("updates.labels_all_masked", 0, EMPTY, 1, (0,), (), {"loss": "0"}),
    Fault("updates.labels_run_out", 0, EMPTY, 11, (0,), (), {"steps": 25}),
    Fault("updates.mean_over_no_labels", 0, f"{EMPTY} non_finite", 1, (0,), (), {"loss": "nan"}),
    Fault("updates.rewards_all_equal", 2, EMPTY, 1, (0, 1), ()),
    Fault("batches.regression_with_dropout", 2, TWICE, 1, (0, 1), ()),
    Fault("batches.same_completions", 2, TWICE, 1, (0, 1), ()),
    Fault("saves.all_layers_in_a_list", 0, PARTIAL, 8, (0,), None),
    Fault("saves.some_layers_in_a_list", 0, PARTIAL, 8, (0,), None),
    Fault("saves.head_filtered_out", 0, PARTIAL, 4, (0,), HEAD),
    Fault("saves.frozen_later_and_left_out", 0, PARTIAL, 8, (0,), STEM),
    Fault("saves.one_shard_saved", 2, PARTIAL, 8, (0,), SPLIT),
    Fault("saves.dtensors_saved_by_rank_zero", 2, PARTIAL, 8, (0,), ALL),
    Fault("saves.first_stage_saved", 2, PARTIAL, 8, (0,), HEAD),
    Fault("checkpoints.resume_of_the_weights_alone", 0, RESUME, 5, (0,), ()),
    Fault("checkpoints.early_copy_saved", 2, STALE, 8, (0,), ALL),
    Fault("checkpoints.driver_evaluates_its_own", 0, STALE, None, (), ALL),
    Fault("checkpoints.resume_without_optimizer", 2, RESUME, 5, (0, 1), ()),
    Fault("checkpoints.resume_without_scheduler", 2, RESUME, 5, (0, 1), ()),
    Fault("checkpoints.resume_without_scaler", 2, RESUME, 5, (0, 1), ()),
    Fault(
        "checkpoints.resume_with_other_keys", 2, RESUME, 5, (0, 1), ("stem.weight", "head.weight")
    ),
]
HEALTHY = [
    ("replicas.averaged_by_hand", 2, "dp2"),
    ("replicas.ignored_by_ddp", 2, "dp2"),
    ("replicas.experts_from_one_seed", 2, "dp2"),
    ("replicas.experts_behind_all_to_all", 2, "dp2"),
    ("replicas.local_sgd_by_hand", 2, "dp2"),
    ("replicas.federated_rounds", 2, "dp2"),
    ("replicas.local_sgd", 2, "dp2"),
    ("replicas.sweep_over_ranks", 2, "dp2"),
    ("replicas.joined", 2, "dp2"),
    ("replicas.zero_redundancy", 2, "dp2"),
    ("replicas.zero_by_hand", 2, "dp2"),
    ("replicas.split_by_hand", 2, "tp2"),
    ("replicas.split_and_replicated", 4, "dp2 × tp2"),
    ("replicas.dtensor", 2, "tp2"),
    ("replicas.hsdp", 4, "dp4"),
    ("replicas.stages_with_their_own_rates", 2, "pp2"),
    ("replicas.tied", 2, "dp2"),
    ("replicas.untied_on_purpose", 2, "dp2"),
    ("replicas.loader_shuffled_by_rank", 2, "dp2"),
    ("replicas.one_fixed_batch", 2, "dp2"),
    ("replicas.loss_shared_by_all", 2, "dp2"),
    ("updates.overflow_flag_shared", 2, "dp2"),
    ("updates.overflows_handled", 2, "dp2"),
    ("updates.first_scale_far_too_high", 2, "dp2"),
    ("updates.mask_held_as_a_parameter", 2, "dp2"),
    ("updates.frozen_then_unfrozen", 2, "dp2"),
    ("updates.warm_up_and_a_group_at_rate_zero", 2, "dp2"),
    ("updates.master_weights", 2, "dp2"),
    ("updates.master_gradients_overwritten", 2, "dp2"),
    ("updates.head_cleared_before_the_step", 2, "dp2"),
    ("updates.flat_loss_at_first", 2, "dp2"),
    ("updates.teacher_with_gradients", 2, "dp2"),
    ("updates.cleared_through_data", 2, "dp2"),
    ("checkpoints.initial_and_trained_saved", 2, "dp2"),
    ("checkpoints.driver_loads_the_result", 0, "single"),
    ("updates.some_batches_without_labels", 0, "single"),
    ("updates.one_rank_without_labels", 2, "dp2"),
    ("updates.hinge_is_met", 0, "single"),
    ("updates.hinge_is_met_at_once", 0, "single"),
    ("updates.wasserstein_critic", 0, "single"),
    ("batches.own_completions", 2, "dp2"),
    ("batches.own_completions_as_labels", 2, "dp2"),
    ("saves.every_shard_saved", 2, "tp2"),
    ("saves.dtensors_gathered", 2, "dp2"),
    ("saves.every_stage_saved", 2, "pp2"),
    ("saves.exports", 2, "dp2"),
    ("saves.first_stage_of_training_saved_before", 0, "single"),
    ("saves.whole_save_follows", 0, "single"),
    ("saves.one_of_two_models_saved", 0, "single"),
    ("checkpoints.second_stage_at_a_lower_rate", 0, "single"),
    ("checkpoints.second_stage_unfreezes", 0, "single"),
    ("checkpoints.resume", 2, "dp2"),
    ("checkpoints.teacher_loaded", 2, "dp2"),
    ("checkpoints.pretrained_with_a_new_head", 2, "dp2"),
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.job)
def test_a_fault_is_named_with_its_step_ranks_and_parameters(run, snapshot, fault):
    found = alarms(run(fault.job, fault.world_size))
    assert [alarm.kind for alarm in found] == fault.kinds.split(), [f.summary for f in found]
    cause, *effects = found
    assert (cause.step, cause.ranks) == (fault.step, fault.ranks), cause.summary
    assert fault.parameters in (None, cause.parameters)
    assert {key: cause.evidence[key] for key in fault.evidence} == fault.evidence
    assert without_paths(f"{cause.summary}\n{cause.advice}") == snapshot
    assert all(effect.caused_by == cause.id for effect in effects)
    if fault.job in SHOWN:
        assert without_paths(cause.summary) in without_paths(PAGE)


@pytest.mark.parametrize(("job", "world_size", "layout"), HEALTHY, ids=[job for job, *_ in HEALTHY])
def test_a_healthy_look_alike_raises_no_alarm(run, job, world_size, layout):
    recorded = run(job, world_size)
    assert [alarm.summary for alarm in alarms(recorded)] == []
    assert (recorded.assessment.status, recorded.assessment.layout) == ("finished", layout)
    assert recorded.assessment.steps >= 6


def test_a_drift_says_what_came_just_before_and_where_to_resume(run, snapshot):
    (drift,) = alarms(run("replicas.rollback_on_rank_zero"))
    assert drift.evidence["just_before"] == snapshot
    assert drift.evidence["last_checkpoint"].endswith("early.pt")


def test_a_second_rank_that_leaves_is_a_second_finding(run):
    found = alarms(run("replicas.two_ranks_leave_in_turn", 4))
    assert [(alarm.step, alarm.ranks) for alarm in found] == [(3, (1,)), (6, (3,))]


def test_a_drift_resolves_once_the_replicas_agree_again(run):
    (drift,) = alarms(run("replicas.drift_mended_by_broadcast", 3))
    assert (drift.step, drift.ranks, drift.resolved) == (3, (1,), True)


def test_a_loss_that_grew_without_bound_is_not_blamed_on_a_batch(run):
    (found,) = alarms(run("updates.rate_far_too_high", 0))
    assert (found.kind, found.evidence["clue"]) == ("non_finite", "loss_grew")


def test_an_incomplete_save_is_reported_while_the_job_runs(run):
    def is_reported(assessment):
        return any(found.kind == PARTIAL for found in assessment.findings)

    (found,) = alarms(run("saves.head_filtered_out_of_a_long_job", 0, until=is_reported))
    assert found.step == 4


def test_a_loss_spike_names_its_rank_and_is_no_alarm(run, snapshot):
    recorded = run("updates.outlier_batch")
    (spike,) = (found for found in recorded.assessment.findings if found.kind == "loss_spike")
    assert (spike.severity, spike.step, spike.ranks) == ("info", 12, (1,))
    assert (re.sub(r"\d+\.\d+", "X", spike.summary), spike.advice) == snapshot


@pytest.mark.parametrize(
    "settings",
    [{"shards": ["head.*"]}, {"silence": ["head.*"]}, {"silence": ["replica_desync"]}],
    ids=str,
)
def test_a_user_can_say_that_a_difference_is_meant(run, settings):
    assert alarms(run("replicas.one_layer_not_averaged", settings=settings)) == []


def test_a_user_can_say_that_parameters_are_replicas(run):
    (drift,) = alarms(run("replicas.experts_from_one_seed", settings={"copies": ["expert.w*"]}))
    assert (drift.severity, drift.step, drift.parameters) == ("error", 1, ("expert.weight",))


def test_the_layout_says_why_each_parameter_is_a_replica_or_a_shard(run):
    placements = run("replicas.split_and_replicated", 4).assessment.placements
    told = [(row.parameter, row.role, row.reason, row.groups) for row in placements]
    assert ("up.weight", "copy", "declared by DistributedDataParallel", [[0, 2], [1, 3]]) in told
    assert ("norm.weight", "copy", "stayed equal through an update", [[0, 1, 2, 3]]) in told


def test_what_cannot_be_told_apart_is_listed_as_not_checked(run, snapshot):
    (gap,) = run("replicas.experts_from_one_seed").assessment.coverage.not_checked
    assert gap == snapshot
