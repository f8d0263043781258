"""Each number is the one that was logged, and what a page leaves out is said. In Chromium."""

import math

from playwright.sync_api import expect

from tests.dashboard.test_daily_use import listed, log_metrics
from tests.dashboard.test_navigation import pick
from tests.support.writing import WrittenRun
from tracker.runners.probe.events import MetricsEvent, RunEvent

_PLACE = """(chart, [x, y]) => {
    const {xaxis, yaxis} = chart._fullLayout;
    return {x: xaxis._offset + xaxis.d2p(x), y: yaxis._offset + yaxis.d2p(y)};
}"""
TRAINS = """
import sys, torch
from torch import nn

torch.manual_seed(0)
widths = {"usual": [8, 16, 16, 16, 4], "wider": [8, 16, 16, 16, 5], "other": [8, 6, 3]}[sys.argv[1]]
layers = [nn.Linear(a, b) for a, b in zip(widths, widths[1:])]
model = nn.ModuleDict({"vit" if sys.argv[1] == "other" else "gpt": nn.Sequential(*layers)})
if sys.argv[1] == "wider":
    nn.init.normal_(layers[0].weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(torch.ones(4, 8)):
    optimizer.zero_grad()
    next(iter(model.values()))(batch).square().mean().backward()
    optimizer.step()
"""


def hovered(chart, x, y):
    chart.hover(position=chart.evaluate(_PLACE, [x, y]), force=True)
    return chart.locator(".hovertext")


def test_a_spike_is_hovered_at_its_step_and_a_zoom_between_points_has_a_line(tab, served):
    run = WrittenRun(served)
    for step in sorted({*range(0, 50_000, 20), 31_337}):
        for rank, log in enumerate(run.ranks):
            values = {"v": 9.5 if (rank, step) == (1, 31_337) else 1.0}
            log.write(MetricsEvent(step=step, values=values))
    run.end()
    tab.open("metrics", run=run.id)
    expect(hovered(tab.chart("v"), 31_337, 9.5)).to_contain_text("max 9.5 at 31,337, rank 1")
    tab.open("metrics", run=run.id, rank=1, smoothing=90)
    expect(hovered(tab.chart("v"), 31_337, 9.5)).to_contain_text("9.5 at 31,337")
    tab.open("metrics", run=run.id, **{"from": 103, "to": 112})
    tab.wait_for_chart("v", "data[0].x.join() == '100,120' && layout.xaxis.range == '103,112'")


def test_a_sweep_is_searched_sorted_ticked_and_charted_whole(tab, served):
    for seed in range(36):
        run = WrittenRun(served, f"seed={seed}", ranks=1, project="seeds")
        run.supervisor.write(RunEvent(summary={"accuracy": math.nan if seed == 5 else seed / 40}))
        log_metrics(run, 1, accuracy=seed / 40)
        run.end()
    page = tab.open(project="seeds", q="seed=1")
    expect(listed(page)).to_have_text(["seed=1"])
    tab.open(project="seeds", q="acuracy>0")
    expect(page.get_by_text("Did you mean accuracy?")).to_be_visible()
    tab.open(project="seeds", sort="-summary.accuracy")
    assert listed(page).all_inner_texts()[::35] == ["seed=35", "seed=5"]
    page.get_by_role("link", name="all", exact=True).click()
    expect(page.get_by_text("36 selected")).to_be_visible()
    page.get_by_role("link", name="Overlay").click()
    tab.wait_for_chart("accuracy", "data.length == 36")

    tab.open(
        "sql",
        q="SELECT 'same' AS name, if(n < 3, [0.73, 3.73, 4.36][n + 1], 0) FROM range(120) t(n)",
    )
    tops = "(chart) => chart.calcdata[0].slice(0, 3).map((bar) => [bar.p, bar.b, bar.s])"
    assert page.locator(".chart").evaluate(tops) == [[0, 0, 0.73], [1, 0, 3.73], [2, 0, 4.36]]
    expect(page.get_by_text("The chart has the first 100 of 120 bars.")).to_be_visible()


def test_a_logged_loss_shares_the_chart_of_a_recorded_one(tab, served):
    recorded = WrittenRun(served, "recorded", ranks=1).step(2)
    log_metrics(recorded, 2, accuracy=0.5)
    logged = WrittenRun(served, "logged", ranks=0)
    for step in (1, 2):
        values = {"loss": 3.0 / step, "Accuracy": 0.25}
        logged.supervisor.write(MetricsEvent(step=step, values=values, source="import"))
    page = tab.open("metrics", run=[recorded.end().id, logged.end().id])
    for title in ("Loss", "Accuracy"):
        expect(tab.chart(title).locator(".legendtext")).to_have_text(["recorded", "logged"])
    tab.wait_for_chart("Loss", "data.map((line) => line.y.join()).join(' ') == '1,0.5 3,1.5'")
    expect(page.get_by_role("heading", name="loss", exact=True)).to_have_count(0)


def test_a_comparison_tells_its_findings_apart_and_other_models_from_both(
    tab, served, launcher, tmp_path
):
    script = tmp_path / "train.py"
    script.write_text(TRAINS)
    for kind in ("usual", "wider", "other"):
        launcher.record(served, script, kind, name=f"model-{kind}")
    page = tab.open("compare", reference="model-usual", candidate="model-wider")
    cards = page.locator(".card.finding")
    chips = [card.locator(".chips code").all_inner_texts() for card in cards.all()]
    assert chips == [["gpt.3.weight", "gpt.3.bias"], ["gpt.0.weight"]]
    expect(cards.get_by_text("Advice")).to_have_count(2)
    pick(page, "Candidate", "model-other")
    expect(cards.locator(".summary")).to_contain_text(["The runs train different models"])
    expect(page.locator('[data-fact="Verdict"]')).to_have_text("Inconclusive")
    expect(page.get_by_role("heading", name="Difference in")).to_have_count(0)
