"""Time by phase, and samples a second."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

from tests.support.history import synced
from tests.support.writing import WrittenRun
from tests.tracker.store.jobs import pauses
from tracker.store import step_times
from tracker.store.schema import PHASE_COLUMNS
from tracker.store.series import Scope

ALL, NONE = "every step", "no step"
COUNTED = {
    **dict.fromkeys(("plain", "tokens", "time first", "packed", "workers", "stream"), ALL),
    **dict.fromkeys(("accumulated", "microbatches", "evaluated"), ALL),
    "one ahead": "-+++++",
    "evaluated with gradients on": "+++-++",
    **dict.fromkeys(("packed stream", "one pass for two", "two loaders", "no loader"), NONE),
    **dict.fromkeys(("batches from the dataset", "two steps a batch"), NONE),
}


def test_samples_are_right_or_absent(record, store):
    job = record(Path(__file__).with_name("jobs") / "loops.py")
    rows = synced(store).ask("SELECT step, samples, tokens FROM throughput").rows
    found, counted = {step: counts for step, *counts in rows}, defaultdict(str)
    for step, (loop, samples) in enumerate(json.loads(job.outputs[0].splitlines()[-1]), 1):
        assert found.get(step) in (None, [samples, 3 * samples if loop == "tokens" else None]), loop
        counted[loop] += "+" if step in found else "-"
    words = {frozenset("+"): ALL, frozenset("-"): NONE}
    assert {loop: words.get(frozenset(own), own) for loop, own in counted.items()} == COUNTED


def test_a_pause_shows_in_its_phase_and_as_the_other_ranks_wait(record, store):
    record(pauses.__file__, ranks=2)
    rows = {(row["rank"], row["step"]): row for row in synced(store).rows("FROM step_times")}
    for step, phase in pauses.PAUSES.items():
        assert rows[1, step][phase] >= pauses.PAUSE_S
    assert sum(row["waiting"] or 0 for (rank, _), row in rows.items() if not rank) > pauses.PAUSE_S
    for (_, step), row in rows.items():
        phases = [row[phase] for phase in PHASE_COLUMNS]
        assert row["step_time"] == (pytest.approx(sum(phases)) if step > 1 else None)
    for row in store.rows("FROM throughput WHERE step > 1"):
        mean = sum(rows[rank, row["step"]]["step_time"] for rank in (0, 1)) / 2
        assert row["samples_per_second"] == pytest.approx(4 / mean)


def test_a_gpus_times_go_to_their_own_step_and_older_logs_have_five_phases(data, store):
    run = WrittenRun(data, ranks=1).step().step(spent=[1, 20, 40, 4, 5, 65, 0]).step(2)
    run.step(device_phases=[[3, 1000, 2000, 3000, 4000, 0, 500]], device_spent=[[3, 1, 2, 3, 4, 0]])
    query = "SELECT step, step_time, forward, other, on_gpu FROM step_times ORDER BY step"
    assert synced(store).ask(query).rows == [
        (1, None, None, None, None),
        (2, 0.07, 0.02, 0, False),
        (3, 0.0105, 0.002, 0.0005, True),
        (4, 0.5, None, None, None),
        (5, 0.5, None, None, None),
    ]


def test_a_step_has_no_rate_until_each_part_of_its_data_is_counted(data, store):
    WrittenRun(data).step(2, sample_count=8).step(each={1: {"sample_count": None}}).end()
    query = "SELECT step, samples, samples_per_second FROM throughput ORDER BY step"
    assert synced(store).ask(query).rows == [(1, 16, None), (2, 16, 32)]


def test_steps_that_were_trained_again_are_drawn_as_the_later_attempts(data, store):
    run = WrittenRun(data).step(6, phases=[0, 1_000_000, 0, 0, 0, 0], sample_count=3)
    run.start(2, resumed_at=4)
    for step in 5, 6, 7:
        run.step(job_step=step, phases=[0, 2_000_000, 0, 0, 0, 0], sample_count=3)
    scope = Scope(run.end().id, window=(4, 5))
    by_step, by_rank = step_times.phases(synced(store), scope)
    assert by_step[["first", "forward"]].values.tolist() == [[3, 1], [4, 1], [5, 2], [6, 2]]
    assert by_rank[["rank", "forward"]].values.tolist() == [[0, 1.5], [1, 1.5]]
    assert step_times.throughput(store, scope)["samples"].tolist() == [6, 6, 3, 3]
