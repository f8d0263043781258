"""Every page on a phone, in both themes and with nothing to show; a run's colour. In Chromium."""

import contextlib
import re
import shutil
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.dashboard.test_numbers import _PLACE
from tests.support.browser import Tab, serving
from tests.support.supervised import eventually
from tests.support.writing import WrittenRun
from tracker.dashboard import menu
from tracker.runners.probe.events import (
    AlertEvent,
    ConsoleEvent,
    MetricsEvent,
    RunEvent,
    SystemEvent,
)

PHONE = {"viewport": {"width": 390, "height": 664}, "is_mobile": True, "has_touch": True}
LONG = "llama_70b_sft_long_context_" * 3
_FAULTS = Path(__file__).with_name("legibility.js").read_text()
_BACKGROUND = "(one, pseudo) => getComputedStyle(one, pseudo).backgroundColor"


def visit(tab, title):
    link = tab.page.get_by_role("navigation").get_by_role("link", name=title, exact=True)
    link.click()
    expect(link).to_have_attribute("aria-current", "page")
    return tab.drawn()


def swipe(page, chart):
    """Scrolls the page a little, with a finger that starts on the chart."""
    area, main = chart.locator(".nsewdrag"), page.get_by_test_id("stMain")
    area.evaluate("(one) => one.scrollIntoView({block: 'center'})")
    box, before = area.bounding_box(), main.evaluate("(main) => main.scrollTop")
    x, y = box["x"] + 80, box["y"] + box["height"] - 10
    touch = page.context.new_cdp_session(page)
    # It rests before it lifts, so that the page does not glide on.
    for moved, kind in enumerate(["touchStart", *["touchMove"] * 12, "touchEnd"]):
        at = {"x": x + 2 * min(moved, 6), "y": y + 8 * min(moved, 6)}
        points = [] if kind == "touchEnd" else [at]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    eventually(lambda: main.evaluate("(main) => main.scrollTop") < before - 10)


def recorded(served, name, ranks=2, lr=0.1):
    """A run that has something for most pages, with long names wherever a name goes."""
    names = (f"{LONG}.weight", f"{LONG}.bias", "head.weight")
    run = WrittenRun(served, name, ranks, names, project=LONG, tags=[LONG], config={LONG: lr})
    run.step(4, grad_norm=2.0).step(4, drifted=[1], grad_norm=2.0)
    run.ranks[0].write(MetricsEvent(step=1, values={f"{LONG}/{LONG}": 0.5}))
    run.ranks[0].write(ConsoleEvent(stream="stderr", lines=[LONG]))
    run.ranks[0].write(SystemEvent(values={"cpu_percent": 50.0}))
    run.ranks[0].write(AlertEvent(title=LONG, text=LONG, severity="warning"))
    run.supervisor.write(RunEvent(summary={LONG: 0.5}))
    return run.end()


@pytest.mark.parametrize(
    ("scheme", "device", "background"),
    [
        pytest.param("dark", PHONE, "rgb(18, 21, 27)", id="dark phone"),
        pytest.param("light", {}, "rgb(255, 255, 255)", id="light", marks=pytest.mark.heavy),
    ],
)
def test_every_page_fits_the_screen_and_can_be_read(
    browser, address, served, scheme, device, background
):
    first, second = (recorded(served, f"{LONG}{lr}", lr=lr).id for lr in (0.1, 0.2))
    faults = []
    with Tab(browser, address, color_scheme=scheme, **device) as tab:
        page = tab.open("", project=LONG)
        assert page.locator(".menu").evaluate(_BACKGROUND) == background
        for entry in menu.PAGES:
            given = {"run": first, "reference": first, "candidate": second}
            if entry is not menu.HOME:
                tab.go(entry.path, **{name: given[name] for name in entry.keeps})
            expect(page.locator("[aria-current=page]")).to_have_text(entry.title)
            faults += [f"{entry.title}: {fault}" for fault in tab.drawn().evaluate(_FAULTS)]
            expect(page.get_by_text("This page cannot be shown")).to_have_count(0)
    assert not faults, "\n".join(faults)


def test_a_phone_shows_how_a_live_run_is_doing_and_a_finger_scrolls_past_its_charts(
    browser, address, served
):
    run = WrittenRun(served, "overnight", ranks=8, config={"max_steps": 40}).step(10)
    with Tab(browser, address, **PHONE) as tab:
        page = tab.open("run", run=run.id)
        for fact, text in {"Steps": "10", "Towards max_steps": "25% of 40", "Loss": "0.1"}.items():
            expect(page.locator(f'[data-fact="{fact}"]')).to_have_text(text)
            expect(page.locator(f'[data-fact="{fact}"]')).to_be_in_viewport(ratio=1)
        for text in ("running", "No findings"):
            expect(page.get_by_text(text, exact=True)).to_be_in_viewport(ratio=1)

        config = page.locator("details", has_text="max_steps")
        config.locator("summary").tap()
        run.step(10).end()
        expect(page.locator('[data-fact="Final loss"]')).to_have_text("0.05")
        assert not config.evaluate("(section) => section.open")
        # A refresh shows no bar of waiting.
        expect(page.locator("body")).to_have_class("unasked")

        tab.drawn()
        chart = tab.chart("Loss")
        swipe(page, chart)
        assert "from=" not in page.url
        chart.tap(position=chart.evaluate(_PLACE, [10, 0.1]), force=True)
        expect(chart.locator(".hovertext")).to_contain_text("0.1 at 10")

        the_map = tab.chart("Agreement and overflow")
        swipe(page, the_map)
        assert "ranks" not in page.evaluate("location.pathname")
        the_map.tap(position=the_map.evaluate(_PLACE, [7, 1]), force=True)
        expect(page).to_have_url(re.compile(r"/ranks\?.*step=7"))


def test_a_run_has_one_colour_on_every_page_whatever_is_beside_it(tab, served):
    older, first, second = (
        WrittenRun(served, f"hue-{n}", ranks=1, project="hues", config={"n": n}).step(5).end()
        for n in range(3)
    )

    def lines():
        paths = tab.chart("Loss").locator(".scatterlayer .js-line")
        return paths.evaluate_all("(all) => all.map((one) => getComputedStyle(one).stroke)")

    def dots(selector, pseudo=None):
        return [one.evaluate(_BACKGROUND, pseudo) for one in page.locator(selector).all()]

    page = tab.open("", project="hues", sort="name")
    _, *colours = listed = dots("tbody .swatch")
    assert len(set(listed)) == 3
    shutil.rmtree(older.folder.path)
    tab.open("metrics", run=[second.id, first.id], metric="steps:loss")
    assert lines() == dots("[data-tag][aria-label^=hue]:visible", "::before") == colours[::-1]
    visit(tab, "Overview")
    assert lines() == dots("h1 .swatch") == colours[1:]
    tab.open("compare", reference=first.id, candidate=second.id)
    assert lines() == colours
    visit(tab, "Changes")
    assert list(dict.fromkeys(dots(".swatch"))) == colours


@pytest.mark.heavy
def test_pages_say_what_they_lack_with_no_run_an_imported_run_and_no_server(browser, cli, tmp_path):
    command = [sys.executable, "-m", "tracker", "dashboard", "--port", "0"]
    server = contextlib.ExitStack()
    with server, Tab(browser, server.enter_context(serving(command, env=cli.env))) as tab:
        page = tab.open("sql")
        expect(page.get_by_text("0 rows")).to_be_visible()
        for entry in menu.PAGES:
            if entry.path != "sql":
                expect(visit(tab, entry.title).locator("h1")).to_have_text("No runs yet")

        (tmp_path / "old.csv").write_text("step,loss\n1,0.9\n2,0.4\n")
        cli("import", tmp_path / "old.csv")
        expect(page.locator("h1")).to_have_text("old")
        for title in ("Media", "Model", "Ranks", "Hang", "Logs", "Step time", "System"):
            expect(visit(tab, title).locator(".empty .title").first).to_have_text(re.compile("^No"))
        visit(tab, "Overview")
        tab.wait_for_chart("loss", "data[0].y.join() == '0.9,0.4'")

        notice = "(menu) => getComputedStyle(menu, '::before').content"
        assert page.locator(".menu").evaluate(notice) == "none"
        server.close()
        eventually(lambda: "Not connected" in page.locator(".menu").evaluate(notice))


def test_a_link_to_a_project_that_began_a_moment_ago_shows_that_project(tab, served):
    for number in range(4):
        WrittenRun(served, f"moment-{number}", ranks=1, project=f"moment{number}").step().end()
        page = tab.open("", project=f"moment{number}")
        assert page.locator("tbody .swatch").count() == 1
        assert f"moment-{number}" in page.locator("tbody").inner_text()
