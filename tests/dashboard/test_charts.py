"""Axes, groups, sections, saved views and downloads, as a user meets them. In Chromium."""

import csv
import io
import math
import re
import shutil

from PIL import Image
from playwright.sync_api import expect

from tests.dashboard.test_daily_use import HOSTILE, listed, log_metrics
from tests.dashboard.test_navigation import params, pick
from tests.dashboard.test_numbers import hovered
from tests.support.supervised import eventually
from tests.support.writing import WrittenRun
from tracker.dashboard.saved_views import SavedViews
from tracker.runners.probe.events import DefineMetricEvent, MediaEvent, RunEvent
from tracker.store import Store


def card(page, title):
    heading = page.get_by_role("heading", name=title, exact=True)
    return page.locator(".chart-card").filter(has=heading)


def download(page, title, kind):
    with page.expect_download() as started:
        card(page, title).get_by_role("button", name=kind).click()
    return started.value.suggested_filename, started.value.path().read_bytes()


def rows_of(page, title):
    return list(csv.DictReader(download(page, title, "CSV")[1].decode("utf-8-sig").splitlines()))


def test_a_metric_is_the_x_axis_of_a_chart_its_zoom_and_its_downloads(tab, served):
    run = WrittenRun(served, "=tokens", ranks=1)
    run.ranks[0].write(DefineMetricEvent(name="train/*", step_metric="tokens"))
    for step in range(1000):
        log_metrics(run, step, **{"train/loss": step % 7, "tokens": step * 4096, "lr": step * 1e-7})
    page = tab.open("metrics", run=run.end().id, metric=["metrics:train/loss", "metrics:lr"])
    tab.wait_for_chart("train/loss", "layout.xaxis.title.text == 'tokens'")
    rows = rows_of(page, "train/loss")
    assert [(row["run"], row["tokens"], row["value"]) for row in rows] == [
        ("'=tokens", str(step * 4096), str(step % 7)) for step in range(1000)
    ]
    name, content = download(page, "train/loss", "PNG")
    image = Image.open(io.BytesIO(content))
    assert (name, image.width, image.getpixel((0, 0))[3]) == ("train_loss.png", 2000, 255)
    assert len(image.getcolors(1 << 24)) > 10

    zoom = "(c, [a, b]) => Plotly.relayout(c, {'xaxis.range[0]': a, 'xaxis.range[1]': b})"
    tab.chart("train/loss").evaluate(zoom, [4096, 12288])
    tab.wait_for_chart("train/loss", "data[0].x == '4096,8192,12288' && data[0].y == '1,2,3'")
    tab.wait_for_chart("lr", "layout.xaxis.autorange && data[0].x.at(-1) == 999")

    pick(page, "X axis", "lr")
    tab.wait_for_chart("train/loss", "layout.xaxis.title.text == 'lr' && data[0].x.length > 600")
    tab.chart("train/loss").evaluate(zoom, [1.05e-6, 1.25e-6])
    tab.wait_for_chart("train/loss", "data[0].y == '3,4,5,6'")
    expect(hovered(tab.chart("train/loss"), 1.1e-6, 4)).to_contain_text("4 at 0.0000011")


def test_seeds_are_grouped_in_the_table_and_in_the_charts(tab, served):
    results = [(0.1, [1, 2]), (0.1, [3, 4]), (0.1, [8, math.nan]), (0.5, [7]), (None, [9, 9])]
    for seed, (lr, values) in enumerate(results):
        config = {"seed": seed, "sizes": [seed]} | ({"lr": lr} if lr else {})
        run = WrittenRun(served, f"grouped-{seed}", ranks=1, project="grouped", config=config)
        for step, value in enumerate(values):
            log_metrics(run, step, score=value)
        run.supervisor.write(RunEvent(summary={"score": values[-1]}))
        run.end()
    page = tab.open(project="grouped")
    pick(page, "Group by", "lr")
    page.keyboard.press("Escape")
    expect(listed(page)).to_have_text(["lr=0.1", "lr=0.5", "lr not set"])
    figures = ["3 ± 1.41 n=2 of 3, 1 not finite", "7 n=1", "9 n=1"]
    expect(page.locator("tbody td:last-child")).to_have_text(figures)
    page.get_by_role("link", name="lr=0.5", exact=True).click()
    expect(listed(page)).to_have_text(["lr=0.1", "lr=0.5", "grouped-3", "lr not set"])

    page.locator("thead").get_by_role("link", name="all").click()
    expect(page.get_by_text("5 selected")).to_be_visible()
    page.get_by_role("link", name="Overlay").click()
    names = ["lr=0.1 (3 runs)", "lr=0.5 (1 run)", "lr not set (1 run)"]
    expect(tab.chart("score").locator(".legendtext")).to_have_text(names)
    tab.drawn()
    expect(hovered(tab.chart("score"), 0, 4)).to_contain_text("mean 4 ± 3.61 at 0, 3 of 3 runs")
    pick(page, "Band", "Min to max")
    tab.wait_for_chart("score", "data[0].y == '4,3' && data[2].y == '1,2' && data[3].y == '8,4'")
    rows = rows_of(tab.drawn(), "score")
    assert [(row["group"], row["runs"], row["mean"]) for row in rows[:3]] == [
        ("lr=0.1", "3", "4"),
        ("lr=0.1", "2", "3"),
        ("lr=0.5", "1", "7"),
    ]
    with page.expect_download() as started:
        page.get_by_role("button", name="CSV").last.click()
    rows = list(csv.DictReader(started.value.path().read_text("utf-8-sig").splitlines()))
    assert rows[0] == {"name": "grouped-4", "seed": "4", "sizes": "[4]", "lr": "", "score": "9"}


def test_one_of_5000_keys_is_found_and_pinned(tab, served):
    run = WrittenRun(served, "wide", ranks=1)
    keys = {f"layer{layer}/k{n}": 100 * layer + n for layer in range(100) for n in range(50)}
    log_metrics(run, 0, **keys)
    page = tab.open("metrics", run=run.end().id, open="-")
    titles = page.locator(".chart-title h3")
    expect(page.get_by_text("Show more of 100 sections")).to_be_visible()
    expect(titles).to_have_count(0)
    page.get_by_role("link", name="layer2 50").click()
    expect(titles).to_have_text([f"layer2/k{n}" for n in range(12)])
    page.get_by_role("link", name="Next").click()
    tab.wait_for_chart("layer2/k23", "data[0].y == '223'")

    find = page.get_by_placeholder("Find among 5,000 metrics")
    find.fill("layer77 k49")
    find.press("Enter")
    expect(titles).to_have_text(["layer77/k49"])
    page.get_by_role("link", name="Pin", exact=True).click()
    expect(page.get_by_role("link", name="Unpin")).to_be_visible()
    find.fill("r99*k7")
    find.press("Enter")
    expect(titles).to_have_text(["layer77/k49", "layer99/k7"])
    tab.wait_for_chart("layer77/k49", "data[0].y == '7749'")


def test_a_link_to_logged_media_leads_to_their_page(tab, served):
    run = WrittenRun(served, ranks=1)
    for step in (1, 2):
        run.ranks[0].write(MediaEvent(step=step, key="said", kind="text", text=f"at step {step}!"))
    page = tab.open("metrics", run=run.end().id, media="said", at=1)
    expect(page.get_by_text("at step 1!")).to_be_visible()


def test_a_view_is_saved_opened_replaced_and_deleted(tab, served):
    runs = [WrittenRun(served, f"viewed-{n}", ranks=1).step(3).end() for n in range(2)]
    page = tab.open("metrics", run=[run.id for run in runs], metric="steps:loss", log=1)
    views, link = page.get_by_role("button", name="Views"), page.get_by_role("link", name=HOSTILE)
    views.click()
    page.get_by_label("Save this view as").fill(HOSTILE)
    page.get_by_role("button", name="Save view").click()
    expect(link).to_be_visible()

    shutil.rmtree(runs[1].folder.path)
    Store(served).rebuild()
    tab.open()
    views.click()
    expect(page.get_by_text("1 of its 2 runs deleted")).to_be_visible()
    link.click()
    expect(page.get_by_text("1 run in this URL cannot be shown")).to_be_visible()
    tab.wait_for_chart("Loss", "layout.yaxis.type == 'log' && data.length == 1")

    shutil.rmtree(runs[0].folder.path)
    WrittenRun(served, "viewed-later", ranks=1).step(2).end()
    tab.open("metrics", match="viewed-", metric="steps:lr")
    expect(tab.chart("Learning rate").locator(".legendtext")).to_have_text(["viewed-later"])
    views.click()
    pick(page, "Change a saved view", "onerror")
    page.get_by_role("button", name="Replace with this one").click()
    expect(link).to_have_attribute("href", re.compile("match=viewed-"))
    assert [view.parameters for view in SavedViews(served).read()[0]] == [params(page)]
    tab.drawn().get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No view is saved")).to_be_visible()
    assert page.evaluate("window.hit") is None


def test_config_against_result_is_drawn_once_it_comes_into_sight(tab, served):
    runs = [WrittenRun(served, ranks=1, config={"depth": n}).step(loss=n).end() for n in (1, 2)]
    tab.page.set_viewport_size({"width": 1400, "height": 400})
    chart = tab.open("metrics", run=[run.id for run in runs]).locator(".chart").last
    assert chart.evaluate("(chart) => chart.data") == []
    chart.scroll_into_view_if_needed()
    results = "(chart) => chart.data[0]?.dimensions.at(-1).ticktext"
    eventually(lambda: chart.evaluate(results) == ["1", "2"])


def test_a_drag_along_an_axis_picks_out_the_runs_of_a_sweep(tab, served):
    for width in range(11):
        config = {"width": 10 * width, "norm": ("rms", "layer")[width % 2]}
        run = WrittenRun(served, f"swept-{width:02}", ranks=1, project="swept", config=config)
        log_metrics(run, 0, score=10 - width)
        run.end()
    page = tab.open("metrics", match="project=swept", metric="-", result="score")
    chart = page.locator(".chart").last
    chart.scroll_into_view_if_needed()
    expect(chart.locator(".grip")).to_have_count(4)
    assert chart.locator("canvas").count() == 0
    labels, ticks = chart.evaluate("(chart) => chart.data.map(({text}) => text)")
    places = [label.partition("<")[0] for label in labels]
    assert sorted(places) == ["name", "norm", "score", "width"]
    assert [tick.strip() for tick in ticks[-6:]] == ["0", "2", "4", "6", "8", "10"]

    def scores():
        """Where the coloured lines meet the last axis."""
        shapes = chart.evaluate("(chart) => chart.layout.shapes")
        paths = "".join(one["path"] for one in shapes if one["line"]["color"].startswith("rgb("))
        return sorted(round(10 * float(y)) for y in re.findall(r"L1,([\d.]+)", paths))

    assert scores() == list(range(11))
    grip = chart.locator(".grip").nth(places.index("width"))
    height = grip.bounding_box()["height"]
    start, end = ({"x": 12, "y": height * (1 - width / 100)} for width in (15, 45))
    grip.drag_to(grip, source_position=start, target_position=end)
    eventually(lambda: scores() == [6, 7, 8])
    grip.click()
    eventually(lambda: scores() == list(range(11)))


def test_the_file_of_a_chart_is_served_only_while_its_page_shows_it(tab, served):
    run = WrittenRun(served, "filed", ranks=1).step(3).end()
    page = tab.open("metrics", run=run.id, metric="steps:loss")
    href = tab.chart("Loss").evaluate("(chart) => chart.options.csv.href")

    def status(link):
        return page.request.get(f"{tab.address}/{link}").status

    assert status(href) == 200
    assert status(href.replace("download/", "download/x")) == 404
    tab.go("logs", run=run.id)
    eventually(lambda: status(href) == 404)
