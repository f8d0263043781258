"""Chromium, which can reach only this machine, and the time until it has drawn a page."""

import contextlib
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from playwright.sync_api import BrowserContext, Page, TimeoutError, sync_playwright

# By flags, since Playwright's own blocking of requests turns the browser's cache off.
_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-gpu",
    "--enable-unsafe-swiftshader",
]


@contextlib.contextmanager
def chromium(profile: Path) -> Iterator[BrowserContext]:
    """With its caches on the disk, as in daily use. They start empty."""
    path = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(
            profile,
            executable_path=path,
            args=_FLAGS,
            viewport={"width": 1400, "height": 1000},
            bypass_csp=True,  # or a peer's page would refuse the test of whether it is drawn
        )
        with contextlib.closing(context):
            yield context


def new_tab(context: BrowserContext, url: str) -> Page:
    """In place of the tab before, which may have stopped answering."""
    page = context.new_page()
    context.pages[0].close()
    page.goto(url, wait_until="commit")
    return page


def seconds_until(page: Page, is_drawn: str, limit_s: float, since_ms: float = 0) -> float | None:
    """By the page's clock, which starts with the navigation. `is_drawn` is JavaScript."""
    try:
        when = f"({is_drawn}) && performance.now()"
        drawn = page.wait_for_function(when, polling=20, timeout=1000 * limit_s)
    except TimeoutError:
        return None
    return float(drawn.json_value() - since_ms) / 1000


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
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [server, *server.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
