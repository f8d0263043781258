"""Resumes on real ranks: within one launch, after a restart, and in a later run."""

import re
from pathlib import Path

import pytest

from tracker.logs.reader import all_events
from tracker.monitor import Monitor
from tracker.runners.probe.log import Log

JOB = Path(__file__).parents[1] / "jobs" / "resumes.py"
LAYERS = ("stem", "norm", "left", "right", "head")


def of(*layers):
    return tuple(f"{layer}.{name}" for layer in layers for name in ("weight", "bias"))


FIELDS = ("job", "ranks", "reason", "names")
FAULTS = [  # a job and its ranks; the reason and the parameters
    ("head_initialised_again", 0, "weights changed", of("head")),
    ("weights_through_half", 0, "weights rounded", of("stem")),
    ("saved_in_half", 0, "weights rounded", of(*LAYERS)),
    ("renamed_layer_dropped", 0, "weights changed", of("classifier")),
    ("masters_rebuilt", 0, "weights rounded", of(*LAYERS)),
    ("average_loaded_as_the_model", 0, "weights mixed", of(*LAYERS)),
    ("buffers_left_out", 0, "buffers", ("norm.running_mean", "norm.running_var")),
    ("moments_cast", 0, "optimizer rounded", of(*LAYERS)),
    ("count_lost", 0, "optimizer count", of(*LAYERS)),
    ("state_of_the_head_dropped", 0, "optimizer", ("head.weight",)),
    ("parameters_in_another_order", 2, "optimizer swapped", of("left", "right")),
    ("optimizer_file_never_read", 0, "optimizer", ()),
    ("second_optimizer_forgotten", 0, "optimizer", ()),
    ("sharded_state_cleared", 2, "optimizer", ()),
    ("too_few_batches_skipped", 0, "data", ()),
    ("too_many_batches_skipped", 0, "data", ()),
    ("epoch_begun_again_in_a_new_order", 0, "data", ()),
    ("skipped_in_a_new_order", 0, "data order", ()),
    ("stream_begun_again", 0, "data", ()),
    ("epochs_counted_from_zero_again", 2, "data order", ()),
]
HEALTHY = [
    *(("exact", 2), ("sharded_and_exact", 2), ("epochs_counted_on", 2), ("two_files", 0)),
    *(("masters_saved", 0), ("both_optimizers_restored", 0), ("clamped_before_each_step", 0)),
    *(("another_order_mapped_by_the_script", 0), ("best_loaded_to_evaluate", 0)),
    *(("new_stage_with_another_optimizer", 0), ("new_stage_from_an_export", 0)),
    *(("batches_skipped_by_drawing", 0), ("batches_skipped_by_the_sampler", 0)),
    *(("at_the_end_of_an_unshuffled_epoch", 0), ("rolled_back_past_bad_batches", 0)),
    *(("skipped_in_the_same_order", 0), ("each_rank_loads_its_shard", 2)),
    ("new_stage_on_other_data", 0),
]
# Each is close to another job, and the default suite is long.
HEAVY = {"saved_in_half", "renamed_layer_dropped", "second_optimizer_forgotten", "two_files"}
HEAVY |= {
    "sharded_state_cleared",
    "too_many_batches_skipped",
    "stream_begun_again",
    "masters_saved",
}
HEAVY |= {"epochs_counted_from_zero_again", "epochs_counted_on", "both_optimizers_restored"}
HEAVY |= {"new_stage_from_an_export", "batches_skipped_by_the_sampler", "each_rank_loads_its_shard"}


def cases(rows):
    return [
        pytest.param(*row, id=row[0], marks=[pytest.mark.heavy] * (row[0] in HEAVY)) for row in rows
    ]


def alarms(assessment):
    """A rank that a busy machine holds back is truly a straggler."""
    return [one for one in assessment.findings if one.is_alarm and one.kind != "straggler"]


@pytest.mark.parametrize(FIELDS, cases(row for row in FAULTS if row[0] not in HEAVY))
def test_what_a_resume_lost_is_named(record, snapshot, job, ranks, reason, names):
    (found,) = alarms(record(JOB, job, ranks=ranks).assessment)

    kind = "stale_checkpoint" if (reason, names) == ("optimizer", ()) else "inexact_resume"
    assert (found.kind, found.evidence["reasons"]) == (kind, [reason]), found.summary
    assert found.step == (9 if job == "sharded_state_cleared" else 7)
    assert (found.ranks, set(found.parameters)) == (tuple(range(ranks or 1)), set(names))
    assert re.sub(r"\S*/", "", f"{found.summary}\n{found.advice}") == snapshot


@pytest.mark.parametrize(FIELDS, cases(row for row in FAULTS if row[0] in HEAVY))
def test_what_a_similar_resume_lost_is_named(record, snapshot, job, ranks, reason, names):
    test_what_a_resume_lost_is_named(record, snapshot, job, ranks, reason, names)


@pytest.mark.parametrize(("job", "ranks"), cases(HEALTHY))
def test_a_sound_resume_raises_no_alarm(record, job, ranks):
    recorded = record(JOB, job, ranks=ranks)

    assert [alarm.summary for alarm in alarms(recorded.assessment)] == []
    assert recorded.events("resumed") and not recorded.events("instrument_failed")


def test_a_rank_that_loads_the_shard_of_another_is_named(record, snapshot):
    (found,) = alarms(record(JOB, "every_rank_loads_the_first_shard", ranks=2).assessment)

    assert (found.kind, found.step, found.ranks) == ("inexact_resume", 7, (1,))
    assert found.parameters == ("up.weight", "up.bias", "down.weight")
    assert re.sub(r"\S*/", "", f"{found.summary}\n{found.advice}") == snapshot


def halves(record, job):
    return [record(JOB, job, env={"PART": part}) for part in ("first", "second")]


@pytest.mark.parametrize(
    ("job", "reasons"),
    [
        ("exact", []),
        ("moments_cast", [["optimizer rounded"]]),
        ("head_initialised_again", [["weights changed"]]),
        ("saved_in_half", [["weights rounded"]]),
        ("new_stage_with_another_optimizer", []),
    ],
)
def test_a_later_run_is_judged_by_the_file_alone(record, job, reasons):
    found = alarms(halves(record, job)[1].assessment)

    assert [(one.step, one.evidence["reasons"]) for one in found] == [(1, own) for own in reasons]


@pytest.mark.parametrize(
    ("job", "reasons"),
    [
        ("batches_skipped_by_drawing", []),
        ("too_few_batches_skipped", [["data"]]),
        ("parameters_in_another_order", [["optimizer swapped"]]),
    ],
)
def test_a_restart_is_judged_by_the_attempt_before_it(record, job, reasons):
    first, second = halves(record, job)
    (own,) = (log for log in second.folder.logs() if log.name.startswith("rank-"))
    writer, *events = all_events(own)
    writer.attempt = 1
    restarted = Log(first.folder.path, writer)
    for event in events:
        restarted.write(event)
    restarted.close()

    found = alarms(Monitor(first.folder).poll())

    assert [(one.attempt, one.job_step, one.evidence["reasons"]) for one in found] == [
        (1, 7, own) for own in reasons
    ]
