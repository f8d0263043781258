import pytest

from tests.support.writing import WrittenRun
from tracker.analysis.findings import Finding, Severity
from tracker.render.figures.curves import Line, curve_figure
from tracker.store import Store
from tracker.store.buckets import curves
from tracker.store.series import Quantity, Scope, Source

TURNS = """
import torch

class Critic(torch.nn.Linear): pass
class Maker(torch.nn.Linear): pass

models = {2.0: Critic(2, 1), 5.0: Maker(2, 1)}
optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models.values()]
for batch in torch.utils.data.DataLoader(torch.ones(6, 2)):
    for (level, model), optimizer in zip(models.items(), optimizers):
        optimizer.zero_grad()
        out = model(batch).sum()
        (out - out.detach() + level).backward()
        optimizer.step()
"""


def loss_curve(data, run, ranks=None):
    store = Store(data)
    store.sync()
    scope = Scope(run.id)
    return curves(store, scope, Quantity(Source.STEPS, "loss"), ranks)[0]


def test_several_ranks_are_a_mean_within_a_band(data):
    run = WrittenRun(data, ranks=3).step(2, loss=2.0, each={0: {"loss": 1.0}, 2: {"loss": 6.0}})
    figure = curve_figure([Line("all", loss_curve(data, run.end()), 0)])
    assert [list(trace.y) for trace in figure.data] == [[3, 3], [1, 1], [6, 6]]


def test_attempts_make_one_curve_even_where_the_optimizer_counts_no_steps(data):
    run = WrittenRun(data, ranks=1).step(4, loss=9.0)
    run.start(1, resumed_at=2).step(1, loss=8.0)  # ended before its first checkpoint
    run.start(1, resumed_at=2).step(3, loss=7.0)
    run.start(1, resumed_at=5).step(2, loss=6.0)
    whole, *undone = curve_figure([Line("run", loss_curve(data, run.end()), 0)]).data
    assert (list(whole.x), list(whole.y)) == ([1, 2, 3, 4, 5, 6, 7], [9, 9, 7, 7, 7, 6, 6])
    assert [(list(one.x), list(one.y)) for one in undone] == [([3, 4], [9, 9]), ([3], [8])]
    assert all(one.opacity < 1 for one in undone) and whole.opacity is None


def test_smoothing_leaves_the_spike_in_view(data):
    run = WrittenRun(data, ranks=1).step(20, loss=1.0).step(loss=11.0).step(20, loss=1.0).end()
    smooth, raw = curve_figure([Line("run", loss_curve(data, run), 0)], smoothing=0.9).data
    assert 2 < max(smooth.y) < 2.2
    assert max(raw.y) == 11


def test_alarms_are_marked_and_a_hang_is_marked_at_the_last_step(data):
    findings = [
        Finding("replica_desync", Severity.ERROR, "", "", step=3, job_step=3),
        Finding("hang", Severity.ERROR, "", "", step=6, job_step=6),
        Finding("loss_spike", Severity.INFO, "", "", step=2, job_step=2),
    ]
    curve = loss_curve(data, WrittenRun(data).step(5).end())
    marks = curve_figure([Line("run", curve, 0, findings)]).layout.annotations
    assert [(mark.text, mark.x) for mark in marks] == [("replica_desync", 3), ("hang", 5)]


def test_a_constant_is_drawn_on_an_axis_of_its_own_size(data):
    run = WrittenRun(data, ranks=3).step(5, loss=0.004).end()
    axis = curve_figure([Line("all", loss_curve(data, run), 0)]).layout.yaxis
    assert (axis.autorangeoptions.minallowed, axis.autorangeoptions.maxallowed) == pytest.approx(
        (0.002, 0.006)
    )


def test_a_long_curve_marks_a_finding_at_its_step_and_names_the_steps_of_a_mean(data):
    curve = loss_curve(data, WrittenRun(data).step(1801).end())
    finding = Finding("replica_desync", Severity.ERROR, "", "", step=4, job_step=4)
    figure = curve_figure([Line("run", curve, 0, [finding])])
    assert figure.layout.annotations[0].x == 4
    assert figure.data[0].text[1] == "over 4 to 6"


def test_models_that_take_turns_have_a_curve_each(data, launcher, tmp_path):
    script = tmp_path / "turns.py"
    script.write_text(TURNS)
    launcher.record(data, script)
    store = Store(data)
    run_id = store.resolve("latest").id
    found = curves(store, Scope(run_id, by_model=True), Quantity(Source.STEPS, "loss"))
    drawn = curve_figure([Line("run", curve, 0) for curve in found]).data
    steps = list(range(1, 7))
    assert [(line.name, list(line.x), set(line.y)) for line in drawn] == [
        ("Critic, run", steps, {2}),
        ("Maker, run", steps, {5}),
    ]
