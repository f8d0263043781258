"""The numbers of the Metrics page's charts and downloads, without a browser."""

import csv
import io
import json
import math
import re
import statistics
import sys

import numpy as np
import plotly.graph_objects as go
import pytest

from tests.support.command_line import ROOT
from tests.support.wandb_client import QUIET, offline_environment
from tests.support.writing import WrittenRun
from tracker.dashboard import sections
from tracker.render.figures import chart_data, style
from tracker.render.figures.overlay_figures import Member, OverlayFigures
from tracker.render.figures.overlays import Overlays
from tracker.runners.probe.events import DefineMetricEvent, MetricsEvent
from tracker.store import Store
from tracker.store.series import assessments

NAN = math.nan


def log(run, step, rank=0, source="tracker", **values):
    event = MetricsEvent(step=step, train_step=run.steps, source=source, values=values)
    run.ranks[rank].write(event)


def curve(data, values, name="run", **description):
    """A run that has logged `y`, given by step."""
    run = WrittenRun(data, name, ranks=1, **description)
    for step, value in values.items():
        log(run, step, y=value)
    return run


def overlays_of(data):
    store = Store(data)
    store.sync()
    runs = assessments(store, [run.id for run in store.runs()[::-1]])
    return store, runs, Overlays(store, runs)


def draw(data, *charts, x="", window=None, ranks=None, spread=None):
    """With a `spread`, the runs of one name are a group."""
    store, runs, overlays = overlays_of(data)
    members = {run.run_id: Member(run.description.name, style.BLUE, run) for run in runs}
    axis = x and f"metrics:{x}"
    plans = [
        overlays.plan(name if ":" in name else f"metrics:{name}", axis, {axis or "step": window})
        for name in charts
    ]
    figures = OverlayFigures(store, members, ranks)
    found = list(figures.of_groups(plans, spread) if spread else figures.of_runs(plans))
    return found if len(found) > 1 else found[0]


def points(drawn, trace=0):
    line = drawn.figure.data[trace]
    return list(zip(line.x.tolist(), line.y.tolist(), strict=True))


def downloaded(figure, *columns):
    rows = list(csv.DictReader(io.StringIO(chart_data.csv_of(figure).decode("utf-8-sig"))))
    return [tuple(row[column] for column in columns) for row in rows]


## Another metric as the x axis


def test_a_value_takes_the_x_of_its_step_or_the_last_before(data):
    run = WrittenRun(data, ranks=1)
    log(run, 0, y=9.0)
    log(run, 1, y=1.0, tokens=10.0)
    log(run, 2, y=2.0)
    log(run, 2, tokens=20.0)  # later in the same step
    log(run, 3, tokens=30.0)
    log(run, 4, y=3.0)
    for tokens in (40.0, 50.0):  # several calls at one step
        log(run, 5, y=tokens / 10, tokens=tokens)
    log(run, 6, y=9.0, tokens=NAN)
    drawn = draw(data, "y", x="tokens")
    assert points(drawn) == [(10, 1), (20, 2), (30, 3), (40, 4), (50, 5)]
    assert drawn.notes == ["Left out, with no `tokens`: 2 values."]
    rows = downloaded(drawn.figure, "step", "tokens", "value")
    assert rows[:2] == [("0", "", "9"), ("1", "10", "1")] and len(rows) == 7


def test_other_ranks_other_loggers_and_the_probe_are_paired_by_the_optimizers_steps(data):
    run = WrittenRun(data)
    for step in range(1, 4):
        run.step(loss=float(step))
        log(run, 100 * step, source="lightning", theirs=float(step))
        log(run, step - 1, source="wandb", tokens=10.0 * step)
        log(run, 7 * step, rank=1, source="wandb", far=float(step))
    log(run, 3, source="wandb", tokens=35.0)  # after one more batch, but no more updates
    for drawn in draw(data, "theirs", "far", "steps:loss", x="tokens"):
        assert points(drawn) == [(10, 1), (20, 2), (30, 3)]


def test_each_rank_has_its_own_x_if_it_logs_one(data):
    run = WrittenRun(data).step()
    for rank in (0, 1):
        log(run, 0, rank, y=1.0, tokens=10.0 + rank)
    drawn = draw(data, "y", x="tokens", ranks=[0, 1])
    assert [points(drawn, rank) for rank in (0, 1)] == [[(10, 1)], [(11, 1)]]


def test_an_x_that_repeats_has_a_mean_within_a_band(data):
    run = WrittenRun(data, ranks=1)
    for step, y in enumerate([1.0, 2.0, 6.0, 4.0, 6.0, 8.0]):
        log(run, step, y=y, **({} if step % 3 else {"epoch": step / 3}))
    drawn = draw(data, "y", x="epoch")
    assert [list(trace.y) for trace in drawn.figure.data] == [[3, 6], [1, 4], [6, 8]]


@pytest.mark.parametrize(
    ("resumed", "lines"),
    [
        ({3: 30, 4: 40}, [([10, 20, 30, 40], [1, 1, 2, 2], None), ([30], [1], 0.45)]),
        ({4: 10, 5: 20}, [([10, 20, 30], [1, 1, 1], None), ([10, 20], [2, 2], None)]),
    ],
    ids=["steps are taken again", "only the count starts afresh"],
)
def test_an_x_goes_back_after_a_resume(data, resumed, lines):
    run = WrittenRun(data, ranks=1)
    for step in (1, 2, 3):
        log(run, step, y=1.0, tokens=10.0 * step)
    run.start(1)
    for step, tokens in resumed.items():
        log(run, step, y=2.0, tokens=tokens)
    traces = draw(data, "y", x="tokens").figure.data
    assert [(list(one.x), list(one.y), one.opacity) for one in traces] == lines


@pytest.mark.parametrize("unit", [1e-7, 1e9])
def test_a_long_curve_keeps_its_spike_and_a_zoom_has_every_point(data, unit):
    run = WrittenRun(data, ranks=1)
    for step in range(3000):
        log(run, step, y=50.0 if step == 1234 else 1.0, tokens=step * unit)
    whole = draw(data, "y", x="tokens")
    assert len(points(whole)) < 700 and (1234 * unit, 50) in points(whole)
    assert whole.figure.layout.xaxis.autorangeoptions.include is None
    assert len(downloaded(whole.figure, "value")) == 3000
    near = draw(data, "y", x="tokens", window=(1232.5 * unit, 1235.5 * unit))
    assert [x for x, _ in points(near)] == [step * unit for step in range(1232, 1237)]
    assert downloaded(near.figure, "step") == [("1233",), ("1234",), ("1235",)]


def test_a_defined_axis_is_taken_only_if_no_run_is_left_out_for_it(data):
    run = WrittenRun(data, ranks=1)
    run.ranks[0].write(DefineMetricEvent(name="*", step_metric="tokens"))
    log(run, 1, y=1.0, own=1.0, tokens=10.0)
    curve(data, {1: 2.0})
    shared, own, tokens = draw(data, "y", "own", "tokens")
    assert [one.plan.x_title for one in (shared, own, tokens)] == ["step", "tokens", "step"]
    assert shared.notes == ["By step, since not every run has logged `tokens`."]
    assert draw(data, "y", x="tokens").notes == ["Left out, with no `tokens`: 1 run."]


DEFINES = """
run = wandb.init(job_type="eval", settings=quiet)
wandb.define_metric("val/*", step_metric=wandb.define_metric("epoch", hidden=True))
run.define_metric("*", "tokens")
run.define_metric("val/exact", step_metric="epoch", step_sync=False)
run.define_metric("val/loss", summary="min")
run.define_metric("back", hidden=True)
run.define_metric("back", overwrite=True)
run.log({"tokens": 10, "epoch": 1, "back": 1, "val/exact": 2})
run.log({"val/loss": 3, "val/exact": 4})
run.finish()
"""


@pytest.mark.parametrize("library", ["wandb", "tracker"])
def test_define_metric_sets_the_axes(data, cli, tmp_path, library):
    script = tmp_path / "train.py"
    script.write_text(QUIET.replace("import wandb", f"import {library} as wandb") + DEFINES)
    with offline_environment(tmp_path) as offline:
        cli("run", "--", sys.executable, script, env=offline | {"WANDB_MODE": "offline"})
    found = draw(data, "back", "val/loss", "val/exact")
    assert [(one.plan.x_title, points(one)) for one in found] == [
        ("tokens", [(10, 1)]),
        ("epoch", [(1, 3)]),
        ("epoch", [(1, 2)]),
    ]
    store, _, overlays = overlays_of(data)
    assert list(filter(overlays.is_hidden, overlays.charts)) == ["metrics:epoch"]
    assert store.runs()[0].config == {"job_type": "eval"}


def test_the_guides_query_gives_the_pairs_that_its_script_draws(data, cli, tmp_path):
    guide = (ROOT / "docs/charts.md").read_text(encoding="utf-8")
    script, query, shown = re.findall(r"```\w+\n(.*?)```", guide, re.DOTALL)[:3]
    (tmp_path / "train.py").write_text(script)
    cli("run", "--", sys.executable, tmp_path / "train.py")
    assert cli.here("sql", query).stdout == shown
    pairs = [tuple(map(float, line.split())) for line in shown.splitlines()[1:]]
    train, val = draw(data, "train/loss", "val/loss")
    assert (points(train), points(val)) == (pairs, [(0, 0.75), (1, 0.375)])


## Groups


def test_a_group_counts_each_run_once_and_only_where_it_has_a_finite_value(data):
    curve(data, {0: 1.0, 10: 2.0, 20: 3.0, 30: 4.0})
    curve(data, {0: 3.0, 10: NAN, 20: 5.0})
    curve(data, {5: 10.0, 15: 20.0})
    wide = WrittenRun(data, ranks=3)
    for rank, y in enumerate([7.0, 8.0, 12.0]):
        log(wide, 0, rank, y=y)
    log(WrittenRun(data, ranks=1), 0, other=1.0)
    behind = {0: [1, 3, 9], 5: [1.5, 10], 10: [2, 15], 15: [2.5, 20], 20: [3, 5], 30: [4]}
    means = [statistics.mean(values) for values in behind.values()]
    spreads = [statistics.stdev(values) if values[1:] else 0 for values in behind.values()]

    figure = draw(data, "y", spread="std").figure
    mean, _, low, high, cross = figure.data
    assert (mean.name, list(mean.x), list(cross.x)) == ("run (4 runs)", list(behind), [10])
    assert list(mean.y) == pytest.approx(means)
    assert list((high.y - low.y) / 2) == pytest.approx(spreads)
    assert (mean.text[4], mean.text[5]) == ("± 1.41 at 20, 2 of 4 runs", "at 30, 1 of 4 runs")
    rows = downloaded(figure, "step", "runs", "mean", "std", "min", "max")
    assert rows[4:] == [("20", "2", "4", repr(2**0.5), "3", "5"), ("30", "1", "4", "", "4", "4")]

    _, _, low, high, _ = draw(data, "y", spread="range").figure.data
    assert list(zip(low.y, high.y, strict=True)) == [(min(v), max(v)) for v in behind.values()]
    _, _, low, high, _ = draw(data, "y", spread="stderr").figure.data
    assert (high.y[0] - low.y[0]) / 2 == pytest.approx(spreads[0] / 3**0.5)


def test_a_group_leaves_out_steps_that_were_taken_again_at_any_zoom(data):
    curve(data, dict.fromkeys(range(1, 7), 1.0))
    resumed = curve(data, dict.fromkeys(range(1, 7), 3.0)).start(1)
    log(resumed, 3, y=5.0)
    assert points(draw(data, "y", spread="std")) == [(1, 2), (2, 2), (3, 3), (4, 1), (5, 1), (6, 1)]
    assert points(draw(data, "y", spread="std", window=(5, 6))) == [(5, 1), (6, 1)]


def test_long_runs_at_other_steps_have_a_true_mean_and_a_full_download(data):
    curve(data, {step: float(step) for step in range(0, 4000, 2)})
    curve(data, {step: step + 10.0 for step in range(1, 3000, 3)})
    figure = draw(data, "y", spread="std").figure
    x, y = figure.data[0].x, figure.data[0].y
    assert len(x) <= 601
    assert y[(x > 10) & (x < 2990)] == pytest.approx(x[(x > 10) & (x < 2990)] + 5)
    assert y[x > 3010] == pytest.approx(x[x > 3010])
    rows = np.array(downloaded(figure, "step", "mean", "runs"), float)
    assert rows[:, 0].tolist() == sorted({*range(0, 4000, 2), *range(1, 3000, 3)})
    assert rows[:, 1] == pytest.approx(rows[:, 0] + 5 * (rows[:, 2] - 1))


@pytest.mark.parametrize("spread", [None, "std"])
def test_a_chart_with_nothing_finite_or_nothing_in_view_is_empty(data, spread):
    curve(data, {1: NAN, 2: math.inf})
    assert list(draw(data, "y", spread=spread).figure.data[-1].x) == [1, 2]
    figure = draw(data, "y", spread=spread, window=(5, 6)).figure
    assert (figure.data, downloaded(figure)) == ((), [])


## Sections and downloads


def test_keys_are_in_sections_by_prefix_and_one_query_draws_those_shown(data, monkeypatch):
    keys = ["a/x10", "a/x2", "a/b/c", "eval.top", "map@0.5", "odd[1]", "secret"]
    run = WrittenRun(data, ranks=1).step()
    run.ranks[0].write(DefineMetricEvent(name="secret", hidden=True))
    log(run, 1, **dict.fromkeys(keys, 1.0))
    _, _, overlays = overlays_of(data)

    def found(search):
        listed = sections.sections(overlays, search, ["steps:lr"])
        return [(one.name, [name.partition(":")[2] for name in one.charts]) for one in listed]

    assert found("") == [
        ("training", ["loss", "step_time"]),
        ("a/", ["a/b/c", "a/x2", "a/x10"]),
        ("eval/", ["eval.top"]),
        ("logged", ["map@0.5", "odd[1]"]),
        ("hidden", ["secret"]),
    ]
    assert (found("A/*1 x"), found("[1]")) == ([("a/", ["a/x10"])], [("logged", ["odd[1]"])])
    queries, frame = [], Store.frame
    monkeypatch.setattr(Store, "frame", lambda *given: queries.append(given) or frame(*given))
    assert [points(one) for one in draw(data, "steps:loss", *keys)] == [[(1, 1)]] * 8
    assert len(queries) == 1


def test_text_stays_text_in_a_download_and_nan_stays_nan(data):
    odd = '=cmd|"it\'s",\n$1\0'
    run = WrittenRun(data, "@sum", ranks=1)
    log(run, 1, **{odd: NAN, "+x": -2.0})
    drawn = draw(data, f"metrics:{odd}", x="+x")
    assert downloaded(drawn.figure, "run", "key", "'+x", "value") == [
        ("'@sum", f"'{odd}", "-2", "nan")
    ]
    assert chart_data.csv_name("../a/b é\n", drawn.figure) == "a_b_é.csv"


def test_any_other_chart_gives_what_it_draws_under_its_labels():
    bars = go.Figure(go.Bar(x=[0], y=[0.5], name=style.plain("=a<b")))
    bars.update_xaxes(**style.ticks(["-1+1"]))
    assert downloaded(bars, "line", "x", "y") == [("'=a<b", "'-1+1", "0.5")]
    cells = go.Figure(go.Heatmap(x=np.array([5, 6]), z=np.array([[1.5, 2.5]]), text=[["a", "b"]]))
    for figure in (cells, go.Figure(json.loads(cells.to_json()))):  # the second has packed arrays
        found = downloaded(figure, "x", "y", "z", "text")
        assert found == [("5", "0", "1.5", "a"), ("6", "0", "2.5", "b")]
    assert downloaded(go.Figure(go.Pie(labels=["a"], values=[3])), "x", "y") == [("a", "3")]


@pytest.mark.parametrize("spread", [None, "std"])
def test_past_the_limit_a_download_is_what_is_drawn_and_says_so(data, monkeypatch, spread):
    monkeypatch.setattr(chart_data, "MAX_POINTS", 2)
    curve(data, {1: 1.0, 2: 2.0, 3: 3.0})
    drawn = draw(data, "y", spread=spread)
    assert chart_data.csv_name("y", drawn.figure) == "y-as-drawn.csv"
    assert drawn.notes[0].startswith("Over 2 values")
    assert downloaded(drawn.figure, "x", "y")[:3] == [(f"{n}.0", f"{n}.0") for n in (1, 2, 3)]
