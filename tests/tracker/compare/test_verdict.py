"""What is a match, what is a divergence and of which kind, and what cannot be told."""

import shutil

import pytest

from tracker.compare import Quantity, Verdict, compare_runs
from tracker.compare.report import report_text
from tracker.errors import UsageError


@pytest.fixture
def compare(recorded):
    def compare(arguments, ranks=0, both="", env=None, **options):
        reference = recorded("classifier", both, **env or {})
        candidate = recorded("classifier", f"{both} {arguments}", ranks, **env or {})
        return compare_runs(reference, candidate, **options)

    return compare


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [
        ("ddp --accumulate 2 --scale 1024", 2),
        ("ddp compressed", 2),
        ("fsdp1", 2),
        ("fsdp1 named", 2),
        ("summed --accumulate 4 --lr 0.025", 0),
        ("bf16", 0),
        ("fsdp2", 2),
        ("renamed", 0),
    ],
)
def test_runs_that_train_alike_match(compare, arguments, ranks):
    comparison = compare(arguments, ranks)
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)
    assert not comparison.findings
    assert not any(cell.exceeds for cell in comparison.distances)


@pytest.mark.parametrize(
    ("arguments", "ranks", "both", "cause", "step", "words"),
    [
        ("--seed 1", 0, "", "fresh_weights", 0, "freshly initialised"),
        ("summed --accumulate 4", 0, "", "gradient_scale", 1, "4 is the number of backward"),
        ("summed --accumulate 2", 0, "--clip 0.01", "gradient_scale", 1, "before they are clipped"),
        ("peeks --error 0.001", 0, "", "gradient_scale", 1, "body.weight are 1.001 times"),
        ("--error 0.001 --accumulate 2", 0, "relu", "gradient_scale", 1, "body.weight"),
        ("--error 0.01 --from 3", 0, "", "gradient_scale", 3, "body.weight"),
        ("--error nan", 0, "", "non_finite", 1, "body.weight"),
        ("fsdp2 own_norm", 2, "--clip 0.01", "gradient_scale", 1, "norm of its own part"),
        ("fsdp2 own_total_norm", 2, "--clip 0.01", "gradient_scale", 1, "norm of its own part"),
        ("--error 1", 0, "--clip 0.01", "gradient_scale", 1, "body.weight are 2 times"),
        ("uncleared", 0, "", "backward", 2, "adds them to those of the step before"),
        ("", 2, "", "unreduced_gradients", 1, "their mean is the reference's"),
        ("frozen", 0, "", "missing_gradients", 1, "stem.weight"),
        ("shallow", 0, "", "missing_parameters", 1, "body.weight"),
        ("forgotten", 0, "", "updates", 1, "leaves these weights as they were"),
        ("slower --from 2", 0, "", "updates", 2, "lr is 0.05 against 0.1"),
        ("--decay 0.1", 0, "adam bf16", "updates", 1, "weight_decay is 0.1 against 0.0"),
        ("slower --from 35", 0, "--steps 40", "updates", 35, "lr is 0.05"),
    ],
)
def test_a_divergence_is_told_by_its_cause(compare, arguments, ranks, both, cause, step, words):
    comparison = compare(arguments, ranks, both)
    assert comparison.verdict is Verdict.DIVERGED, report_text(comparison)
    finding = comparison.findings[0]
    assert (finding.evidence["cause"], finding.step) == (cause, step), report_text(comparison)
    assert words in finding.summary


@pytest.mark.parametrize(
    ("arguments", "ranks", "both", "words"),
    [
        ("shuffled", 0, "", "different data at step 1"),
        ("shuffled", 0, "sliced", "different data at step 1"),
        ("ddp", 2, "--dropout 0.3", "different random numbers"),
        ("--steps 0", 0, "", "no training step"),
        ("", 0, "--steps 2", "only 2 sketched updates"),
        ("--stop 4", 0, "--steps 8", "ended after 4 of the reference's 8 steps"),
        ("--stop 4 crashes", 0, "--steps 8", "failed after 4 of the reference's 8 steps"),
        ("--stop 4 crashes", 0, "", "failed after 4 steps"),
        ("--stop 39 poisoned", 0, "--steps 40", "has an error of its own"),
        ("--seed 1 other_ends", 0, "", "different models"),
        ("--seed 1 other_ends ddp", 2, "", "different models"),
        ("--width 20", 0, "", "different models"),
        ("--scale 3e38 --error 1e30", 0, "", "scaler skipped step 1"),
        ("--error 30 --from 35", 0, "--steps 40", "losses part at step 36"),
    ],
)
def test_what_cannot_be_told_is_inconclusive(compare, arguments, ranks, both, words):
    comparison = compare(arguments, ranks, both)
    assert comparison.verdict is Verdict.INCONCLUSIVE, report_text(comparison)
    assert words in comparison.summary
    assert comparison.advice and not comparison.findings


def test_a_loss_may_follow_a_unit_that_switched_but_may_not_jump_by_itself(compare):
    assert compare("switched parted", both="relu").verdict is Verdict.MATCH
    assert compare("parted", both="relu").verdict is Verdict.DIVERGED


def test_a_reference_may_be_shorter_than_the_candidate_unless_it_failed(recorded):
    whole = recorded("classifier", "--steps 8")
    short = compare_runs(recorded("classifier", "--steps 8 --stop 4"), whole)
    assert short.verdict is Verdict.MATCH
    assert "The reference ends at step 4, before the candidate does." in short.notes
    failed = compare_runs(recorded("classifier", "--steps 8 --stop 4 crashes"), whole)
    assert failed.verdict is Verdict.INCONCLUSIVE
    assert "failed after 4 of the candidate's 8 steps" in failed.summary


def test_a_candidate_that_differed_before_it_crashed_has_diverged(compare):
    assert compare("--stop 4 crashes frozen").verdict is Verdict.DIVERGED


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_constants_whose_gradients_differ_are_not_taken_to_be_reordered(compare, activation):
    comparison = compare(activation, both="normed")
    assert comparison.findings[0].evidence["cause"] == "forward"
    assert {match.layout for match in comparison.matches} == {"whole"}
    assert not comparison.notes


@pytest.mark.parametrize(
    ("arguments", "ranks", "both", "advice"),
    [
        ("fsdp2 own_total_norm", 2, "--clip 0.01", "Clip by the norm over all shards"),
        ("--clip 0.02", 0, "--clip 0.01", "Clip in both runs or in neither"),
        ("--clip 0", 0, "--clip 0.01", "Clip in both runs or in neither"),
        ("--error 0.3", 0, "--clip 100", "Look for a hook"),
    ],
)
def test_clipping_is_blamed_only_for_what_it_did(compare, arguments, ranks, both, advice):
    assert compare(arguments, ranks, both).advice.startswith(advice)


def test_copies_of_another_shape_are_no_missing_shard(compare):
    (finding,) = compare("other_ends ddp", 2).findings[:1]
    assert finding.summary == "The shapes of head.weight and head.bias differ at step 0."


def test_other_data_do_not_excuse_other_initial_weights(compare):
    assert compare("--seed 1 shuffled").findings[0].step == 0


def test_equal_dropout_masks_excuse_nothing(compare):
    assert compare("forgotten", both="--dropout 0.3").verdict is Verdict.DIVERGED


def test_a_run_matches_itself_and_is_told_so(recorded):
    unsynchronised = recorded("classifier", " ", 2)
    comparison = compare_runs(unsynchronised, unsynchronised)
    assert comparison.verdict is Verdict.MATCH
    assert "itself" in comparison.notes[0]


def test_an_unused_parameter_is_listed_and_does_not_spoil_a_match(compare):
    comparison = compare("spare")
    assert comparison.verdict is Verdict.MATCH
    assert [(u.run, u.parameter) for u in comparison.unmatched] == [("candidate", "spare")]


def test_runs_without_sketches_are_inconclusive(compare):
    assert "no sketches" in compare("", env={"TRACKER_OFF": "sketches"}).summary


def test_a_run_that_shows_no_gradients_is_inconclusive_unless_it_starts_elsewhere(compare):
    comparison = compare("partitioned")
    assert comparison.verdict is Verdict.INCONCLUSIVE
    assert "recorded no gradients" in comparison.summary
    assert compare("partitioned --seed 1").verdict is Verdict.DIVERGED


def test_a_run_with_a_rank_missing_is_inconclusive(recorded, data):
    partial = data.run("partial")
    shutil.copytree(recorded("classifier", " ddp compressed", 2).path, partial.path, symlinks=True)
    next(partial.path.glob("rank-*")).unlink()
    comparison = compare_runs(recorded("classifier", ""), partial)
    assert comparison.verdict is Verdict.INCONCLUSIVE
    assert "no log of rank" in comparison.summary


def test_only_the_wrong_parameter_exceeds_its_tolerance_in_the_map(compare):
    comparison = compare("--error 0.01 --from 3")
    gradients = [cell for cell in comparison.distances if cell.quantity is Quantity.GRADIENTS]
    assert len(gradients) == 6 * 4
    (cell,) = [cell for cell in gradients if cell.exceeds]
    assert (cell.parameter, cell.step) == ("body.weight", 3)
    assert cell.distance == pytest.approx(0.01, rel=0.01)


def test_losses_are_brought_to_one_scale(compare):
    comparison = compare("summed --accumulate 4 --lr 0.025")
    assert dict(comparison.candidate.losses) == pytest.approx(dict(comparison.reference.losses))


def test_a_difference_in_evaluation_alone_names_its_module(compare):
    env = {"TRACKER_MODULE_OUTPUTS": "1"}
    assert compare("--accumulate 2", both="evaluates", env=env).verdict is Verdict.MATCH
    (finding,) = compare("miscalibrated", both="evaluates", env=env).findings
    assert (finding.step, finding.evidence["module"]) == (4, "body")


def test_a_second_reference_widens_the_tolerance(compare, recorded):
    second = recorded("classifier", " --error -0.001")
    assert compare("peeks --error 0.001", calibration=second).verdict is Verdict.MATCH
    assert compare("summed --accumulate 4", calibration=second).verdict is Verdict.DIVERGED
    with pytest.raises(UsageError, match="same initial weights"):
        compare("renamed", calibration=recorded("classifier", " --seed 1"))


def test_a_mapping_overrides_content(compare):
    comparison = compare("renamed", mapping={"a.bias": "body.bias", "0:b.bias": "stem.bias"})
    assert set(comparison.findings[0].parameters) == {"stem.bias", "body.bias"}
    comparison = compare("renamed", mapping={"a": "stem", "b.*": "body.*"})
    assert comparison.verdict is Verdict.MATCH
    assert [match.by for match in comparison.matches] == ["mapping"] * 4 + ["content"] * 2


@pytest.mark.parametrize("mapping", [{"nothing": "stem"}, {"a": "nothing"}, {"a": "*"}, {"a": 1}])
def test_a_mapping_that_names_nothing_is_refused(compare, mapping):
    with pytest.raises(UsageError, match="the mapping"):
        compare("renamed", mapping=mapping)
