import sys
import zipfile

import pytest
from playwright.sync_api import expect

from tests.support import browser as browsing
from tests.support.command_line import CommandLine
from tests.support.projects import MODEL, record_pair, setup
from tracker.runners.probe import events
from tracker.runners.probe.log import Log


@pytest.fixture(scope="module")
def pair(served, tmp_path_factory):
    cli = CommandLine(served)
    cli.cwd = tmp_path_factory.mktemp("project")
    record_pair(cli, sys.executable)
    return {"reference": setup(served, "before").run_id, "candidate": setup(served, "after").run_id}


def first_row(page, section):
    return page.locator(f"section.{section} tbody tr").first.locator("td")


def test_two_ticked_runs_are_shown_side_by_side_and_their_files_can_be_read(tab, pair):
    page = tab.open(pick=list(pair.values()))
    page.locator("a.button", has_text="Changes").click()
    expect(first_row(page, "config")).to_have_text(["lr", "0.1", "0.03"])
    expect(first_row(page, "packages")).to_have_text(["flash-attn", "2.5", "2.6"])
    expect(first_row(page, "environment")).to_have_text(["$NCCL_ALGO", "before", "after"])
    removed, added = (page.locator(f"section.code .{kind}") for kind in ("removed", "added"))
    expect(removed).to_have_text(['2ACTIVATION = "relu"'])
    expect(added).to_have_text(['2ACTIVATION = "gelu"', "3# <script>alert(1)</script> \\x1b[2J"])
    expect(page.locator("section.code mark")).to_have_text(["relu", "gelu"])
    expect(page.locator("section.uncommitted .added")).to_have_text(["a: 2"])
    left, right = removed.bounding_box(), added.first.bounding_box()
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]

    page.get_by_role("link", name="Read A").click()
    expect(page.locator(".listing span")).to_have_text(MODEL.splitlines())
    with page.expect_download() as download:
        page.get_by_role("button", name="Download all").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert archive.read("code/lib/model.py").decode() == MODEL


def test_compare_leads_to_the_changes_which_fit_a_phone(browser, address, pair):
    phone = {"viewport": {"width": 390, "height": 800}, "color_scheme": "dark"}
    with browsing.Tab(browser, address, **phone) as tab:
        page = tab.open("compare", **pair)
        page.get_by_role("link", name="What changed").click()
        above, below = (
            page.locator(f"section.code .{kind}").first.bounding_box()
            for kind in ("removed", "added")
        )
        assert above["y"] < below["y"] and above["x"] == below["x"]
        assert below["x"] + below["width"] <= 390


def test_a_run_with_no_code_says_so(tab, served, pair):
    log = Log(served.new_run("no-code").path, events.ProcessEvent(role="driver"))
    log.write(events.RunEvent(name="no code"))
    log.write(events.ExitEvent(code=0))
    log.close()
    page = tab.open("changes", **pair | {"candidate": "no-code"})
    expect(page.locator("section.code")).to_contain_text("B recorded no code")
    expect(page.locator(".latest > div", has_text="Code")).to_have_text("Codenot compared")
