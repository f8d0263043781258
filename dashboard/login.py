"""Asks for the password before anything is served: pages, files, downloads and the WebSocket."""

import base64
import hmac
import secrets

import streamlit as st
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from tracker import access
from tracker.errors import UsageError

_ASK = PlainTextResponse(
    "This dashboard needs its password. Any user name will do.\n",
    401,
    {"WWW-Authenticate": 'Basic realm="tracker", charset="UTF-8"'},
)
_PASSED = "x-tracker-login"  # a header that tells the page that its visitor came through here
_PROOF = secrets.token_hex(16)


class Login:
    """HTTP's own login, then a cookie, since not every browser logs a WebSocket in."""

    def __init__(self, app: ASGIApp, password: bytes | None) -> None:
        self._app, self._password = app, password
        # Cookies know no ports, so each dashboard of a host needs a name of its own.
        self._cookie, self._ticket = f"tracker-{secrets.token_hex(4)}", secrets.token_hex(32)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        visitor = HTTPConnection(scope)
        has_ticket = _same(visitor.cookies.get(self._cookie, ""), self._ticket)
        if not (has_ticket or self._knows_password(visitor)):
            refusal: ASGIApp = _ASK if scope["type"] == "http" else WebSocketClose()
            return await refusal(scope, receive, send)

        async def send_with_ticket(message: Message) -> None:
            if message["type"] == "http.response.start":
                cookie = f"{self._cookie}={self._ticket}; Path=/; HttpOnly; SameSite=Strict"
                MutableHeaders(scope=message).append("set-cookie", cookie)
            await send(message)

        MutableHeaders(scope=scope)[_PASSED] = _PROOF
        return await self._app(scope, receive, send if has_ticket else send_with_ticket)

    def _knows_password(self, visitor: HTTPConnection) -> bool:
        scheme, _, packed = visitor.headers.get("authorization", "").partition(" ")
        try:
            given = base64.b64decode(packed).partition(b":")[2]
        except ValueError:
            return False
        password = self._password if scheme.lower() == "basic" else None
        return password is not None and hmac.compare_digest(given, password)


def require() -> None:
    """`streamlit run` takes any address from its own flags and settings, and has no login."""
    is_open = access.is_loopback(st.get_option("server.address")) and not access.password()
    if not (is_open or _same(st.context.headers.get(_PASSED, ""), _PROOF)):
        raise UsageError(
            "This server has no login. To listen beyond this machine or ask for a password, set "
            f"{access.PASSWORD} and start it with `tracker dashboard`."
        )


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())
