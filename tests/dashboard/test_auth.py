"""Every server here listens on loopback: the login is the same on any address."""

import base64
import contextlib
import http.client
import os
import socket
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab, serving
from tests.support.command_line import ROOT
from tests.support.writing import WrittenRun
from tracker.dashboard import auth
from tracker.dashboard.auth import PASSWORD

SECRET = "a long pässword: 1"
DASHBOARD = [sys.executable, "-m", "tracker", "dashboard", "--port", "0"]
STREAMLIT = [sys.executable, "-m", "streamlit", "run", ROOT / "dashboard/app.py", "--server.port=0"]
NOBODY = 65534
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": base64.b64encode(bytes(16)).decode(),
}


def basic(password):
    return {"Authorization": f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"}


def socket_of(account):
    """A socket belongs to the account that made it."""
    own = os.geteuid()
    os.seteuid(own if account is None else account)
    try:
        return socket.socket()
    finally:
        os.seteuid(own)


def get(address, path, headers, account=None):
    connection = http.client.HTTPConnection(urlsplit(address).netloc)
    connection.sock = socket_of(account)
    try:
        connection.sock.settimeout(300)
        connection.sock.connect((connection.host, connection.port))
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


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")
def test_another_account_is_served_nothing(address, cli):
    with serving(STREAMLIT, env=cli.env) as direct:
        for server in (address, direct):
            assert get(server, "/", {}).status == 200
            assert get(server, "/_stcore/stream", UPGRADE).status == 101
            for path in ("/", "/sql", "/_stcore/health", "/media/a.csv"):
                assert get(server, path, {}, NOBODY).status == 403
            assert get(server, "/_stcore/stream", UPGRADE, NOBODY).status == 403


def test_the_owner_may_forward_the_port_but_a_proxy_or_another_page_is_refused(address):
    def opens(headers):
        return get(address, "/_stcore/stream", UPGRADE | headers).status == 101

    assert opens({"Host": "localhost:9000", "Origin": "http://localhost:9000"})
    assert not opens({"Host": "localhost:9000", "Origin": "http://localhost:9001"})
    server = ("127.0.0.1", urlsplit(address).port)
    with socket.create_connection(server) as own:
        assert not opens({"X-Forwarded-For": "{}:{}".format(*own.getsockname())})


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_a_connection_is_ones_own_only_while_its_socket_is_open(monkeypatch, platform, host):
    monkeypatch.setattr(sys, "platform", platform)
    with contextlib.ExitStack() as stack:
        try:
            family = socket.AF_INET6 if host == "::1" else socket.AF_INET
            own = (host.removeprefix("::ffff:"), 0)
            listener = stack.enter_context(socket.create_server(own, family=family))
            client = stack.enter_context(
                socket.create_connection((host, listener.getsockname()[1]))
            )
        except OSError:
            pytest.skip("this machine has no IPv6")
        accepted = stack.enter_context(listener.accept()[0])
        ends = accepted.getpeername()[:2], accepted.getsockname()[:2]
        assert auth.is_own_connection(*ends)
        client.close()
        assert not auth.is_own_connection(*ends)


def test_streamlit_run_looks_up_no_address_for_a_foreign_page(cli, tmp_path):
    """Streamlit's two look-ups are replaced by ones that only leave a mark."""
    mark = tmp_path / "looked-up"
    launch = (
        "import pathlib; from streamlit import net_util; from streamlit.web import cli; "
        f"net_util.get_external_ip = net_util.get_internal_ip = pathlib.Path({str(mark)!r}).touch; "
        "cli.main()"
    )
    command = [sys.executable, "-c", launch, *STREAMLIT[3:]]
    with serving(command, env=cli.env | {PASSWORD: SECRET}) as address:
        assert get(address, "/", {}).status == 401
        foreign = UPGRADE | basic(SECRET) | {"Origin": "http://foreign.invalid"}
        assert get(address, "/_stcore/stream", foreign).status == 403
    assert not mark.exists()


@pytest.mark.heavy
@pytest.mark.parametrize("command", [DASHBOARD, STREAMLIT], ids=["tracker", "streamlit"])
def test_a_browser_sees_runs_by_way_of_the_login(browser, cli, data, command):
    WrittenRun(data, "private").step().end()
    env, credentials = cli.env | {PASSWORD: SECRET}, {"username": "", "password": SECRET}
    with (
        serving(command, env=env) as address,
        Tab(browser, address, http_credentials=credentials) as tab,
    ):
        expect(tab.open().get_by_role("link", name="private")).to_be_visible()
        expect(tab.open("sql").get_by_role("cell", name="private")).to_be_visible()
