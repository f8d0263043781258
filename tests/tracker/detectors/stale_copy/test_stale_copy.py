"""Real jobs in which a second model follows the trained one, or rightly does not."""

import re
from pathlib import Path

import pytest

from tests.support.ranks import has, never, of_kind
from tracker.render.figures.mesh import mesh_panel

JOBS = Path(__file__).with_name("jobs")
# One job for each message.
WORDED = {"wrong_prefix", "fused_layer_skipped", "stops", "updates_a_temporary", "rounds_away"}
WORDED |= {"one_left_out", "adapter_not_merged"}
ALL = ("stem", "norm", "left", "right", "head")


def heavy(*cases):
    rows = (one if isinstance(one, tuple) else (one,) for one in cases)
    return [pytest.param(*row, marks=pytest.mark.heavy) for row in rows]


def layers(finding):
    return tuple(dict.fromkeys(name.rpartition(".")[0] for name in finding.parameters))


def message(finding):
    text = "\n".join([finding.summary, *finding.evidence["details"], finding.advice])
    return re.sub(r"(?<=process )\d+ on \S+|(?<=called at )\S+", "...", text)


@pytest.mark.parametrize(
    ("job", "fault", "step", "stale"),
    [
        ("wrong_prefix", "unchanged", 5, ALL),
        ("fused_layer_skipped", "partial", 2, ("left", "right")),
        ("stops", "stopped", 20, ALL),
        ("used_up_generator", "stopped", 3, ALL),
        ("updates_a_temporary", "never", 2, ALL),
        ("misses_unfrozen", "partial", 16, ("stem",)),
        ("rounds_away", "rounded", 2, ALL),
        ("one_left_out", "left_out", 2, ALL),
        ("inside_the_model", "partial", 2, ("query.head",)),
        ("adapter_not_merged", "partial", 2, ("left.down", "left.up")),
        *heavy(
            ("one_snapshot", "unchanged", 2, ("stem", "left", "right", "head")),
            ("stops_late", "stopped", 404, ALL),
            ("new_copies_stop", "stopped", 13, ALL),
            ("evaluated_at_the_end", "partial", 41, ("head",)),
        ),
    ],
)
def test_a_stale_copy_is_dated_and_its_parameters_named(record, snapshot, job, fault, step, stale):
    [finding] = record(JOBS / "followers.py", job).alarms
    found = finding.kind, finding.evidence["fault"], finding.step, finding.ranks, layers(finding)
    assert found == ("stale_copy", fault, step, (0,), stale)
    if job in WORDED:
        assert message(finding) == snapshot


def test_a_target_that_was_never_refreshed_may_have_a_long_period(record, snapshot):
    [finding] = record(JOBS / "followers.py", "never_refreshed").assessment.findings
    assert (finding.kind, finding.severity, finding.step) == ("stale_copy", "info", 2)
    assert message(finding) == snapshot


@pytest.mark.parametrize(
    "job",
    [
        "merged",
        "slow_average",
        "growing_period",
        "best_so_far",
        "unused_head",
        "own_head_and_frozen_stem",
        "reloaded_reference",
        *heavy("cast_with_a_low_rate", "moved_teacher", "late_average", "shared_trunk"),
        *heavy("parts_at_two_paces", "reference_beside_old_policy"),
    ],
)
def test_a_healthy_copy_is_read_and_not_reported(record, job):
    run = record(JOBS / "followers.py", job)
    assert len(run.events("copy_read")) > 30
    assert [one for one in run.assessment.findings if one.kind == "stale_copy"] == []
    assert run.alarms == []


def test_a_copy_that_is_left_out_may_be_a_reference_unless_its_name_says_otherwise(record):
    [finding] = record(JOBS / "followers.py", "one_line_for_two_roles").assessment.findings
    assert (finding.evidence["fault"], finding.severity) == ("left_out", "info")


def test_an_average_that_is_only_saved_is_judged_at_the_save(record, snapshot):
    [finding] = record(JOBS / "followers.py", "saved_without_unfrozen").alarms
    assert (finding.kind, finding.step, layers(finding)) == ("stale_copy", 30, ("stem",))
    assert re.sub(r"\S*/", "", finding.summary) == snapshot


@pytest.mark.parametrize(
    "job",
    ["saved_slow_average", *heavy("saved_before_it_begins", "saved_best_from_before_unfreezing")],
)
def test_a_sound_average_is_saved_without_a_finding(record, job):
    run = record(JOBS / "followers.py", job)
    assert run.events("saved") and not of_kind(run.assessment, "stale_copy")


def test_a_copy_that_is_never_called_is_not_recorded(record):
    run = record(JOBS / "followers.py", "never_called")
    assert run.events("copy") == run.events("copy_read") == []


@pytest.mark.heavy
def test_a_large_frozen_model_is_read_ever_more_rarely(record):
    run = record(JOBS / "followers.py", "large_reference")
    assert [one.uses for one in run.events("copy_read")] == [1, 2, 4, 8, 16, 32]


@pytest.mark.heavy
def test_ranks_that_receive_one_snapshot_for_ever_are_named(record):
    [finding] = record(JOBS / "roles.py", "broadcasts", "snapshot", ranks=4).alarms
    assert (finding.evidence["fault"], finding.step, finding.ranks) == ("unchanged", 2, (2, 3))


def test_ranks_that_only_generate_are_no_pipeline_and_lack_nothing(record, cli):
    run = record(JOBS / "roles.py", "broadcasts", "none", ranks=3).assessment
    assert (run.layout, run.findings) == ("dp2 training + 1 inference", ())
    assert run.coverage.not_checked == []
    assert [member.inference for member in run.members] == [False, False, True]
    panel = mesh_panel(run, 0)
    assert "<small>inference</small>" in panel and panel.count("inference only") == 1
    assert "3: ranks 0-1 at step 24; inference only on rank 2" in cli("show", run.run_id).stdout


@pytest.mark.parametrize(("fault", "stale"), [("skip", [("2.weight",)]), *heavy(("none", []))])
def test_whole_and_sharded_copies_follow_a_sharded_model(record, fault, stale):
    run = record(JOBS / "roles.py", "sharded", fault, ranks=2)
    assert len(run.events("copy")) == 2
    assert [(one.parameters, one.step, one.ranks) for one in run.alarms] == [
        (names, 2, (0, 1)) for names in stale
    ]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("stops", [("stopped", 11)]), *heavy(("left_out", [("left_out", 5)]), ("none", []))],
)
def test_actors_with_no_process_group_are_followed(record, fault, expected):
    run = record(JOBS / "roles.py", "actors", fault)
    assert len(run.events("copy", None)) == 2
    assert [(one.evidence["fault"], one.step) for one in run.alarms] == expected
    assert run.assessment.layout == "1 training + 2 inference"


@pytest.mark.parametrize(
    ("fault", "kind", "until", "ranks"),
    [("raises", "crash", never, (1,)), ("receives", "hang", has("hang"), (0, 1))],
)
def test_a_failure_on_an_inference_rank_has_the_trainers_step(record, fault, kind, until, ranks):
    run = record(JOBS / "roles.py", "takes_turns", fault, ranks=2, until=until).assessment
    [finding] = of_kind(run, kind)
    assert (finding.step, finding.ranks) == (7, ranks)


@pytest.mark.heavy
def test_a_generation_that_outlasts_the_hang_timeout_is_no_hang(record):
    job, settings = (JOBS / "roles.py", "takes_turns", "long"), {"hang_timeout": 4}
    assert record(*job, ranks=2, settings=settings, until=has("hang")).codes == [0, 0]


def test_watching_a_copy_changes_no_result_and_compiles_nothing_again(record):
    plain, watched = (record(JOBS / "harm.py", probe=probe) for probe in (False, True))
    assert watched.outputs == plain.outputs
    assert {one.model for one in watched.events("copy")} == {"Sequential", "Block"}
    assert watched.events("instrument_failed") == []
