"""The map and the report tell what `tracker findings` tells, of real jobs, in Chromium."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.command_line import ROOT, CommandLine, torchrun

RESTARTED = Path(__file__).with_name("jobs") / "restarted.py"
REPLICAS = ROOT / "tests" / "tracker" / "detectors" / "jobs" / "replicas.py"
MAP = "Agreement and overflow"
RED_CELLS = """({data: [cells]}) => cells.text.flatMap((row, index) =>
    row.filter((text) => text.endsWith("differs")).map((text) => `${cells.y[index]}, ${text}`))"""
POINT = """(chart, [step, row]) => {
    const {xaxis, yaxis} = chart._fullLayout;
    return {x: xaxis._offset + xaxis.d2p(step), y: yaxis._offset + yaxis.d2p(row)};
}"""


def click(chart, step, row):
    chart.scroll_into_view_if_needed()
    point = chart.evaluate(POINT, [step, row])
    chart.hover(position=point, force=True)
    expect(chart.locator(".hovertext")).to_contain_text(f"step {step}")
    chart.click(position=point, force=True)


def red(rank, first, last):
    return [f"rank {rank}, step {step}: differs" for step in range(first, last + 1)]


@pytest.fixture(scope="module")
def restarted(served):
    """The findings of a job that torchrun restarted, and its report."""
    cli = CommandLine(served)
    cli("run", "--id", "restarted", "--", *torchrun(3, "--max-restarts=1", RESTARTED))
    cli("report", "restarted", "-o", "reports/")
    findings = json.loads(cli("findings", "restarted", "--json").stdout)
    return findings, cli.cwd / "reports" / "tracker-report-restarted.html"


@pytest.mark.parametrize("job", ["local_sgd", "joined", "local_sgd_by_hand"])
def test_a_drift_that_is_meant_shows_nothing_alarming(tab, served, launcher, job):
    run = launcher.record(served, REPLICAS, job, ranks=2).assessment
    [gap] = run.coverage.not_checked
    for screen in ("run", "ranks"):
        page = tab.open(screen, run=run.run_id)
        assert tab.chart(MAP).evaluate(RED_CELLS) == []
        expect(page.get_by_text("Not checked:")).to_contain_text(gap)
    expect(page.get_by_text("Nothing could be compared at")).to_be_visible()
    expect(page.get_by_role("heading", name="Drift")).to_have_count(0)
    expect(page.locator(".chart", has_text="diverged")).to_have_count(0)


@pytest.mark.parametrize(("strategy", "ranks"), [("fsdp", 2), ("tp-pp", 4)])
def test_shards_are_said_not_to_have_been_compared(tab, served, launcher, strategy, ranks):
    command = ["-m", "tracker.runners.reference", "--strategy", strategy, "--steps", 6]
    run = launcher.record(served, *command, ranks=ranks).assessment
    [gap] = [text.replace("`", "") for text in run.coverage.not_checked]
    page = tab.open("run", run=run.run_id)
    expect(page.get_by_text("Not checked:")).to_contain_text(gap)
    expect(page.locator(".card code")).to_have_text(["tracker compare"])
    click(tab.chart(MAP), 3, "rank 1")
    verdict = "Nothing could be compared" if ranks == 2 else "differs from its replicas"
    expect(page.get_by_text(f"{verdict} at step 3.")).to_be_visible()
    expect(page.get_by_text("Not checked:")).to_contain_text(gap)


@pytest.mark.parametrize("view", ["overview", "report"])
def test_a_restarted_job_has_one_story_and_one_step_count(tab, restarted, view):
    findings, report = restarted
    drifts = [f for f in findings if f["kind"] == "replica_desync"]
    assert [(f["attempt"], f["job_step"], f["ranks"]) for f in drifts] == [
        (0, 25, [2]),
        (1, 55, [1]),
    ]
    page = tab.page
    if view == "report":
        page.goto(report.as_uri())
        expect(page.locator(".chart:not(:has(.main-svg))")).to_have_count(0)
    else:
        tab.open("run", run="restarted")

    def chart(title):
        if view == "overview":
            return tab.chart(title)
        return page.locator("section", has=page.get_by_role("heading", name=title)).locator(
            ".chart"
        )

    expect(page.locator('[data-fact="Steps"]')).to_have_text("60")
    assert chart(f"{MAP}, attempt 0").evaluate(RED_CELLS) == red(2, 25, 45)
    assert chart(f"{MAP}, attempt 1").evaluate(RED_CELLS) == red(1, 55, 60)
    reach = "(chart) => Math.max(...chart._fullData.flatMap((line) => [...line.x]))"
    assert chart("Loss").evaluate(reach) == 60
    cards = page.locator(".finding")
    for drift in drifts:
        card = cards.filter(has_text=drift["summary"]).text_content()
        assert all(line in card for line in drift["evidence"]["details"])
    assert "last.pt (step 50)" in cards.filter(has_text=drifts[1]["summary"]).text_content()
    size = drifts[0]["evidence"]["norm_difference"]
    assert size > 10 * drifts[0]["evidence"]["first_norm_difference"]
    assert f"{size:.2g}" in cards.filter(has_text=drifts[0]["summary"]).text_content()
    assert cards.filter(has_text="crash").text_content().count("Traceback (most recent") == 1
    assert "`" not in "".join(page.locator(".card").all_text_contents())
    if view == "report":
        drift = chart("bias. Drift").first.evaluate("(chart) => chart._fullData[0].y.at(-1)")
        assert drift == pytest.approx(size)
        low, high = chart("Learning rate").evaluate("(chart) => chart._fullLayout.yaxis.range")
        assert 0 < low < 1e-3 < high < 2e-3


def test_a_click_on_the_map_opens_that_attempt_at_that_step(tab, restarted):
    page = tab.open("run", run="restarted")
    click(tab.chart(f"{MAP}, attempt 1"), 57, "rank 1")
    expect(page.get_by_text("Replicas of 1 parameter differ at step 57.")).to_be_visible()
    expect(page.locator(".short tbody td")).to_have_text(["bias", "rank 1"])
    tab.drawn()
    click(tab.chart(f"{MAP}, attempt 1"), 43, "rank 2")
    expect(page.get_by_text("No parameter differs from its replicas at step 43.")).to_be_visible()

    page = tab.open("run", run="restarted")
    click(tab.chart(f"{MAP}, attempt 0"), 43, "rank 2")
    expect(page.get_by_text("Replicas of 1 parameter differ at step 43.")).to_be_visible()
    expect(page.locator(".short tbody td")).to_have_text(["bias", "rank 2"])
