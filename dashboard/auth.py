"""Who may open the dashboard: the account that started it, or whoever knows its password.

The check is ASGI middleware, so it comes before every page, file, download and WebSocket.
"""

import base64
import contextlib
import hmac
import ipaddress
import os
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass

import psutil
from starlette.concurrency import run_in_threadpool
from starlette.middleware.sessions import SessionMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from tracker.errors import UsageError

PASSWORD = "TRACKER_DASHBOARD_PASSWORD"  # not an option, which `ps` would show to everyone
_MIN_PASSWORD_LENGTH = 12
_ESTABLISHED = "01"  # a socket that its process has closed is listed as root's
_ASK = PlainTextResponse(
    "This dashboard needs its password. Any user name will do.\n",
    401,
    {"WWW-Authenticate": 'Basic realm="tracker", charset="UTF-8"'},
)
_NOT_YOURS = PlainTextResponse(
    "This dashboard opens only for the account that started it, on its machine or through ssh -L. "
    f"For other people, a proxy or a container, start it with {PASSWORD} set.\n",
    403,
)

Endpoint = tuple[str, int]


def password() -> bytes | None:
    text = os.environ.get(PASSWORD)
    if text and len(text) < _MIN_PASSWORD_LENGTH:
        raise UsageError(f"{PASSWORD} needs at least {_MIN_PASSWORD_LENGTH} characters.")
    return os.fsencode(text) if text else None


def middleware(app: ASGIApp) -> ASGIApp:
    if not (secret := password()):
        return _Guard(app, _is_owner, _NOT_YOURS)
    return SessionMiddleware(
        _Guard(app, lambda visitor: _log_in(visitor, secret), _ASK),
        secret_key=secrets.token_hex(32),
        # Cookies know no ports, so each dashboard of a host needs a name of its own.
        session_cookie=f"tracker-{secrets.token_hex(4)}",
        max_age=None,
        same_site="strict",
    )


@dataclass(frozen=True)
class _Guard:
    app: ASGIApp
    admits: Callable[[HTTPConnection], bool]
    refusal: Response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if scope["type"] != "lifespan" and not await run_in_threadpool(
            self.admits, HTTPConnection(scope)
        ):
            answer = self.refusal if scope["type"] == "http" else WebSocketClose()
        # A copy, since Streamlit puts a session of its own into the scope.
        await answer(dict(scope), receive, send)


def _log_in(visitor: HTTPConnection, secret: bytes) -> bool:
    """HTTP Basic, then a session cookie: not every browser sends the password with a WebSocket."""
    if visitor.session:
        return True
    scheme, _, encoded = visitor.headers.get("authorization", "").partition(" ")
    with contextlib.suppress(ValueError):
        given = base64.b64decode(encoded).partition(b":")[2]
        if scheme.lower() == "basic" and hmac.compare_digest(given, secret):
            visitor.session["logged_in"] = True
    return bool(visitor.session)


def _is_owner(visitor: HTTPConnection) -> bool:
    """Asks the system whose connection it is, so the owner has nothing to type."""
    headers = visitor.headers
    # A proxy speaks for others, and uvicorn takes this header's word for who the client is.
    if "x-forwarded-for" in headers:
        return False
    # Streamlit trusts a page from any port of this machine, which may be another account's.
    if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
        return False
    client, server = visitor.client, visitor.scope.get("server")
    return bool(client and server and is_own_connection(client, server))


def is_own_connection(client: Endpoint, server: Endpoint) -> bool:
    """Whether the far end of a TCP connection is a socket of this account, on this machine.

    That holds for `ssh -L` too: sshd connects as the user who logged in.
    """
    ends = _canonical(*client[:2]), _canonical(*server[:2])
    if sys.platform != "linux":
        return _is_held_by_own_process(ends)
    # The kernel's table may skip a row while others come and go, so it is read twice if need be.
    account = _socket_owner(ends)
    return (_socket_owner(ends) if account is None else account) == os.geteuid()


def _socket_owner(ends: tuple[Endpoint, Endpoint]) -> int | None:
    """psutil cannot tell this on Linux, where sshd hides its sockets even from their user."""
    port = f":{ends[0][1]:04X} "
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table, encoding="ascii") as rows:
            for row in rows:
                if port not in row:
                    continue
                _, near, far, state, _, _, _, account, *_ = row.split()
                if state == _ESTABLISHED and (_parse_endpoint(near), _parse_endpoint(far)) == ends:
                    return int(account)
    return None


def _is_held_by_own_process(ends: tuple[Endpoint, Endpoint]) -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().effective == os.geteuid() and any(
                held.raddr and (_canonical(*held.laddr), _canonical(*held.raddr)) == ends
                for held in process.net_connections("tcp")
            ):
                return True
    return False


def _parse_endpoint(listed: str) -> Endpoint:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    host, port = listed.split(":")
    words = (int(host[start : start + 8], 16) for start in range(0, len(host), 8))
    return _canonical(b"".join(word.to_bytes(4, sys.byteorder) for word in words), int(port, 16))


def _canonical(host: str | bytes, port: int) -> Endpoint:
    address = ipaddress.ip_address(host)
    return str(getattr(address, "ipv4_mapped", None) or address), port
