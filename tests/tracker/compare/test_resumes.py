"""A run that was stopped and resumed, against one that was not."""

import functools
from pathlib import Path
from types import SimpleNamespace

import pytest

from tracker.compare import Verdict, compare_runs
from tracker.render.comparison import report_text

SCRIPT = Path(__file__).with_name("scripts") / "resumable.py"
STOP = 6
# As in a large model: no step near the stop has sketches in the reference.
UNSKETCHED = {"TRACKER_SKETCH_STEPS": "3"}
LOST = {
    "no_optimizer": "optimizer_state",
    "no_scheduler": "scheduler",
    "no_position": "data_position",
    "no_rng": "rng_state",
    "no_weights": "lost_weights",
}


@pytest.fixture(scope="module")
def resumed(launcher, shared_data, recorded, tmp_path_factory):
    @functools.cache
    def stopped(both, ranks, stop, **env):
        path = tmp_path_factory.mktemp("checkpoint") / "last.pt"
        recorded("resumable", f"{both} --stop {stop} --path {path}", ranks, **env)
        return path

    def compare(how, lost="", both="", ranks=0, env=None, stop=STOP, then=None, reference=None):
        """`then` are the ranks after the stop, and `reference` the reference's, if they differ."""
        env, path = env or {}, tmp_path_factory.mktemp("checkpoint") / "last.pt"
        first = f"{both} --stop {stop} --path {path}"
        if how == "second run":
            path = stopped(both, ranks, stop, **env)
            run = recorded("resumable", f"{both} loads {lost} --path {path}", ranks, **env)
        elif how == "one process":
            run = recorded("resumable", f"goes_on {lost} {first}", ranks, **env)
        else:
            run = recorded("resumable", first, ranks, **env)
            same_run = SimpleNamespace(new_run=lambda: run, path=shared_data.path)
            again = f"{both} loads {lost} --path {path}".split()
            launcher.record(
                same_run, SCRIPT, *again, ranks=ranks if then is None else then, env=env
            )
        whole = recorded("resumable", both, ranks if reference is None else reference, **env)
        return compare_runs(whole, run)

    return compare


def assert_lost(comparison, cause, step=STOP + 1):
    assert comparison.verdict is Verdict.DIVERGED, report_text(comparison)
    (finding,) = comparison.findings
    assert (finding.step, finding.evidence.get("not_restored")) == (step, [cause]), finding


@pytest.mark.parametrize("how", ["attempts", "one process", "second run"])
def test_an_exact_resume_matches_by_the_jobs_own_steps(resumed, how):
    comparison = resumed(how, env=UNSKETCHED)
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)
    ours, theirs = dict(comparison.reference.losses), dict(comparison.candidate.losses)
    assert comparison.candidate.steps == 14
    assert [theirs[step] for step in range(8, 15)] == [ours[step] for step in range(8, 15)]


@pytest.mark.parametrize("lost", LOST)
@pytest.mark.parametrize(
    "how", [pytest.param("attempts", marks=pytest.mark.heavy), "one process", "second run"]
)
def test_what_a_resume_lost_is_named_at_its_first_step_without_sketches(resumed, how, lost):
    assert_lost(resumed(how, lost, env=UNSKETCHED), LOST[lost])


def test_the_wording_of_a_resume(resumed, snapshot):
    texts = [resumed("second run", env=UNSKETCHED).summary]
    for lost in LOST:
        (finding,) = resumed("second run", lost, env=UNSKETCHED).findings
        details = finding.evidence["details"]
        texts.append(" ".join([finding.summary, *details, finding.advice]))
    assert texts == snapshot


def test_state_that_was_only_rounded_is_found(resumed):
    assert_lost(resumed("second run", "half_optimizer", env=UNSKETCHED), "optimizer_state")


@pytest.mark.parametrize("lost", ["no_optimizer", "no_rng"])
@pytest.mark.heavy
def test_sgd_in_bfloat16_is_placed_by_its_weights(resumed, lost):
    assert_lost(resumed("second run", lost, both="sgd bf16"), LOST[lost])


def test_a_state_that_never_left_memory_is_a_resume_too(resumed):
    assert_lost(resumed("one process", "in_memory no_optimizer"), "optimizer_state")


@pytest.mark.parametrize("how", ["attempts", "one process"])
def test_steps_after_the_checkpoint_are_redone(resumed, how):
    comparison = resumed(how, both="--save 5", stop=9)
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)
    assert "resume at step 5" in comparison.summary


def test_lost_batchnorm_statistics_are_found_though_the_weights_are_equal(resumed):
    (finding,) = resumed("second run", "no_buffers", both="batchnorm").findings
    assert (finding.step, finding.evidence["cause"]) == (STOP + 1, "buffers")
    assert finding.parameters == ("1.running_mean", "1.running_var")


@pytest.mark.heavy
def test_fsdp_resumes_from_a_distributed_checkpoint(resumed):
    assert resumed("attempts", both="fsdp", ranks=2).verdict is Verdict.MATCH
    assert_lost(resumed("second run", "no_rng", both="fsdp", ranks=2), "rng_state")


@pytest.mark.heavy
def test_a_resume_on_more_ranks_is_judged_by_sketches(resumed):
    both = "--dropout 0"
    comparison = resumed("attempts", both=both, then=2)
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)
    assert_lost(resumed("attempts", "no_position", both=both, then=2), "data_position")
    unsketched = resumed("attempts", both=both, then=2, env=UNSKETCHED)
    assert unsketched.reason == "resume_not_sketched"


def test_a_second_run_that_agrees_only_up_to_rounding_is_placed_by_sketches(resumed):
    options = {"both": "sgd bf16 --dropout 0", "ranks": 2, "reference": 0}
    comparison = resumed("second run", **options)
    assert comparison.verdict is Verdict.MATCH, report_text(comparison)
    assert_lost(resumed("second run", "no_optimizer", **options), "optimizer_state")


def test_a_second_run_that_cannot_be_placed_has_not_diverged(resumed):
    both = "sgd bf16 --dropout 0"
    comparison = resumed("second run", both=both, ranks=2, reference=0, env=UNSKETCHED)
    assert comparison.reason == "resume_not_sketched", report_text(comparison)
