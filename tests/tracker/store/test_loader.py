import math

import numpy as np

from benchmarks.simulation import SimulatedRun
from tracker.logs.metric_values import NO_STEP, MetricValues
from tracker.runners.probe.events import MetricsEvent
from tracker.store import Store

QUERY = "SELECT step, epoch(time) AS time, key, value::VARCHAR AS value FROM metrics ORDER BY 2, 3"


def stored(data, *events):
    run = SimulatedRun(data, ranks=1, parameters=2)
    run.step()
    for event in events:
        run.logs[0].write(event)
    run.finish()
    store = Store(data)
    store.sync()
    return store, [tuple(row.values()) for row in store.rows(QUERY)]


def test_each_packed_value_gets_its_own_step_time_and_key(data):
    steps, times = np.array([5, NO_STEP, 2**62]), np.array([1.5, 2.5, 3.5])
    values = np.array([0.25, math.nan, -math.inf, 7])
    rows, columns = np.array([0, 0, 1, 2]), np.array([0, 1, 1, 0])
    first = MetricValues(["a", "ü'"], steps, times, values, rows, columns)
    second = MetricValues.of([MetricsEvent(time=4.5, step=6, values={"b\udc80": 1, "a": 2})])
    assert stored(data, first.pack(), second.pack())[1] == [
        (5, 1.5, "a", "0.25"),
        (5, 1.5, "ü'", "nan"),
        (None, 2.5, "ü'", "-inf"),
        (2**62, 3.5, "a", "7.0"),
        (6, 4.5, "a", "2.0"),
        (6, 4.5, "b\ufffd", "1.0"),
    ]


def test_packed_arrays_that_do_not_fit_are_one_damaged_line(data):
    good = MetricsEvent(time=1.0, step=1, values={"a": 1})
    bad = MetricValues.of([good]).pack()
    bad.keys = ["a", "b"]
    store, rows = stored(data, bad, good)
    assert rows == [(1, 1.0, "a", "1.0")]
    assert "1 damaged line in the logs." in store.assessment(data.runs()[0].id).coverage.not_checked


def test_one_unusual_value_costs_the_others_of_its_call_nothing(data):
    values = {"a": math.inf, "b": -math.inf, "c": 10**400, "d": 3}
    calls = MetricsEvent(time=1.0, step=2**70, values=values), MetricsEvent(time=2.0, values={})
    found = {key: (step, value) for step, _, key, value in stored(data, *calls)[1]}
    assert [found[key] for key in "abd"] == [(None, "inf"), (None, "-inf"), (None, "3.0")]
