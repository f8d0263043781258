"""The Model and Step time pages draw the figures of the tensors. In Chromium."""

import math

import pytest
from playwright.sync_api import expect

from tests.support.supervised import eventually
from tests.support.writing import WrittenRun
from tests.tracker.store.jobs import strategies
from tracker.runners.probe.norm_codes import pack_norms

ODD = "<b>odd</b> & 'é'"
NAMES = ("embed.weight", "block.0.weight", "block.0.bias", "block.1.weight", f"{ODD}.weight")
_CELLS = """(chart, name) => {
    const map = chart.data?.find((trace) => trace.type === "heatmap" && trace.name === name);
    const rows = chart.layout?.yaxis2?.ticktext;
    return map && Object.fromEntries(rows.map((row, y) => [row, Object.fromEntries(
        map.z[y].flatMap((z, x) =>
            z === null ? [] : [[map.customdata[y][x], map.text?.[y][x] ?? z]]))]));
}"""
_PLACE = """(chart, [x, row]) => {
    const {xaxis, yaxis2} = chart._fullLayout;
    const y = chart.layout.yaxis2.ticktext.indexOf(row);
    return {x: xaxis._offset + xaxis.d2p(x), y: yaxis2._offset + yaxis2.d2p(y)};
}"""


def cells(chart, name):
    """By row and step."""
    found = eventually(lambda: chart.evaluate(_CELLS, name))
    return {row: {int(step): value for step, value in own.items()} for row, own in found.items()}


def click(chart, step, row):
    place = chart.evaluate(_PLACE, [step, row])
    chart.hover(position=place, force=True)
    expect(chart.locator(".hovertext")).to_contain_text(row)
    chart.click(position=place, force=True)


def line(tab, title):
    return tab.chart(title).evaluate("({data: [{x, y}]}) => x.map((step, n) => [step, y[n]])")


def test_a_sharded_model_is_drawn_as_its_tensors_are_down_to_one_parameter(tab, served, launcher):
    run = launcher.record(served, strategies.__file__, "fsdp2", ranks=2).folder.id
    true, steps = strategies.from_the_tensors(), range(1, strategies.STEPS + 1)
    page = tab.open("model", run=run)
    chart = tab.chart("Gradient norm")
    drawn = cells(chart, "Gradient norm")
    assert list(drawn) == ["embed", "up", "down", "norm"]
    up = {step: math.hypot(true[step, "up.weight"][1], true[step, "up.bias"][1]) for step in steps}
    assert drawn["up"] == pytest.approx(up, rel=2e-3)
    assert list(cells(chart, "frozen")["norm"]) == list(steps)

    click(chart, 3, "up")
    tab.wait_for_chart("Gradient norm", "layout.yaxis2.ticktext == 'weight,bias'")
    expect(page.get_by_role("row", name="bias")).to_contain_text(f"{true[3, 'up.bias'][0]:.3g}")
    tab.drawn()
    click(chart, 3, "bias")
    titles = "Weight norm", "Gradient norm", "Update size", "Update / weight"
    titles = [*titles[:2], *(f"{title} (estimate, ± 9%)" for title in titles[2:])]
    for place, (title, error) in enumerate(zip(titles, (1e-4, 2e-3, 0.09, 0.09), strict=True)):
        tab.wait_for_chart(title, "data[0].type == 'scatter' && !layout.yaxis2")
        expected = {step: true[step, "up.bias"][place] for step in steps}
        assert {x: y for x, y in line(tab, title) if x} == pytest.approx(expected, rel=error)
    assert "parameter=up.bias" in page.url


def test_a_spike_names_its_first_layer_and_dead_and_broken_ones_look_different(tab, served):
    run = WrittenRun(served, names=NAMES)
    for step in range(1, 1001):
        spike = 64.0 if step == 337 else 1.0
        first = {335: 8.0, 336: 16.0}.get(step, spike / 4 if step == 337 else 1.0)
        norms = [math.nan if step == 600 else spike, first, 0.0, float(step < 900), None]
        run.step(loss=spike, grad_norms=pack_norms(norms))
    page = tab.open("model", run=run.id, step=337, scale="past")
    chart = tab.chart("Gradient norm")
    assert cells(chart, "Gradient norm")["embed"][337] == 64
    assert list(cells(chart, "NaN or infinite")["embed"]) == [600]
    assert list(cells(chart, "zero")["block.1"]) == list(range(900, 1001, 4))
    expect(page.get_by_text("norm of block.0 was 8× its past at step 335")).to_be_visible()
    expect(page.get_by_role("row", name=ODD)).to_contain_text("not measured")
    expect(chart.locator(".y2tick").last).to_have_text(ODD)

    run.step(4, grad_norms=pack_norms([128.0, 1.0, 1.0, 1.0, 1.0])).end()
    eventually(lambda: 128 in cells(chart, "Gradient norm")["embed"].values())
    tab.open("model", run=run.id, **{"from": 334, "to": 338})
    drawn = cells(tab.chart("Gradient norm"), "Gradient norm")["block.0"]
    assert [drawn[step] for step in range(334, 339)] == [1, 8, 16, 16, 1]


def test_an_old_run_shows_weight_norms_and_says_what_it_lacks(tab, served):
    run = WrittenRun(served).step(2, sample_count=None).end()
    tab.open("model", run=run.id)
    assert cells(tab.chart("Weight norm"), "Weight norm")["embed"] == {0: 0.5, 1: 1.5, 2: 2.5}
    page = tab.open("model", run=run.id, parameter="head.bias")
    expect(page.get_by_text("Gradient norm: not measured")).to_be_visible()
    page = tab.open("timing", run=run.id)
    expect(page.get_by_text("Samples could not be counted")).to_be_visible()


def test_step_time_is_drawn_by_phase_and_rank_with_samples_a_second(tab, served):
    fast, slow = ([data, 20_000, 40_000, 5_000, 34_000 - data, 1_000] for data in (4_000, 34_000))
    each = {0: {"phases": fast}, 1: {"phases": slow}}
    run = WrittenRun(served).step().step(3, each=each, sample_count=8, token_count=80).end()
    tab.open("timing", run=run.id)
    named = "(chart, axis) => Object.fromEntries(chart.data.map((bar) => [bar.name, bar[axis]]))"
    by_rank = tab.chart("Mean step by rank").evaluate(named, "x")
    assert by_rank["data"] + by_rank["waiting"] == pytest.approx([0.004, 0.034, 0.03, 0])
    by_step = tab.chart("Step time by phase").evaluate(named, "y")
    assert by_step["data"] == pytest.approx([0.019] * 3)
    assert sum(times[0] for times in by_step.values()) == pytest.approx(0.1)
    for title, rate in ("Samples a second", 160), ("Tokens a second", 1600):
        assert dict(line(tab, title)) == pytest.approx(dict.fromkeys((2, 3, 4), rate))
