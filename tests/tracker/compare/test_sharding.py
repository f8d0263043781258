"""Shards that declare nothing are put together, and what is wrong with them is named."""

import pytest

from tracker.compare import Verdict, compare_runs
from tracker.render.comparison import report_text

OUTPUTS = {"TRACKER_MODULE_OUTPUTS": "1"}


@pytest.fixture
def gpt(recorded):
    def compare(arguments, ranks, both="", **env):
        reference = recorded("megatron", both, **env)
        return compare_runs(reference, recorded("megatron", f"{both} {arguments}", ranks, **env))

    return compare


def cause(comparison):
    assert comparison.verdict is Verdict.DIVERGED, report_text(comparison)
    finding = comparison.findings[0]
    return finding.evidence["cause"], finding.step


@pytest.mark.parametrize(
    ("arguments", "ranks", "both"),
    [
        ("--tp 2 --accumulate 2", 4, ""),
        ("--tp 2 --pp 2", 4, ""),
        ("--tp 2 --pp 2", 4, "--bf16"),
        ("--tp 2 --pad", 2, ""),
        ("--tp 2 --apart", 2, ""),
        ("--pp 2", 2, "--cloned"),
    ],
)
def test_correct_hand_written_sharding_matches(gpt, arguments, ranks, both):
    comparison = gpt(arguments, ranks, both)
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)
    assert not comparison.unmatched


def test_two_sharded_runs_are_compared_with_each_other(recorded):
    tensor = recorded("megatron", " --tp 2 --accumulate 2", 4)
    staged = recorded("megatron", " --tp 2 --pp 2", 4)
    apart = recorded("megatron", " --tp 2 --apart", 2)
    for runs in [(tensor, staged), (staged, tensor), (apart, recorded("megatron", ""))]:
        comparison = compare_runs(*runs)
        assert comparison.verdict is Verdict.MATCH, report_text(comparison)


def test_a_renumbered_stage_is_matched_to_the_layers_it_came_from(gpt):
    matches = {(m.reference, m.candidate): m for m in gpt("--tp 2 --pp 2", 4).matches}
    assert matches["2.up.weight", "0.up.weight"].by == "content"
    assert matches["2.up.weight", "0.up.weight"].layout == "2 shards by rows"
    assert ("2.norm1.weight", "0.norm1.weight") in matches


def test_renumbered_stages_that_lost_their_weights_are_matched_by_order(gpt):
    comparison = gpt("--pp 2 --fault rebuilt", 2)
    assert cause(comparison) == ("fresh_weights", 0)
    assert not comparison.unmatched
    assert {"0.weight", "1.up.weight", "2.up.weight"} <= set(comparison.findings[0].parameters)
    assert "2.norm1.weight" not in comparison.findings[0].parameters


@pytest.mark.parametrize(
    ("fault", "expected", "parameters"),
    [
        ("misplaced", "misplaced_shard", ("1.out.weight", "2.out.weight")),
        ("repeated", "missing_shard", ("1.out.weight", "2.out.weight")),
        ("remainder", "missing_shard", ("0.weight",)),
    ],
)
def test_a_shard_that_is_missing_or_misplaced_is_named(gpt, fault, expected, parameters):
    comparison = gpt(f"--tp 2 --fault {fault}", 2)
    assert cause(comparison) == (expected, 0)
    assert comparison.findings[0].parameters == parameters


def test_a_zero_bias_added_twice_shows_in_the_forward_pass_of_step_2(gpt):
    comparison = gpt("--tp 2 --pp 2 --fault bias_twice", 4, **OUTPUTS)
    assert cause(comparison) == ("forward", 2)
    assert comparison.findings[0].evidence["module"] == "1"


def test_a_missing_all_reduce_of_an_input_gradient_is_blamed_on_the_backward_pass(gpt):
    comparison = gpt("--tp 2 --fault no_input_reduce", 2)
    assert cause(comparison) == ("backward", 1)
    assert comparison.findings[0].parameters[0].startswith("3.norm")


def test_replicas_of_a_tied_weight_that_keep_their_own_gradients_are_named(gpt):
    comparison = gpt("--pp 2 --fault untied", 2)
    assert cause(comparison) == ("unreduced_gradients", 1)
    assert comparison.findings[0].parameters[0] == "0.weight"
    assert comparison.findings[0].evidence["reduction"] == "sum"


@pytest.mark.parametrize(
    ("split", "ranks", "ddp"),
    [("row", 1, ""), ("row", 4, "--ddp"), ("column", 1, "--ddp"), ("column", 4, "")],
)
def test_a_1d_parallel_vit_matches(recorded, split, ranks, ddp):
    candidate = recorded("vit_1d", f"--split {split} {ddp}", ranks)
    comparison = compare_runs(recorded("vit_1d"), candidate)
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)


@pytest.mark.parametrize(("split", "layer"), [("row", "blocks.1.proj"), ("column", "blocks.0.fc2")])
def test_an_error_that_passes_a_loose_allclose_is_traced_to_its_layer(recorded, split, layer):
    candidate = recorded("vit_1d", f"--split {split} --ddp --faulty {layer}", 4, **OUTPUTS)
    comparison = compare_runs(recorded("vit_1d", **OUTPUTS), candidate)
    assert cause(comparison) == ("forward", 1)
    assert comparison.findings[0].evidence["module"] == layer
    assert comparison.findings[0].parameters[:2] == (f"{layer}.weight", f"{layer}.bias")


def test_runs_that_only_evaluate_are_compared_by_their_outputs(recorded):
    reference = recorded("vit_1d", "--steps 0", **OUTPUTS)
    right = recorded("vit_1d", "--steps 0 --split row", 2, **OUTPUTS)
    wrong = recorded("vit_1d", "--steps 0 --split row --faulty blocks.0.fc1", 2, **OUTPUTS)
    comparison = compare_runs(reference, right)
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)
    assert compare_runs(reference, wrong).findings[0].evidence["module"] == "blocks.0.fc1"
