"""Pickers, URL and content agree, whichever way the URL moves. In Chromium."""

import re
import shutil
from urllib.parse import parse_qs, urlsplit

from playwright.sync_api import expect
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

from tests.support.supervised import eventually
from tests.support.writing import WrittenRun
from tracker.runners.probe.events import ConsoleEvent, UpdateEvent
from tracker.store import Store

_SCROLL = "(log, top) => log.scrollTo(0, top)"


def listed(page):
    return page.locator("tbody td:nth-child(2) a")


def params(page):
    return parse_qs(urlsplit(page.evaluate("location.href")).query)


def search(page, text):
    page.get_by_role("textbox", name="Search").fill(text)
    page.get_by_role("textbox", name="Search").press("Enter")


def pick(page, label, option):
    page.get_by_role("combobox", name=label).click()
    page.keyboard.type(option)
    page.get_by_role("option", name=option).last.click()


def test_the_list_keeps_its_search_columns_and_ticks(tab, served):
    for name, width in (("kept-a", 1), ("kept-b", 2)):
        WrittenRun(served, name, config={"width": width, "unvaried": 7}).step().end()
    for depth in (1, 2):
        WrittenRun(served, "elsewhere", config={"a": depth, "b": depth, "c": depth}).end()
    page = tab.open()
    columns = page.locator("th:nth-child(n+9)")
    search(page, "kept-")
    expect(listed(page)).to_have_count(2)
    expect(columns).to_have_text(["width"])

    entries = page.evaluate("history.length")
    page.get_by_role("link", name="Metrics").click()
    expect(page).to_have_url(re.compile("metrics.run="))
    assert tab.drawn().evaluate("history.length") == entries + 1
    page.go_back()
    expect(page.get_by_role("textbox", name="Search")).to_have_value("kept-")
    expect(listed(page)).to_have_count(2)

    page.get_by_role("button", name="Columns").click()
    pick(page, "Config and summary", "config.unvaried")
    expect(columns).to_have_text(["width", "unvaried"])
    page.keyboard.press("Escape")
    page.locator("h1").click()
    expect(page.get_by_text("Config and summary")).to_be_hidden()
    page.go_back()
    expect(columns).to_have_text(["width"])
    WrittenRun(served, "kept-c", config={"width": 3}).end()  # so that the page refreshes by itself
    expect(listed(page)).to_have_count(3)
    expect(columns).to_have_text(["width"])
    assert params(page) == {"q": ["kept-"]}

    for name in ("kept-a", "kept-b"):
        search(page, name)
        expect(listed(page)).to_have_text([name])
        page.get_by_label(f"Select {name}").click()
    expect(page.get_by_text("2 selected, 1 of them not listed below")).to_be_visible()
    page.get_by_role("link", name="Overlay").click()
    expect(tab.chart("Loss").locator(".legendtext")).to_have_text(["kept-b", "kept-a"])


def test_an_overlay_keeps_a_hidden_line_and_outlives_one_of_its_runs(tab, served):
    runs = [WrittenRun(served, f"four-{n}", ranks=1).step(3).end() for n in range(4)]
    page = tab.open("metrics", run=[run.id for run in runs], metric="steps:loss")
    tab.chart("Loss").locator(".legendtoggle").nth(1).click()
    expect(page).to_have_url(re.compile("hide=four-1"))
    shutil.rmtree(runs[3].folder.path)
    page.reload()
    expect(page.get_by_text("1 run in this URL cannot be shown")).to_be_visible()
    tab.wait_for_chart("Loss", "data.map((line) => line.visible) == 'true,legendonly,true'")
    page.go_back()
    tab.wait_for_chart("Loss", "data.map((line) => line.visible) == 'true,true,true'")


def test_after_quick_moves_the_picker_names_the_run_that_is_shown(tab, served):
    runs = [WrittenRun(served, f"quick-{n}").step(n + 1).end() for n in range(3)]
    page = tab.open("system", run=runs[0].id)
    heading = page.get_by_role("heading", level=1)
    names = {run.id: f"quick-{n}" for n, run in enumerate(runs)}
    # Read at one moment. A picker that was replaced stays until the script has run to its end.
    read = """() => [
        new URLSearchParams(location.search).get("run"),
        [...document.querySelectorAll("h1")].map((one) => one.textContent.trim()),
        [...document.querySelectorAll('input[aria-label="Run"]')].map((one) => one.value),
    ]"""

    def agreed():
        """The run of the URL, if the heading and the picker name it too."""
        run_id, *shown = page.evaluate(read)
        return shown == [[names[run_id]], [f"{names[run_id]} · {run_id}"]] and run_id

    for name in ("quick-1", "quick-2"):
        pick(page, "Run", name)
        expect(heading).to_have_text(name)
    page.evaluate("""async () => {
        for (const way of [-1, -1, 1, 1, -1, 1, -1, -1, 1]) {
            history.go(way);
            await new Promise((done) => addEventListener("popstate", done, {once: true}));
        }
    }""")
    assert eventually(agreed) == runs[1].id
    for run in runs[:2]:
        run.folder.edit(UpdateEvent(name="renamed"))
        names[run.id] = "renamed"

    # An URL that the server never heard of, as when an older request is answered last.
    for run in runs[1:]:
        page.evaluate("(id) => history.replaceState({}, '', `?run=${id}`)", run.id)
        assert eventually(agreed) == run.id

    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Tags").fill('typed, "a, b"')
    page.get_by_role("button", name="Save").click()
    expect(page.locator(".heading .pill")).to_contain_text(["typed"])
    assert sorted(Store(served).run(runs[2].id).tags) == ["a, b", "typed"]


def test_back_holds_if_the_page_refreshes_before_the_answer_arrives(tab, served):
    """The refresh then carries the value of a picker that the server has already replaced."""
    runs = [WrittenRun(served, f"slow-{n}").step().end() for n in range(2)]
    page, held, sockets = tab.page, None, []

    def relay(browser):
        sockets.append(browser)
        browser.connect_to_server().on_message(
            lambda message: browser.send(message) if held is None else held.append(message)
        )

    def refresh_is_answered():
        page.wait_for_timeout(50)  # lets Playwright call the relay
        ends = [ForwardMsg.FromString(message).script_finished for message in held]
        return ForwardMsg.FINISHED_FRAGMENT_RUN_SUCCESSFULLY in ends

    page.route_web_socket(re.compile("_stcore/stream"), relay)
    tab.open("system", run=runs[0].id)
    heading = page.get_by_role("heading", level=1)
    pick(page, "Run", "slow-1")
    expect(heading).to_have_text("slow-1")
    tab.drawn()
    held = []
    page.go_back()
    eventually(refresh_is_answered)
    late, held = held, None
    for message in late:
        sockets[-1].send(message)
    expect(heading).to_have_text("slow-0")
    assert not any(ForwardMsg.FromString(one).HasField("page_info_changed") for one in late)
    assert params(tab.drawn()) == {"run": [runs[0].id]}


def test_two_choices_made_before_the_first_is_answered_both_hold(tab, served):
    run = WrittenRun(served).step(3).end()
    page = tab.open("metrics", run=run.id, metric="steps:loss", **{"from": 1, "to": 2})
    reset = page.get_by_role("button", name="Reset zoom")
    switches = page.get_by_test_id("stCheckbox").locator("input").or_(reset)
    switches.evaluate_all("""async (all) => {
        for (const one of all) {
            one.click();
            await new Promise((done) => setTimeout(done, 5));
        }
    }""")
    tab.wait_for_chart("Loss", "layout.yaxis.type == 'log' && data[0].x.length == 3")
    assert params(page).keys() == {"run", "metric", "log"}


def test_a_live_log_holds_still_while_it_is_read_and_a_found_line_has_neighbours(tab, served):
    run = WrittenRun(served, ranks=1).step()

    def prints(numbers):
        run.ranks[0].write(ConsoleEvent(stream="stdout", lines=[f"#{n}." for n in numbers]))

    prints(range(900))
    page = tab.open("logs", run=run.id)
    log, lines = page.locator(".console"), page.locator(".line span:last-child")
    log.evaluate(_SCROLL, -2000)
    prints(range(900, 950))
    run.step()
    expect(page.locator('[data-fact="Steps"]')).to_have_text("2")
    tab.drawn()
    assert (lines.first.inner_text(), log.evaluate("(log) => log.scrollTop")) == ("#400.", -2000)
    log.evaluate(_SCROLL, 0)
    expect(lines.last).to_have_text("#949.")
    run.end()

    search(page, "#300.")
    expect(lines).to_have_text(["#300."])
    page.locator(".line").get_by_role("link", name=re.compile(r"\d\d:\d\d:\d\d")).click()
    expect(page.locator(".marked")).to_contain_text("#300.")
    for neighbour in ("#299.", "#301."):
        expect(page.get_by_text(neighbour)).to_be_in_viewport()


def test_back_brings_the_earlier_query_and_an_error_has_its_place(tab):
    page = tab.open("sql")
    editor = page.get_by_role("textbox", name="Query")
    first = editor.input_value()
    for query in ("SELECT 41 + 1", "SELECT 1,\n  2 FORM runs"):
        editor.fill(query)
        page.get_by_role("button", name="Run", exact=True).click()
        eventually(lambda query=query: params(page).get("q") == [query])
    expect(page.locator(".card.error")).to_contain_text("(line 2, column 10)")
    assert page.locator(".excerpt").inner_text().startswith(f"LINE 2:   2 FORM runs\n{' ' * 17}^")
    page.go_back()
    expect(editor).to_have_value("SELECT 41 + 1")
    expect(page.locator(".answer td")).to_have_text(["42"])
    page.go_back()
    expect(editor).to_have_value(first)
    assert "`" not in page.locator(".guide").text_content()


def test_a_query_is_asked_anew_on_coming_back_to_it(tab, served):
    WrittenRun(served, "counted").end()
    page = tab.open("sql", q="SELECT count(*) FROM runs WHERE name = 'counted'")
    expect(page.locator(".answer td")).to_have_text(["1"])
    WrittenRun(served, "counted").end()
    page.get_by_role("link", name="Runs", exact=True).click()
    expect(listed(page).filter(has_text="counted")).to_have_count(2)
    page.go_back()
    expect(page.locator(".answer td")).to_have_text(["2"])
