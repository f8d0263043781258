"""The dashboard on a good day, in Chromium."""

import base64
import csv
import re

from playwright.sync_api import expect

from tests.support.supervised import eventually
from tests.support.writing import WrittenRun
from tracker.runners.probe.events import ConsoleEvent, MediaEvent, MetricsEvent, SystemEvent
from tracker.store import Store

HOSTILE = '<img src=x onerror="window.hit=1"> **b** [a](http://127.0.0.1/x) :red[r] $x$'
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
)


def log_metrics(run, step, **values):
    run.ranks[0].write(MetricsEvent(step=step, train_step=step, values=values))


def listed(page):
    return page.locator("tbody td:nth-child(2) a")


def test_runs_are_searched_sorted_and_overlaid(tab, served):
    for name, lr in (("slow", 0.001), ("fast", 0.01), ("wild", 0.5)):
        run = WrittenRun(served, name, project="sweep", config={"lr": lr}).step(20)
        log_metrics(run, 20, accuracy=lr * 10)
        run.end()
    page = tab.open(project="sweep")
    page.get_by_placeholder("Search").fill("lr<0.1")
    page.get_by_placeholder("Search").press("Enter")
    expect(listed(page)).to_have_count(2)
    page.get_by_role("link", name="Run", exact=True).click()
    expect(page.get_by_role("link", name="Run ↑")).to_be_visible()
    expect(listed(page)).to_have_text(["fast", "slow"])

    for count, name in enumerate(("slow", "fast"), 1):
        page.get_by_label(f"Select {name}").click()
        expect(page.get_by_text(f"{count} selected")).to_be_visible()
    page.get_by_role("link", name="Overlay").click()
    expect(tab.chart("Loss").locator(".legendtext")).to_have_text(["fast", "slow"])
    tab.wait_for_chart("accuracy", "data.map((line) => line.y[0]).join() == '0.1,0.01'")
    expect(page.get_by_role("heading", name="Config against result")).to_be_visible()

    page.get_by_text("Log scale").click()
    expect(page).to_have_url(re.compile("log=1"))
    page.reload()
    tab.wait_for_chart("Loss", "layout.yaxis.type == 'log'")


def test_a_live_run_grows_and_keeps_its_zoom(tab, served):
    run = WrittenRun(served, "growing").step(40, grad_norm=1.0)
    page = tab.open("run", run="growing")
    steps = page.locator('[data-fact="Steps"]')
    expect(steps).to_have_text("40")
    run.step(10)
    expect(steps).to_have_text("50")
    tab.wait_for_chart("Loss", "data[0].x.at(-1) == 50")

    tab.chart("Loss").evaluate(
        "(c) => Plotly.relayout(c, {'xaxis.range[0]': 10, 'xaxis.range[1]': 20})"
    )
    expect(page).to_have_url(re.compile("from=10&to=20"))
    run.step(10).end()
    expect(steps).to_have_text("60")
    for title in ("Loss", "Gradient norm"):
        tab.wait_for_chart(title, "layout.xaxis.range.join() == '10,20' && data[0].x.at(-1) == 20")
    page.get_by_role("button", name="Reset zoom").click()
    tab.wait_for_chart("Loss", "data[0].x.at(-1) == 60")


def test_a_run_is_renamed_noted_and_archived(tab, served):
    run = WrittenRun(served, "before").step(2).end()
    page = tab.open("run", run=run.id)
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Name", exact=True).fill("after")
    page.get_by_label("Notes").fill("kept for the paper")
    page.get_by_text("Archived", exact=True).click()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("heading", name="after")).to_be_visible()
    row = Store(served).run(run.id)
    assert (row.name, row.notes, row.archived) == ("after", "kept for the paper", True)


def test_a_query_is_answered_drawn_and_downloaded(tab, served):
    run = WrittenRun(served, "=1+1").step(4).end()
    page = tab.open("sql", q="DROP VIEW steps")
    expect(page.get_by_text("The store is read-only")).to_be_visible()
    page.get_by_label("Query").fill(
        "SELECT name, rank, step, loss FROM steps JOIN runs USING (run_id) "
        f"WHERE run_id = '{run.id}' ORDER BY ALL"
    )
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator(".answer tbody tr")).to_have_count(8)
    expect(page.locator(".chart .legendtext")).to_have_text(["0", "1"])
    tab.drawn()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    rows = list(csv.reader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert rows[:3:2] == [["name", "rank", "step", "loss"], ["'=1+1", "0", "2", "0.5"]]


def test_recorded_text_stays_text_on_every_page(tab, served):
    about = {"project": HOSTILE, "notes": HOSTILE, "tags": [HOSTILE], "config": {HOSTILE: HOSTILE}}
    run = WrittenRun(served, HOSTILE, ranks=3, names=("a", HOSTILE), **about).step(2)
    run.step(2, drifted=[1])
    log_metrics(run, 1, **{HOSTILE: 1.0})
    run.ranks[0].write(ConsoleEvent(stream="stdout", lines=[HOSTILE]))
    run.ranks[0].write(MediaEvent(step=1, key=HOSTILE, kind="text", text=HOSTILE))
    run.ranks[0].write(SystemEvent(values={"cpu_percent": 50}))
    run.end()
    page = tab.open("run", run=run.id)
    for name in ("Metrics", "Ranks", "Hang", "Logs", "System", "Runs"):
        expect(page.get_by_text(HOSTILE).first).to_be_visible()
        page.get_by_role("link", name=name, exact=True).first.click()
        eventually(lambda name=name: page.title() == name)
        tab.drawn()
        assert page.locator('img[src="x"], a[href$="/x"], .katex').count() == 0
    assert page.evaluate("window.hit") is None


def test_output_is_filtered_by_rank(tab, served):
    run = WrittenRun(served, "talkative").step(2)
    for rank, log in enumerate(run.ranks):
        log.write(ConsoleEvent(stream="stdout", lines=[f"\x1b[1mhello {rank}", "bye"]))
    run.end()
    page = tab.open("logs", run=run.id, rank=1, q="HELLO")
    expect(page.locator(".console .line span:last-child")).to_have_text(["hello 1"])


def test_a_link_to_an_unknown_run_says_so(tab, served):
    WrittenRun(served).end()
    expect(tab.open("run", run="nothing").get_by_text("no run 'nothing'")).to_be_visible()
