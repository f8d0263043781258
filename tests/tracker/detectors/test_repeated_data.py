from array import array
from pathlib import Path

import pytest

from tests.support.ranks import of_kind
from tests.support.waiting import Scene, message
from tracker.runners.probe.events import EpochEvent
from tracker.runners.probe.log import pack

JOBS = Path(__file__).with_name("jobs") / "loaders.py"
KIND = "repeated_data"


@pytest.mark.parametrize(
    ("job", "size", "what", "step", "ranks"),
    [
        ("validation_resets_the_seed", 0, "order", 21, (0,)),
        ("wrapped_sampler_with_persistent_workers", 0, "order", 6, (0,)),
        ("loader_built_for_each_epoch", 0, "order", 11, (0,)),
        ("first_of_two_loaders_is_forgotten", 0, "order", 11, (0,)),
        ("set_epoch_on_rank_zero", 2, "order", 11, (1,)),
        ("three_workers_read_everything", 0, "workers", 2, (0,)),
        ("workers_shuffle_one_stream", 0, "workers", 2, (0,)),
        ("workers_augment_one_stream", 0, "workers", 2, (0,)),
        ("workers_copy_a_generator", 0, "workers", 2, (0,)),
        ("workers_get_one_seed", 0, "workers", 2, (0,)),
        ("seed_plus_rank", 2, "shards", 1, (0, 1)),
        ("local_rank_with_augmentation", 3, "shards", 1, (0, 2)),
        ("slices_overlap", 2, "shards", 1, (0, 1)),
        ("own_permutation_then_split", 2, "shards", 1, (0, 1)),
    ],
)
def test_a_repeat_is_one_finding_at_its_first_step(record, snapshot, job, size, what, step, ranks):
    (found,) = record(JOBS, job, ranks=size).alarms
    assert (found.kind, found.evidence["repeats"]) == (KIND, what)
    assert (found.step, found.ranks) == (step, ranks)
    assert message(found) == snapshot


@pytest.mark.parametrize(
    ("job", "size", "recorded"),
    [
        ("orders_that_rightly_repeat", 0, 18),
        ("a_new_model_for_each_seed", 0, 1),
        ("workers_that_rightly_agree", 0, 5),
        ("shards_that_rightly_share", 2, 5),
    ],
)
def test_what_a_script_asked_for_is_no_finding(record, job, size, recorded):
    run = record(JOBS, job, ranks=size)
    assert of_kind(run.assessment, KIND) == []
    assert len(run.events("epoch")) >= recorded


def test_ranks_with_the_very_same_batches_are_duplicate_data_alone(record):
    run = record(JOBS, "local_rank_without", ranks=3)
    assert [(one.kind, one.ranks) for one in run.assessment.findings] == [
        ("duplicate_data", (0, 2))
    ]


def test_ranks_that_each_shuffle_all_of_the_data_may_mean_to(record):
    (found,) = record(JOBS, "each_rank_shuffles_everything", ranks=2).assessment.findings
    assert (found.kind, found.is_alarm) == (KIND, False)


def play(orders, stages="000000"):
    scene = Scene(1, steps=0)
    for number, order in enumerate(orders):
        indices = pack(array("I", [1 + (7 * n + ord(order)) % 32 for n in range(32)]))
        unknown, first = pack(array("I", [0] * 32)), 4 * number + 1
        epoch = EpochEvent(
            steps=list(range(first, first + 4)),
            sizes=[8] * 4,
            indices=indices,
            samples=unknown,
            labels=unknown,
            dataset=0,
            stage=int(stages[number]),
            batches=4,
            shuffle=True,
        )
        scene.tell(0, epoch)
    return [(one.step, one.resolved) for one in scene.found(KIND)]


@pytest.mark.parametrize(
    ("orders", "expected"),
    [
        ("abb", [(9, False)]),
        ("aab", []),  # two phases, each from epoch 0
        ("aabbcc", []),  # two passes in each epoch
        ("aaaab", [(5, True)]),
    ],
)
def test_an_order_that_changes_again_was_a_fault_only_if_it_lasted(orders, expected):
    assert play(orders) == expected


def test_an_epoch_that_starts_over_after_a_resume_is_left_to_the_check_of_resumes():
    assert play("abb", stages="001") == []
