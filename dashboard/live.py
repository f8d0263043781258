"""The process's one store, kept fresh while a page is open."""

import threading
import time
from collections.abc import Hashable, Sequence
from pathlib import Path

import streamlit as st

from tracker.dashboard import components, url
from tracker.logs.folder import DataFolder
from tracker.render.figures.run_colours import RunColours
from tracker.store import RunRow, Store

_REFRESH_S = 3
_MAX_REFRESH_S = 30
_FRESH_S = 1.0
_BEGAN = "drawing-began"
_PAGES = "last-two-pages"


class Feed:
    """Shares one sync among all open pages."""

    def __init__(self, data: DataFolder) -> None:
        self.store = Store(data)
        self.colours = RunColours(data)
        self._lock = threading.Lock()
        self._runs: list[RunRow] = []
        self._read_at = float("-inf")
        self._version: Hashable = None

    def runs(self, changed: bool = False, max_age: float = _FRESH_S) -> list[RunRow]:
        """Newest first, and the same list for as long as no run differs.

        When they have `changed`, this waits until the store has that.
        """
        with self._lock:
            if changed or time.monotonic() - self._read_at >= max_age:
                self.store.sync(wait=changed)
                if (version := self.store.version()) != self._version:
                    self._read_runs()
                    self._version = version
                self._read_at = time.monotonic()
            return self._runs

    def _read_runs(self) -> None:
        runs = self.store.runs()
        if repr(runs) != repr(self._runs):  # as text, because a NaN loss does not equal itself
            self._runs = runs
            self.colours.assign(runs)


_FEEDS: dict[Path, Feed] = {}
_FEEDS_LOCK = threading.Lock()


def feed() -> Feed:
    data = DataFolder.from_environment()
    with _FEEDS_LOCK:
        if data.path not in _FEEDS:
            _FEEDS[data.path] = Feed(data)
        return _FEEDS[data.path]


def colour(run_id: str) -> str:
    """The run's colour, on every page."""
    return feed().colours[run_id]


def begin(page: str) -> None:
    """Called as a page starts to be drawn."""
    if _BEGAN not in st.session_state:
        with st.spinner("Reading the logs"):
            feed().runs(max_age=0)  # its link may name a run that began a moment ago
    st.session_state[_BEGAN] = time.monotonic()
    st.session_state[_PAGES] = st.session_state.get(_PAGES, (None, None))[1], page


def has_arrived() -> bool:
    """Whether the visitor has just come from another page."""
    return len(set(st.session_state[_PAGES])) > 1


def watch(shown: Sequence[RunRow], growing: bool = False) -> None:
    """Redraw the page once the runs differ from those `shown`; regularly while one is `growing`."""
    # A page that is slow to draw waits longer, and so never takes over the job's machine.
    interval = max(_REFRESH_S, 2 * (time.monotonic() - st.session_state[_BEGAN]))
    # The browser also asks for the page anew if its URL does not have the parameters drawn.
    pairs = [(name, value) for name in st.query_params for value in url.texts(name)]
    data = {"seconds": min(interval, _MAX_REFRESH_S), "drawn": pairs}

    @st.fragment
    def check() -> None:
        script = components.asset("refresh.js")
        timer = st.components.v2.component("refresh", js=script, isolate_styles=False)
        is_due = timer(key="refresh", data=data, on_due_change=lambda: None).due
        if is_due and (growing or feed().runs() is not shown):
            st.rerun()

    check()
