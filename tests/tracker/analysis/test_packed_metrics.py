"""Packed numbers lead to the same conclusions as the same numbers logged one by one."""

import math
from collections import namedtuple

from hypothesis import given
from hypothesis import strategies as st

from tracker.analysis.logged_metrics import LoggedMetrics
from tracker.logs.metric_values import MetricValues
from tracker.runners.probe.events import MetricsEvent

PROCESS = namedtuple("Process", "log attempt rank started")("log", 0, 0, 0.0)
VALUES = st.dictionaries(
    st.sampled_from(["loss", "val/loss", "accuracy"]),
    st.sampled_from([0.5, 1.0, 2.0, math.nan, math.inf]),
    min_size=1,
)
ROWS = st.lists(st.tuples(st.none() | st.integers(0, 5), VALUES), min_size=1, max_size=12)


def concluded(logged):
    series = sorted(logged.current_series(), key=lambda one: one.key)
    return repr((logged.steps, logged.final_loss, series))


@given(ROWS)
def test_steps_losses_and_values_that_are_not_finite(rows):
    events = [MetricsEvent(time=1.0, step=step, values=values) for step, values in rows]
    plain, packed = LoggedMetrics(), LoggedMetrics()
    for event in events:
        plain.see(PROCESS, event)
    packed.see_packed(PROCESS, MetricValues.unpack(MetricValues.of(events).pack()))
    assert concluded(packed) == concluded(plain)
