"""Chromium, which can reach only this machine, and the time until it has drawn a page.

Not through Playwright, which watches a page's requests and console. The browser then takes a stack
trace for each, and parses a large script up to three times more to do so.
"""

import contextlib
import itertools
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

_FLAGS = [
    "--headless",
    "--no-sandbox",  # or it would not start as root
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-gpu",
    "--enable-unsafe-swiftshader",
    "--remote-debugging-pipe",
]
_WITH_PIPE = ["sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null >/dev/null 2>&1', "sh"]
_SCREEN = {"width": 1400, "height": 1000, "deviceScaleFactor": 1, "mobile": False}
_ANSWER_S = 60
_SETTLE_S = 1.5  # the browser's own start, and a server's, are no part of a page
_WHEN = """new Promise((resolve) => {
    const look = () => ((%s) ? resolve(performance.now()) : setTimeout(look, 20));
    look();
})"""


class Browser:
    """With one tab, over the DevTools protocol."""

    def __init__(self, pipe: socket.socket) -> None:
        self._pipe, self._unread, self._ids = pipe, b"", itertools.count(1)
        self._tab: str | None = None
        self._session: str | None = None

    def open(self, url: str) -> None:
        """In a new tab, in place of the one before, which may have stopped answering."""
        before, self._session = self._tab, None
        self._tab = self.ask("Target.createTarget", url="about:blank")["targetId"]
        if before:
            self.ask("Target.closeTarget", targetId=before)
        attached = self.ask("Target.attachToTarget", targetId=self._tab, flatten=True)
        self._session = attached["sessionId"]
        self.ask("Emulation.setDeviceMetricsOverride", **_SCREEN)
        self.ask("Page.navigate", url=url)

    def evaluate(self, script: str, limit_s: float = _ANSWER_S) -> Any:
        options = {"awaitPromise": True, "returnByValue": True}
        answer = self.ask("Runtime.evaluate", limit_s, expression=script, **options)
        if "exceptionDetails" in answer:
            raise RuntimeError(f"{script} failed: {answer['result']}")
        return answer["result"].get("value")

    def seconds_until(self, is_drawn: str, limit_s: float, since_ms: float = 0) -> float | None:
        """By the page's clock, which starts with the navigation. `is_drawn` is JavaScript."""
        try:
            return float(self.evaluate(_WHEN % is_drawn, limit_s) - since_ms) / 1000
        except TimeoutError:
            return None

    def ask(self, method: str, limit_s: float = _ANSWER_S, **params: object) -> Any:
        question = {"id": next(self._ids), "method": method, "params": params}
        to = {"sessionId": self._session} if self._session else {}
        self._pipe.settimeout(limit_s)
        self._pipe.sendall(json.dumps(question | to).encode() + b"\0")
        while (answer := self._message()).get("id") != question["id"]:
            pass
        if "error" in answer:
            raise RuntimeError(f"{method} failed: {answer['error']}")
        return answer["result"]

    def _message(self) -> Any:
        while b"\0" not in self._unread:
            if not (more := self._pipe.recv(1 << 20)):
                raise RuntimeError("Chromium has ended")
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextlib.contextmanager
def chromium(profile: Path) -> Iterator[Browser]:
    """With its caches on the disk, as in daily use. They start empty."""
    path = shutil.which("chromium") or "google-chrome"
    command = [*_WITH_PIPE, path, *_FLAGS, f"--user-data-dir={profile}", "about:blank"]
    own, theirs = socket.socketpair()
    with theirs:
        process = psutil.Popen(command, stdin=theirs.fileno())
    with own:
        try:
            time.sleep(_SETTLE_S)
            yield Browser(own)
        finally:
            _end(process)


@contextlib.contextmanager
def serving(
    command: Callable[[int], list[str]], env: dict[str, str], folder: Path
) -> Iterator[tuple[str, psutil.Process]]:
    """The address and the process of a server, once it listens. `command` takes the port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (log := folder / f"server-{port}.txt").open("w") as file:
        server = psutil.Popen(
            command(port), env=env, cwd=folder, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        while not _is_listening(port):
            if server.poll() is not None:
                raise RuntimeError(f"{command(port)} has ended:\n{log.read_text()}")
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}", server
    finally:
        _end(server)


def _end(parent: psutil.Popen) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    parent.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
