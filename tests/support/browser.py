"""The real dashboard in a process of its own, and the system's Chromium to look at it."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.supervised import eventually

WAIT_MS = 300_000
_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_ADDRESS = re.compile(r"http://127\.0\.0\.1:\d+(?=\s)")
# Chromium's own background requests find no host.
_OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_GO = """(url) => {
    history.pushState({}, "", url);
    dispatchEvent(new PopStateEvent("popstate"));
}"""
_IS_DRAWN = """() =>
    document.querySelector('[data-test-script-state="notRunning"] .tracker') &&
    !document.querySelector('[data-testid="stSkeleton"]') &&
    !document.querySelector('[class*="st-key-chart-"]:not(:has(.main-svg))') &&
    !document.querySelector('.chart[aria-busy="true"]') &&
    !document.querySelector('[class*="st-key-panel-"]:not(:has(.tracker))')"""


@contextlib.contextmanager
def serving(command, **options):
    """Runs a command that serves the dashboard and prints its address. Yields that address."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output.txt")
        with output.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            server = subprocess.Popen(command, **streams, **options)
        try:
            eventually(lambda: _ADDRESS.search(output.read_text()) or server.poll() is not None)
            assert server.poll() is None, output.read_text()
            yield _ADDRESS.search(output.read_text())[0]
        finally:
            server.kill()
            server.wait()


@contextlib.contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as playwright:
        arguments = [_OFFLINE, "--disable-gpu", "--enable-unsafe-swiftshader"]
        browser = playwright.chromium.launch(executable_path=path, args=arguments, timeout=WAIT_MS)
        try:
            yield browser
        finally:
            browser.close()


class Tab:
    """A browser tab. On leaving, it checks that no page failed or asked another host."""

    def __init__(self, browser, address="", **look):
        self.address = address
        self.page = browser.new_page(**{"viewport": {"width": 1400, "height": 1000}} | look)
        self.page.set_default_timeout(WAIT_MS)
        self._hosts = set()
        self.page.on("request", lambda request: self._hosts.add(urlsplit(request.url).hostname))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        try:
            self._check()
        finally:
            self.page.close()

    def _check(self):
        assert self.page.get_by_test_id("stException").all_inner_texts() == []
        assert self._hosts <= {"127.0.0.1", None}

    def open(self, path="", **params):
        self.page.goto(f"{self.address}/{path}?{urlencode(params, doseq=True)}")
        return self.drawn()

    def go(self, path, **params):
        """As a link does: without loading the app again, and without waiting."""
        self.page.evaluate(_GO, f"./{path}?{urlencode(params, doseq=True)}")

    def drawn(self):
        """The page, once its script has ended and its charts are there."""
        self.page.wait_for_function(_IS_DRAWN, polling=200)
        self._check()
        return self.page

    def chart(self, title):
        cards = self.page.locator(".chart-card")
        heading = self.page.get_by_role("heading", name=title, exact=True)
        return cards.filter(has=heading).last.locator(".chart")

    def wait_for_chart(self, title, condition):
        """Until `condition`, JavaScript about the chart's `data` and `layout`, holds."""
        chart, script = (
            self.chart(title),
            f"({{_fullData: data, layout}}) => Boolean(data && ({condition}))",
        )
        eventually(lambda: chart.evaluate(script))
