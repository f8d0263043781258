from itertools import takewhile
from pathlib import Path

import pytest

from tests.support.ranks import of_kind
from tracker.logs.reader import all_events
from tracker.monitor.run_analysis import RunAnalysis

JOB = Path(__file__).with_name("jobs") / "buffers.py"


@pytest.fixture
def findings(record):
    def of(job, ranks=2, **settings):
        recorded = record(JOB, job, ranks=ranks, settings=settings)
        assert not [gap for gap in recorded.assessment.coverage.not_checked if "instrument" in gap]
        return [one for one in recorded.assessment.findings if one.kind.endswith("desync")]

    return of


def test_a_normaliser_that_is_no_longer_reduced_is_dated_between_full_readings(findings, snapshot):
    (found,) = findings("normaliser_no_longer_reduced")
    assert (found.kind, found.severity, found.step) == ("buffer_desync", "warning", 37)
    assert (found.ranks, found.parameters) == ((0, 1), ("act.whiten.running_mean",))
    assert (found.summary, found.evidence["details"], found.advice) == snapshot


def test_a_constant_that_one_rank_drew_itself_differs_before_the_first_update(findings, snapshot):
    (found,) = findings("projection_seeded_on_one_rank", ranks=3)
    assert (found.kind, found.severity, found.step) == ("buffer_desync", "warning", 0)
    assert (found.ranks, found.parameters) == ((2,), ("act.features.omega",))
    assert (found.summary, found.advice) == snapshot


@pytest.mark.parametrize(
    ("job", "step", "names"),
    [
        ("router_balanced_per_rank_under_fsdp", 1, {"act.moe.expert_bias"}),
        ("centre_in_the_loss", 1, {"center"}),
        ("constants_loaded_on_rank_zero", 0, {"act.frozen.running_var", "act.rope.inv_freq"}),
        (
            "torchs_own_layers",
            1,
            {
                *(
                    "stem.weight_u",
                    "stem.weight_v",
                    "act.quantise.scale",
                    "act.quantise.zero_point",
                ),
                *(f"act.quantise.activation_post_process.{end}_val" for end in ("min", "max")),
                *("head.parametrizations.weight.0._u", "head.parametrizations.weight.0._v"),
            },
        ),
        pytest.param("compiled_whole", 0, {"act.features.omega"}, marks=pytest.mark.heavy),
    ],
)
def test_buffers_that_steer_training_are_reported(findings, job, step, names):
    (found,) = (one for one in findings(job) if one.is_alarm)
    assert (found.kind, found.step) == ("buffer_desync", step)
    assert set(found.parameters) == names


@pytest.mark.parametrize(
    ("job", "doubt"),
    [
        ("overwritten_by_ddp", "broadcast"),
        ("mask_for_each_pass", "batch"),
        ("averaged_unseen", "exchanged"),
    ],
)
def test_what_may_be_a_choice_is_no_alarm(findings, snapshot, job, doubt):
    (found,) = findings(job)
    assert (found.kind, found.severity, found.evidence["doubt"]) == ("buffer_desync", "info", doubt)
    assert found.summary == snapshot


@pytest.mark.parametrize(
    "job",
    ["each_ranks_own", "averaged_now_and_then", "sharded_with_the_layer", "scripted_and_frozen"],
)
def test_buffers_that_rightly_differ_are_not_mentioned(findings, job):
    assert findings(job) == []


def test_a_script_that_averages_rarely_gets_no_alarm_before_it_first_does(record):
    run, replay = record(JOB, "averaged_rarely", ranks=2), RunAnalysis("replay")
    for log in run.folder.logs():
        events = takewhile(
            lambda one: (one.TYPE, getattr(one, "step", 0)) != ("step", 265), all_events(log)
        )
        replay.see(str(log), [one for one in events if one.TYPE not in ("ended", "reaped")], 0)
    (found,) = of_kind(replay.assess(0), "buffer_desync")
    assert (found.severity, found.evidence["doubt"]) == ("info", "periodic")
    assert of_kind(run.assessment, "buffer_desync") == []


def test_buffers_that_follow_diverged_weights_are_no_second_finding(findings):
    assert [one.kind for one in findings("following_a_drift")] == ["replica_desync"]


def test_the_user_decides_where_a_name_misleads(findings):
    (found,) = findings("each_ranks_own", copies=["*.hidden"])
    assert (found.severity, found.parameters) == ("warning", ("act.Recurrent.hidden",))
    assert findings("centre_in_the_loss", shards=["center"]) == []
