"""Chromium, which can reach only this machine, and the time until it has drawn a page."""

import contextlib
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from playwright.sync_api import Page, sync_playwright

WAIT_S = 15
# By flags, since Playwright's own blocking of requests turns the browser's cache off.
_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-gpu",
    "--enable-unsafe-swiftshader",
]
# The page's own clock, from the start of the navigation, at the frame after the one that is right.
_WHEN_DRAWN = """(wait) => new Promise((resolve) => {
    setTimeout(() => resolve(null), wait);
    const look = () => requestAnimationFrame(() => (%s) ?
        setTimeout(() => resolve(performance.now())) : setTimeout(look, 10));
    look();
})"""


@contextlib.contextmanager
def tab(profile: Path) -> Iterator[Page]:
    """With its caches on the disk, as in daily use. They start empty."""
    path = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(
            profile, executable_path=path, args=_FLAGS, viewport={"width": 1400, "height": 1000}
        )
        with contextlib.closing(context):
            yield context.pages[0]


def seconds_to_open(page: Page, url: str, is_drawn: str) -> float | None:
    """Until the JavaScript `is_drawn` holds; None if it does not within `WAIT_S`."""
    page.goto("about:blank")
    page.goto(url, wait_until="commit")
    return seconds_until(page, is_drawn, 0)


def seconds_until(page: Page, is_drawn: str, since_ms: float) -> float | None:
    drawn_ms = page.evaluate(_WHEN_DRAWN % is_drawn, WAIT_S * 1000)
    return drawn_ms and float(drawn_ms - since_ms) / 1000


@contextlib.contextmanager
def serving(
    command: Callable[[int], list[str]], env: dict[str, str], folder: Path
) -> Iterator[tuple[str, psutil.Process]]:
    """The address and the process of a server, once it listens. `command` takes the port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (log := folder / f"server-{port}.txt").open("w") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        server = psutil.Popen(command(port), env=env, cwd=folder, **streams)
    try:
        while not _is_listening(port):
            if server.poll() is not None:
                raise RuntimeError(f"{command(port)} has ended:\n{log.read_text()}")
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}", server
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [server, *server.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
