"""Optimizer state and buffers, and the healthy differences that resemble faults in them."""

import pytest

from tracker.compare import Quantity, Verdict, compare_runs
from tracker.render.comparison import report_text


@pytest.fixture
def compare(recorded):
    def compare(arguments, ranks=0, both=""):
        candidate = recorded("stateful", f"{both} {arguments}", ranks)
        return compare_runs(recorded("stateful", both), candidate)

    return compare


def only_finding(comparison):
    assert comparison.verdict is Verdict.DIVERGED, report_text(comparison)
    (finding,) = comparison.findings
    return finding


@pytest.mark.parametrize(("arguments", "ranks"), [("own", 0), ("fsdp", 2), ("ddp", 2)])
def test_state_is_compared_under_any_layout_and_split_statistics_are_not(compare, arguments, ranks):
    comparison = compare(arguments, ranks)
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)
    moments = [cell for cell in comparison.distances if cell.quantity is Quantity.MOMENTS]
    assert {cell.step for cell in moments if cell.tolerance} == {1, 3}
    assert max(cell.distance for cell in moments) < 1e-4
    assert any("norm.running_mean" in note for note in comparison.notes) == bool(ranks)


def test_another_convention_for_the_same_updates_is_a_match(compare):
    assert compare("own debiased").verdict is Verdict.MATCH


def test_a_wrong_beta_that_the_settings_do_not_show_is_named(compare, snapshot):
    finding = only_finding(compare("own wrong_beta fsdp", 2, both="bf16"))
    assert (finding.step, finding.evidence["cause"]) == (1, "optimizer_state")
    assert finding.evidence["state"] == {"exp_avg_sq": pytest.approx(10, 0.01)}
    assert f"{finding.summary} {finding.advice}" == snapshot


def test_a_muon_must_orthogonalise_whole_matrices(compare, snapshot):
    gathered = compare("fsdp", 2, "muon")
    assert gathered.verdict is Verdict.MATCH, report_text(gathered)
    finding = only_finding(compare("fsdp per_shard", 2, "muon"))
    assert (finding.step, finding.evidence["cause"]) == (1, "update_per_shard")
    assert all(name.endswith("weight") for name in finding.parameters)
    assert f"{finding.summary} {finding.advice}" == snapshot


@pytest.mark.heavy
def test_in_bfloat16_a_muon_of_shards_is_no_match(compare):
    assert compare("fsdp", 2, "muon bf16").verdict is Verdict.MATCH
    assert compare("fsdp per_shard", 2, "muon bf16").reason == "amplified_rounding"


@pytest.mark.parametrize(
    ("arguments", "ranks", "buffers"),
    [
        ("emptied fsdp", 2, ("frequencies",)),
        ("other_momentum", 0, ("norm.running_mean", "norm.running_var")),
    ],
)
def test_a_buffer_that_differs_is_named(compare, arguments, ranks, buffers, snapshot):
    finding = only_finding(compare(arguments, ranks))
    assert (finding.step, finding.evidence["cause"], finding.parameters) == (1, "buffers", buffers)
    assert f"{finding.summary} {finding.advice}" == snapshot
