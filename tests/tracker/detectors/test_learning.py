"""Jobs whose ranks agree and that learn less than they should, beside healthy look-alikes."""

from pathlib import Path

import pytest

from tests.support.command_line import ROOT

JOBS = Path(__file__).with_name("jobs")
PAGE = " ".join((ROOT / "docs/findings/learning.md").read_text().split())
UNTRAINED, RATE, MODE = "untrained_parameters", "zero_learning_rate", "wrong_mode"
ENCODER = ("encoder.0.weight", "encoder.0.bias")
SECOND = ("second.weight", "second.bias")
BODY = ("stem.weight", "stem.bias", "norm.weight", "norm.bias")
FROZEN, WHOLE = "frozen_parameters", (*BODY, "head.weight", "head.bias")

# The job, its ranks (0 for a plain process), and the alarm's kind, step, parameters and reason.
FAULTS = [
    ("gradients.encoder_detached", 0, UNTRAINED, 1, ENCODER, "cut"),
    ("gradients.sharded_encoder_detached_later", 2, UNTRAINED, 15, ENCODER, "cut"),
    ("gradients.encoder_under_no_grad", 0, UNTRAINED, 1, ENCODER, "no_grad"),
    ("gradients.encoder_checkpointed", 0, UNTRAINED, 1, ENCODER, "checkpoint"),
    ("gradients.router_behind_argmax", 2, UNTRAINED, 1, ("router.weight", "router.bias"), "cut"),
    ("gradients.term_added_as_a_number", 0, UNTRAINED, 1, SECOND, "cut"),
    ("gradients.residual_branch_detached", 0, UNTRAINED, 1, SECOND, "cut"),
    ("gradients.ignored_head_with_its_own_rate", 0, UNTRAINED, 1, SECOND, "ignored"),
    ("gradients.both_factors_zero", 0, UNTRAINED, 1, ("layer.down", "layer.up"), "zeros"),
    ("gradients.relu_dies", 0, UNTRAINED, 11, (*BODY, "head.weight"), "zeros"),
    ("gradients.adapter_left_merged", 0, UNTRAINED, 13, ("layer.adapter.weight",), "bypassed"),
    ("gradients.compiled_adapter_merged", 0, UNTRAINED, 1, ("layer.adapter.weight",), "compiled"),
    ("gradients.sharded_rewards_become_equal", 2, "empty_loss", 12, (), None),
    ("schedules.stepped_for_each_micro_batch", 0, RATE, 11, (), None),
    ("schedules.warm_up_never_stepped", 0, RATE, 1, (), None),
    ("schedules.decay_of_epochs_at_each_step", 0, RATE, 16, (), None),
    ("modes.batch_norm_left_out", 0, FROZEN, 1, ("body.1.weight", "body.1.bias"), "unheld"),
    ("modes.never_back_in_train_mode", 0, MODE, 11, (), "trained_in_eval"),
    ("modes.only_the_head_put_back", 0, MODE, 11, (), "trained_in_eval"),
    ("modes.compiled_and_left_in_eval_mode", 0, MODE, 11, (), "trained_in_eval"),
    ("modes.validated_in_train_mode", 2, MODE, 11, (), "validated_in_train"),
    ("modes.validated_in_train_mode_from_the_start", 0, MODE, 16, (), "validated_in_train"),
    ("modes.validated_on_one_batch_and_at_the_end", 0, MODE, 19, (), "validated_in_train"),
]
SHOWN = {  # in the docs
    *("gradients.encoder_detached", "schedules.stepped_for_each_micro_batch"),
    *("modes.only_the_head_put_back", "modes.validated_in_train_mode"),
}
# The job, its ranks, and the kinds that it gets as `info`.
HEALTHY = [
    ("gradients.copied_and_pickled_while_watched", 0, []),
    ("gradients.head_run_only_to_validate", 0, []),
    ("gradients.factor_starts_at_zero", 0, []),
    ("gradients.pooler_runs_unused", 0, [UNTRAINED]),
    ("gradients.spare_head_runs", 2, [UNTRAINED]),
    ("gradients.sharded_spare_head_runs", 2, [UNTRAINED]),
    ("gradients.pretrained_encoder_under_no_grad", 0, [UNTRAINED]),
    ("gradients.trial_of_a_few_passes", 0, []),
    ("gradients.only_measured_beside_an_optimizer", 0, []),
    ("gradients.second_loss_begins_late", 0, []),
    ("gradients.tasks_in_stages", 0, [UNTRAINED]),
    ("gradients.slow_copy_in_the_optimizer", 0, [UNTRAINED]),
    ("gradients.adapted_tower_without_its_inputs", 0, []),
    ("gradients.expert_given_no_rows", 0, []),
    ("gradients.shards_empty_or_zero", 2, []),
    ("gradients.encoder_frozen_later", 0, []),
    ("gradients.one_rank_accumulates_long", 2, []),
    ("schedules.decay_ends_a_little_early", 0, []),
    ("schedules.warm_up_by_epochs", 0, [RATE]),
    ("schedules.optimizer_with_its_own_rate", 0, []),
    ("schedules.one_of_two_optimizers_at_zero", 0, []),
    ("modes.validated_rightly", 2, []),
    ("modes.batch_norm_frozen_late", 0, []),
    ("modes.body_unfrozen_without_batch_norm", 0, [FROZEN]),
    ("modes.body_put_in_eval_mode_late", 0, [MODE]),
    ("modes.nothing_goes_by_the_mode", 0, []),
    ("modes.in_eval_mode_from_the_start", 0, [MODE]),
    ("modes.generation_between_updates", 0, []),
    ("modes.statistics_estimated_anew", 0, []),
    ("modes.pseudo_labels_from_midway", 0, []),
    ("modes.checkpointed_with_uneven_accumulation", 0, []),
    ("modes.rollouts_in_train_mode", 0, [MODE]),
    ("modes.scripted_and_traced_after_eval", 0, []),
    ("modes.compiled_and_run_after_eval", 0, []),
    ("modes.exported_after_eval", 0, []),
    ("modes.samples_of_a_gan", 0, [MODE]),
]


def is_slow(row):
    """Importing FSDP2 or compiling takes seconds."""
    slow = ("compiled_and", "sharded_rewards", "shards_empty", "sharded_spare", "exported")
    return any(name in row[0] for name in slow)


def cases(rows):
    return [pytest.param(row, id=row[0], marks=[pytest.mark.heavy] * is_slow(row)) for row in rows]


@pytest.fixture
def findings(record):
    def findings(job, ranks):
        script, function = job.split(".")
        recorded = record(JOBS / f"{script}.py", function, ranks=ranks)
        assert not any("tracker:" in output for output in recorded.outputs), recorded.outputs
        # A busy machine makes stragglers, and random batches make spikes.
        by_chance = ("straggler", "loss_spike")
        return [found for found in recorded.assessment.findings if found.kind not in by_chance]

    return findings


@pytest.mark.parametrize("fault", cases(row for row in FAULTS if not is_slow(row)))
def test_a_fault_gives_one_alarm_at_its_first_step(findings, snapshot, fault):
    job, ranks, *expected = fault
    found = findings(job, ranks)
    told = [[one.kind, one.step, one.parameters, one.evidence.get("reason")] for one in found]
    assert told == [expected], [one.summary for one in found]
    assert (found[0].severity, found[0].ranks) == ("warning", tuple(range(ranks or 1)))
    assert f"{found[0].summary}\n{found[0].advice}" == snapshot
    assert job not in SHOWN or found[0].summary in PAGE


@pytest.mark.parametrize("fault", cases(row for row in FAULTS if is_slow(row)))
def test_so_does_a_fault_in_a_sharded_or_compiled_model(findings, snapshot, fault):
    test_a_fault_gives_one_alarm_at_its_first_step(findings, snapshot, fault)


@pytest.mark.parametrize("healthy", cases(HEALTHY))
def test_a_healthy_look_alike_is_at_most_an_info(findings, healthy):
    job, ranks, kinds = healthy
    found = findings(job, ranks)
    told = [(one.kind, one.severity) for one in found]
    assert told == [(kind, "info") for kind in kinds], [one.summary for one in found]


def test_a_rank_that_never_steps_is_named_with_its_parameters(findings, snapshot):
    (found,) = findings("gradients.one_rank_never_steps", 2)
    assert (found.kind, found.step, found.ranks) == ("frozen_parameters", 1, (0,))
    assert found.parameters == WHOLE
    assert (found.summary, found.advice) == snapshot
