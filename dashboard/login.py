"""Checks the visitor before anything is served: pages, files, downloads and the WebSocket."""

import base64
import hmac
import secrets

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from tracker.dashboard import access

_ASK = PlainTextResponse(
    "This dashboard needs its password. Any user name will do.\n",
    401,
    {"WWW-Authenticate": 'Basic realm="tracker", charset="UTF-8"'},
)
_NOT_YOURS = PlainTextResponse(
    "This dashboard opens only for the account that started it, on its machine or through ssh -L. "
    f"For other people, a proxy or a container, start it with {access.PASSWORD} set.\n",
    403,
)


def guarded(app: ASGIApp) -> ASGIApp:
    password = access.password()
    return Login(app, password) if password else OwnerOnly(app)


class OwnerOnly:
    """Asks the system whose connection it is, so the owner has nothing to type."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or await run_in_threadpool(_is_owner, scope):
            return await self._app(scope, receive, send)
        refusal: ASGIApp = _NOT_YOURS if scope["type"] == "http" else WebSocketClose()
        return await refusal(scope, receive, send)


def _is_owner(scope: Scope) -> bool:
    headers = HTTPConnection(scope).headers
    # A proxy speaks for others, and uvicorn takes this header's word for who the client is.
    if "x-forwarded-for" in headers:
        return False
    # Streamlit trusts a page from any port of this machine, which may be another account's.
    if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
        return False
    client, server = scope.get("client"), scope.get("server")
    return bool(client and server and access.is_own_connection(client, server))


class Login:
    """HTTP's own login, then a cookie, since not every browser logs a WebSocket in."""

    def __init__(self, app: ASGIApp, password: bytes) -> None:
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

        return await self._app(scope, receive, send if has_ticket else send_with_ticket)

    def _knows_password(self, visitor: HTTPConnection) -> bool:
        scheme, _, packed = visitor.headers.get("authorization", "").partition(" ")
        try:
            given = base64.b64decode(packed).partition(b":")[2]
        except ValueError:
            return False
        return scheme.lower() == "basic" and hmac.compare_digest(given, self._password)


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())
