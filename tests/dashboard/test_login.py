"""Every server here listens on loopback: the login is the same on any address."""

import base64
import http.client
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab, serving
from tests.support.command_line import ROOT
from tests.support.writing import WrittenRun
from tracker.access import PASSWORD
from tracker.dashboard import login
from tracker.errors import UsageError

SECRET = "a long pässword: 1"
DASHBOARD = [sys.executable, "-m", "tracker", "dashboard", "--port", "0"]
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": base64.b64encode(bytes(16)).decode(),
}


def basic(password):
    return {"Authorization": f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"}


def get(address, path, headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=300)
    try:
        connection.request("GET", path, headers=headers)
        return connection.getresponse()
    finally:
        connection.close()


@pytest.mark.parametrize(
    ("host", "password", "cause"),
    [
        ("0.0.0.0", "", "needs a login"),
        ("::", "", "needs a login"),
        ("0.0.0.0", "short", "at least 12 characters"),
        ("", "", "takes an IP address"),
    ],
)
def test_listening_beyond_loopback_is_refused_without_a_password(
    cli, monkeypatch, host, password, cause
):
    monkeypatch.setenv(PASSWORD, password)
    monkeypatch.delattr("socket.create_server")  # so that a failure here opens no port
    [line] = cli.here("dashboard", "--host", host, code=2).stderr.splitlines()
    assert cause in line


def test_nothing_is_served_without_the_password(cli):
    with serving(DASHBOARD, env=cli.env | {PASSWORD: SECRET}) as address:
        welcome = get(address, "/", basic(SECRET))
        [ticket] = [c for c in welcome.headers.get_all("Set-Cookie") if c.startswith("tracker-")]
        ticket = ticket.partition(";")[0]
        wrong = [{}, basic(""), basic(SECRET[:-1]), {"Authorization": "Basic é"}]
        for headers in [*wrong, {"Cookie": ticket[:-1]}]:
            for path in ("/", "/sql", "/_stcore/health", "/media/a.csv"):
                assert get(address, path, headers).status == 401
            assert get(address, "/_stcore/stream", UPGRADE | headers).status == 403
        by_name = {"Cookie": ticket, "Host": "login-node:8501"}
        assert get(address, "/_stcore/stream", UPGRADE | by_name).status == 101


@pytest.mark.parametrize("address", ["0.0.0.0", None])
def test_streamlit_run_shows_no_page_beyond_loopback(monkeypatch, address):
    monkeypatch.setattr(login.st, "get_option", {"server.address": address}.get)
    with pytest.raises(UsageError, match="has no login"):
        login.require()


@pytest.mark.heavy
def test_a_browser_sees_runs_only_by_way_of_the_login(browser, cli, data):
    WrittenRun(data, "private").step().end()
    env, credentials = cli.env | {PASSWORD: SECRET}, {"username": "", "password": SECRET}
    with (
        serving(DASHBOARD, env=env) as address,
        Tab(browser, address, http_credentials=credentials) as tab,
    ):
        expect(tab.open().get_by_role("link", name="private")).to_be_visible()
        expect(tab.open("sql").get_by_role("cell", name="private")).to_be_visible()
    direct = ["streamlit", "run", ROOT / "dashboard" / "app.py", "--server.port=0"]
    with serving([sys.executable, "-m", *direct], env=env) as address, Tab(browser, address) as tab:
        expect(tab.open().get_by_text("This server has no login")).to_be_visible()
        assert "private" not in tab.page.content()
