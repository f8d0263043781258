import math

import pytest

from tests.support.writing import WrittenRun
from tracker.runners.probe.events import ConsoleEvent, MetricsEvent
from tracker.store import Store
from tracker.store.buckets import BUCKETS, curves, curves_of_each
from tracker.store.script_output import console_lines
from tracker.store.series import Quantity, Scope, Series, Source, quantities

LOSS = Quantity(Source.STEPS, "loss")


def synced(data):
    store = Store(data)
    store.sync()
    return store


@pytest.fixture
def spiky(data):
    """3,000 steps at a loss of 1. Rank 1 has one spike, and rank 0 one NaN."""
    run = WrittenRun(data).step(1233, loss=1.0).step(loss=1.0, each={1: {"loss": 50.0}})
    run.step(765, loss=1.0).step(loss=1.0, each={0: {"loss": math.nan}}).step(1000, loss=1.0).end()
    return synced(data), run.id


def test_a_long_curve_is_reduced_and_keeps_a_spike_and_a_nan_of_one_step(spiky):
    store, run_id = spiky
    [curve] = curves(store, Scope(run_id), LOSS)
    buckets = curve.buckets
    assert curve.ranks == 2
    assert len(buckets) <= BUCKETS + 1
    assert buckets.loc[buckets["high"] > 1, ["high_x", "high"]].values.tolist() == [[1234, 50]]
    assert buckets["broken_x"].dropna().tolist() == [2000]
    assert buckets["low"].eq(1).all()


def test_a_window_gives_every_step_of_each_rank(spiky):
    store, run_id = spiky
    found = curves(store, Scope(run_id, window=(1233, 1235)), LOSS, ranks=[0, 1, 7])
    assert {c.rank: c.buckets["mean"].tolist() for c in found} == {0: [1, 1, 1], 1: [1, 50, 1]}


def test_a_resumed_run_is_drawn_at_the_jobs_own_steps(data):
    run = WrittenRun(data).step(job_step=101).step(job_step=102).end()
    store = synced(data)
    [curve] = curves(store, Scope(run.id), LOSS)
    assert curve.buckets[["x", "first_step"]].values.tolist() == [[101, 101], [102, 102]]


def test_only_what_was_recorded_is_offered(data):
    run = WrittenRun(data).step()
    run.supervisor.write(MetricsEvent(step=5, values={"it's": 2.0}))
    run.end()
    store = synced(data)
    assert [q.key for q in quantities(store, [run.id], Source.STEPS)] == ["loss", "lr", "step_time"]
    [logged] = quantities(store, [run.id], Source.METRICS)
    [curve] = curves(store, Scope(run.id, attempt=0), logged)
    assert curve.buckets[["x", "mean"]].values.tolist() == [[5, 2]]


def test_lines_and_curves_of_a_resumed_run_have_the_same_steps(data):
    run = WrittenRun(data, ranks=1).step(4)
    run.start(1, resumed_at=3).step(2)
    run.ranks[0].write(ConsoleEvent(stream="stdout", lines=["later"], train_step=2))
    run.end()
    store = synced(data)
    [curve] = curves(store, Scope(run.id, attempt=1), LOSS)
    [line], _ = console_lines(store, run.id)
    assert (curve.buckets["x"].tolist(), line.step) == ([4, 5], 5)


@pytest.mark.parametrize(
    ("window", "drawn"), [((12, 18), [10, 20]), ((5, 25), [10, 20, 30]), ((31, 40), [])]
)
def test_a_window_has_the_neighbours_that_its_lines_lead_to(data, window, drawn):
    run = WrittenRun(data, ranks=1)
    for step in (10, 20, 30):
        run.ranks[0].write(MetricsEvent(step=step, values={"v": 1.0}))
    found = curves(synced(data), Scope(run.end().id, window=window), Quantity(Source.METRICS, "v"))
    assert [x for curve in found for x in curve.buckets["x"]] == drawn


def test_each_column_of_the_steps_keeps_its_own_values_and_gaps_in_one_query(data):
    run = WrittenRun(data, ranks=1).step(loss=4.0).step(loss=None, grad_norm=7.0).step(loss=2.0)
    keys = "lr", "loss", "grad_norm", "loss_scale"
    wanted = [Series(Scope(run.id), Quantity(Source.STEPS, key)) for key in keys]
    run.end()
    found = curves_of_each(synced(data), wanted, None)
    assert [[curve.buckets[["x", "mean"]].values.tolist() for curve in own] for own in found] == [
        [[[1, 0.1], [2, 0.1], [3, 0.1]]],
        [[[1, 4], [3, 2]]],
        [[[2, 7]]],
        [],
    ]
