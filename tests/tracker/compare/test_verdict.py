"""What is a match, what is a divergence and of which kind, and what cannot be told."""

import shutil

import pytest

from tracker.compare import Quantity, Verdict, compare_runs
from tracker.errors import UsageError
from tracker.render.comparison import report_text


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


def scale(ratio, clipping=None):
    return {"cause": "gradient_scale", "ratio": pytest.approx(ratio, 1e-4), "clipping": clipping}


def updates(**settings):
    return {"cause": "updates", "settings": settings}


CLIP, PER_RANK = "--clip 0.01", {"cause": "gradient_scale", "clipping": "per_rank"}
# The candidate's arguments and ranks, those of both runs; then step, first parameter and evidence.
DIVERGENCES = [
    (("--seed 1", 0, ""), 0, "stem.weight", {"cause": "fresh_weights"}),
    (("other_ends ddp", 2, ""), 0, "head.weight", {"cause": "initial_weights"}),
    (("summed --accumulate 4", 0, ""), 1, "stem.weight", scale(4)),
    (("summed --accumulate 2", 0, CLIP), 1, "stem.weight", scale(2, "hides_it")),
    (("peeks --error 0.001", 0, ""), 1, "body.weight", scale(1.001)),
    (("--error 0.001 --accumulate 2", 0, "relu"), 1, "body.weight", scale(1.001)),
    (("--error 0.01 --from 3", 0, ""), 3, "body.weight", scale(1.01)),
    (("--error nan", 0, ""), 1, "body.weight", {"cause": "non_finite"}),
    (("fsdp2 own_norm", 2, CLIP), 1, "stem.weight", PER_RANK),
    (("fsdp2 own_total_norm", 2, CLIP), 1, "stem.weight", PER_RANK),
    (("--error 1", 0, CLIP), 1, "body.weight", PER_RANK | {"clipping": "spreads_it"}),
    (("--clip 0.02", 0, CLIP), 1, "stem.weight", scale(2, "differs")),
    (("--clip 0", 0, CLIP), 1, "stem.weight", PER_RANK | {"clipping": "differs"}),
    (("--error 0.3", 0, "--clip 100"), 1, "body.weight", scale(1.3)),
    (("summed --accumulate 4", 0, "--clip 1"), 1, "stem.weight", scale(4)),
    (("--error 9", 0, "--clip 1"), 1, "body.weight", PER_RANK | {"clipping": "spreads_it"}),
    (("uncleared", 0, ""), 2, "head.bias", {"cause": "backward", "stale_gradients": True}),
    (("", 2, ""), 1, "stem.weight", {"cause": "unreduced_gradients", "reduction": "mean"}),
    (("frozen", 0, ""), 1, "stem.weight", {"cause": "missing_gradients"}),
    (("shallow", 0, ""), 1, "body.weight", {"cause": "missing_parameters"}),
    (("forgotten", 0, ""), 1, "head.weight", updates()),
    (("slower --from 2", 0, ""), 2, "stem.weight", updates(lr=[0.1, 0.05])),
    (("--decay 0.1", 0, "adam bf16"), 1, "stem.weight", updates(weight_decay=[0.0, 0.1])),
    (("slower --from 35", 0, "--steps 40"), 35, None, updates(lr=[0.1, 0.05])),
]
INCONCLUSIVE = [
    (("shuffled", 0, ""), "different_data"),
    (("shuffled", 0, "sliced"), "different_data"),
    (("ddp", 2, "--dropout 0.3"), "different_randomness"),
    (("--steps 0", 0, ""), "no_steps"),
    (("", 0, "--steps 2"), "too_few_steps"),
    (("--stop 4", 0, "--steps 8"), "stopped_early"),
    (("--stop 4 crashes", 0, "--steps 8"), "failed"),
    (("--stop 4 crashes", 0, ""), "failed"),
    (("--stop 39 poisoned", 0, "--steps 40"), "candidate_error"),
    (("--seed 1 other_ends", 0, ""), "different_models"),
    (("--seed 1 other_ends ddp", 2, ""), "different_models"),
    (("--width 20", 0, ""), "different_models"),
    (("--scale 3e38 --error 1e30", 0, ""), "scaler_skipped"),
    (("--error 30 --from 35", 0, "--steps 40"), "losses_diverge"),
    (("partitioned", 0, ""), "no_gradients"),
]


@pytest.mark.parametrize(("runs", "step", "parameter", "evidence"), DIVERGENCES)
def test_a_divergence_is_told_by_its_cause(compare, runs, step, parameter, evidence):
    comparison = compare(*runs)
    assert comparison.verdict is Verdict.DIVERGED, report_text(comparison)
    finding = comparison.findings[0]
    assert (finding.step, next(iter(finding.parameters), None)) == (step, parameter)
    assert {key: finding.evidence[key] for key in evidence} == evidence


@pytest.mark.parametrize(("runs", "reason"), INCONCLUSIVE)
def test_what_cannot_be_told_is_inconclusive(compare, runs, reason):
    comparison = compare(*runs)
    assert (comparison.verdict, comparison.reason) == (Verdict.INCONCLUSIVE, reason)
    assert comparison.advice and not comparison.findings


def test_the_wording_of_each_verdict(compare, snapshot):
    messages = []
    for runs, *_ in [(("renamed", 0, ""),), *DIVERGENCES, *INCONCLUSIVE]:
        comparison = compare(*runs)
        text = f"{comparison.summary} {comparison.advice}".strip()
        if comparison.reason == "candidate_error":  # the rest is a detector's wording
            text = text.partition(". ")[0]
        messages.append(text)
    assert list(dict.fromkeys(messages)) == snapshot


def test_a_loss_may_follow_a_unit_that_switched_but_may_not_jump_by_itself(compare):
    assert compare("switched parted", both="relu").verdict is Verdict.MATCH
    assert compare("parted", both="relu").verdict is Verdict.DIVERGED


def test_a_reference_may_be_shorter_than_the_candidate_unless_it_failed(recorded, snapshot):
    whole = recorded("classifier", "--steps 8")
    short = compare_runs(recorded("classifier", "--steps 8 --stop 4"), whole)
    assert short.verdict is Verdict.MATCH
    assert short.notes == snapshot
    failed = compare_runs(recorded("classifier", "--steps 8 --stop 4 crashes"), whole)
    assert (failed.verdict, failed.reason) == (Verdict.INCONCLUSIVE, "reference_unfinished")
    assert failed.summary == snapshot


def test_a_candidate_that_differed_before_it_crashed_has_diverged(compare):
    assert compare("--stop 4 crashes frozen").verdict is Verdict.DIVERGED


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_constants_whose_gradients_differ_are_not_taken_to_be_reordered(compare, activation):
    comparison = compare(activation, both="normed")
    assert comparison.findings[0].evidence["cause"] == "forward"
    assert {match.layout for match in comparison.matches} == {"whole"}
    assert not comparison.notes


def test_other_data_do_not_excuse_other_initial_weights(compare):
    assert compare("--seed 1 shuffled").findings[0].step == 0


def test_equal_dropout_masks_excuse_nothing(compare):
    assert compare("forgotten", both="--dropout 0.3").verdict is Verdict.DIVERGED


def test_a_run_matches_itself_and_is_told_so(recorded, snapshot):
    unsynchronised = recorded("classifier", " ", 2)
    comparison = compare_runs(unsynchronised, unsynchronised)
    assert comparison.verdict is Verdict.MATCH
    assert comparison.notes[0] == snapshot


def test_an_unused_parameter_is_listed_and_does_not_spoil_a_match(compare):
    comparison = compare("spare")
    assert comparison.verdict is Verdict.MATCH
    assert [(u.run, u.parameter) for u in comparison.unmatched] == [("candidate", "spare")]


def test_runs_without_sketches_are_inconclusive(compare):
    assert compare("", env={"TRACKER_OFF": "sketches"}).reason == "no_sketches"


def test_a_run_that_shows_no_gradients_has_diverged_if_it_starts_elsewhere(compare):
    assert compare("partitioned --seed 1").verdict is Verdict.DIVERGED


def test_a_run_with_a_rank_missing_is_inconclusive(recorded, data):
    partial = data.run("partial")
    shutil.copytree(recorded("classifier", " ddp compressed", 2).path, partial.path, symlinks=True)
    next(partial.path.glob("rank-*")).unlink()
    comparison = compare_runs(recorded("classifier", ""), partial)
    assert (comparison.verdict, comparison.reason) == (Verdict.INCONCLUSIVE, "missing_rank")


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
