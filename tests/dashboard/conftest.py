"""One server for all tests. Each adds runs of its own to the folder that it watches."""

import sys

import pytest

from tests.support import browser as browsing
from tests.support.command_line import CommandLine
from tracker.logs.folder import DataFolder


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    return DataFolder(tmp_path_factory.mktemp("served") / "data")


@pytest.fixture(scope="session")
def address(served):
    command = [sys.executable, "-m", "tracker", "dashboard", "--port", "0"]
    with browsing.serving(command, env=CommandLine(served).env) as address:
        yield address


# Playwright runs an event loop in the main thread, which must be gone before other tests start.
@pytest.fixture(scope="module")
def browser():
    with browsing.chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser, address):
    with browsing.Tab(browser, address) as tab:
        yield tab
