"""The process's one store, kept fresh while a page is open."""

import threading
import time
from collections.abc import Sequence

import streamlit as st

from tracker.logs.folder import DataFolder
from tracker.store import RunRow, Store

REFRESH_S = 3
_FRESH_S = 1.0


class Feed:
    """Shares one sync among all open pages."""

    def __init__(self, data: DataFolder) -> None:
        self.data = data
        self.store = Store(data)
        self._lock = threading.Lock()
        self._runs: list[RunRow] = []
        self._read_at = float("-inf")

    def runs(self, edited: bool = False) -> list[RunRow]:
        """Newest first. After an edit, this waits until the store has it."""
        with self._lock:
            if edited or time.monotonic() - self._read_at > _FRESH_S:
                self.store.sync(wait=edited)
                self._runs = self.store.runs()
                self._read_at = time.monotonic()
            return self._runs


@st.cache_resource(show_spinner=False)
def _feed(path: str) -> Feed:
    return Feed(DataFolder.from_environment())


def feed() -> Feed:
    return _feed(str(DataFolder.from_environment().path))


def watch(shown: Sequence[RunRow], growing: bool = False) -> None:
    """Redraw the page once the runs differ from those `shown`; regularly while one is `growing`."""
    # As text, because a NaN loss does not equal itself.
    drawn = repr(shown)
    drawn_at = time.monotonic()

    @st.fragment(run_every=REFRESH_S)
    def check() -> None:
        if time.monotonic() - drawn_at > _FRESH_S and (growing or repr(feed().runs()) != drawn):
            st.rerun()

    check()
