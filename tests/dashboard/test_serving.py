"""The two ways to start the dashboard."""

import ctypes
import os
import socket
import sys
from urllib.parse import urlsplit

import plotly.offline
import psutil
from playwright.sync_api import expect

from tests.support.browser import Tab, serving
from tests.support.command_line import ROOT
from tests.support.writing import WrittenRun
from tracker.dashboard import plotly_js


def listening(address):
    port = urlsplit(address).port
    sockets = (s for child in psutil.Process().children() for s in _sockets(child))
    return {s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == port}


def _sockets(process):
    try:
        return process.net_connections()
    except psutil.Error:
        return []


def obey_file_modes():
    """Root, too, is then refused where a file's mode refuses it."""
    drop_capability, override_modes = 24, 1
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(drop_capability, override_modes, 0, 0, 0) == 0


def test_a_taken_port_is_one_sentence(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = cli("dashboard", "--port", port, code=2)
    assert result.stderr == f"tracker: port {port} is taken; choose another with --port.\n"


def test_streamlit_run_stays_on_loopback_and_an_empty_page_says_what_to_do(browser, cli, data):
    app = ROOT / "dashboard" / "app.py"
    command = [sys.executable, "-m", "streamlit", "run", app, "--server.port=0"]
    with serving(command, env=cli.env, cwd=cli.cwd) as address, Tab(browser, address) as tab:
        assert listening(address) == {"127.0.0.1"}
        page = tab.open()
        expect(page.get_by_text("tracker run -- torchrun")).to_be_visible()
        assert not data.path.exists()
        WrittenRun(data, "first").step().end()
        expect(page.get_by_role("link", name="first")).to_be_visible()


def test_someone_who_may_only_read_the_data_folder_watches_a_live_run(browser, cli, data, tmp_path):
    run = WrittenRun(data, "theirs").step(3)
    folders = [data.path, data.path / "runs", run.folder.path]
    before = sorted(data.path.rglob("*"))
    for folder in folders:
        folder.chmod(0o555)
    command = [sys.executable, "-m", "tracker", "dashboard", "--port", "0"]
    env = cli.env | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    try:
        with (
            serving(command, env=env, preexec_fn=obey_file_modes) as address,
            Tab(browser, address) as tab,
        ):
            assert listening(address) == {"127.0.0.1"}
            page = tab.open("run", run="theirs")
            expect(page.get_by_role("button", name="Edit")).to_be_disabled()
            run.step(4).end()
            expect(page.locator('[data-fact="Steps"]')).to_have_text("7")
    finally:
        for folder in folders:
            folder.chmod(0o755)
    assert sorted(data.path.rglob("*")) == before


def test_a_browser_may_keep_plotly_js(tab):
    answer = tab.page.request.get(f"{tab.address}/{plotly_js.URL}")
    assert "immutable" in answer.headers["cache-control"]
    assert answer.body() == plotly_js.COMPILE_HINT + plotly.offline.get_plotlyjs().encode()


def test_a_page_opened_by_its_url_fetches_plotly_js_first_and_knows_its_server(tab, served):
    run, asked = WrittenRun(served, "opened").step(3).end(), []
    tab.page.on("request", lambda request: asked.append(urlsplit(request.url).path))
    tab.open("run", run=run.id)
    library = plotly_js.URL.removeprefix(".")
    assert asked.count(library) == 1
    assert asked.index(library) < asked.index("/_stcore/health")
    assert not [path for path in asked if path.startswith("/run/")]
