import pytest

from tests.support.writing import WrittenRun
from tracker.figures.curves import Line, curve_figure
from tracker.findings import Finding, Kind, Severity
from tracker.store import Store
from tracker.store.series import Quantity, Scope, Source, curves


def loss_curve(data, run, ranks=None):
    store = Store(data)
    store.sync()
    return curves(store, Scope(run.id), Quantity(Source.STEPS, "loss"), ranks)[0]


def test_several_ranks_are_a_mean_within_a_band(data):
    run = WrittenRun(data, ranks=3).step(2, loss=2.0, each={0: {"loss": 1.0}, 2: {"loss": 6.0}})
    figure = curve_figure([Line("all", loss_curve(data, run.end()), 0)])
    assert [list(trace.y) for trace in figure.data] == [[3, 3], [1, 1], [6, 6]]


def test_smoothing_leaves_the_spike_in_view(data):
    run = WrittenRun(data, ranks=1).step(20, loss=1.0).step(loss=11.0).step(20, loss=1.0).end()
    smooth, raw = curve_figure([Line("run", loss_curve(data, run), 0)], smoothing=0.9).data
    assert 2 < max(smooth.y) < 2.2
    assert max(raw.y) == 11


def test_alarms_are_marked_and_a_hang_is_marked_at_the_last_step(data):
    findings = [
        Finding(Kind.REPLICA_DESYNC, Severity.ERROR, "", "", step=3),
        Finding(Kind.HANG, Severity.ERROR, "", "", step=6),
        Finding(Kind.LOSS_SPIKE, Severity.INFO, "", "", step=2),
    ]
    curve = loss_curve(data, WrittenRun(data).step(5).end())
    marks = curve_figure([Line("run", curve, 0, findings)]).layout.annotations
    assert [(mark.text, mark.x) for mark in marks] == [("replica_desync", 3), ("hang", 5)]


def test_a_constant_is_drawn_on_an_axis_of_its_own_size(data):
    run = WrittenRun(data, ranks=3).step(5, loss=0.004).end()
    axis = curve_figure([Line("all", loss_curve(data, run), 0)]).layout.yaxis
    assert axis.autorangeoptions.include == pytest.approx([0.002, 0.006])
