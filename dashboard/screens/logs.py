"""The Logs page: what each rank printed."""

from collections.abc import Sequence

import streamlit as st

from tracker.analysis import phrases
from tracker.dashboard import components, selection, url, widgets
from tracker.render.figures.markup import tag
from tracker.render.figures.panels import console_panel
from tracker.store.script_output import Line, console_lines, lines_around

_PAGE = 500
_MAX_LINES = 10_000
_STREAMS = {"": "Both streams", "stdout": "stdout", "stderr": "stderr"}


def _last_lines(page: selection.RunPage, ranks: list[int], stream: str, text: str) -> None:
    most = min(url.integer("most") or _PAGE, _MAX_LINES)
    lines, total = console_lines(page.store, page.run.run_id, ranks, stream, text, most)
    if lines:
        count = phrases.count(total, "line")
        footer = f"The last {most:,} of {count}." if total > most else f"{count}."
        earlier = tag("a", " Show earlier ones.", href=url.here("logs", most=most * 2))
        _draw(lines, footer, most < min(total, _MAX_LINES) and earlier)
    elif text or ranks or stream:
        components.placeholder("No line matches", "Clear the search or choose other ranks.")
    else:
        components.placeholder("No output was recorded", "What a rank prints appears here.")


def _draw(lines: Sequence[Line], *footer: object, marked: str = "") -> None:
    log = console_panel(lines, url.here("logs", line=None), marked)
    how = " Times are UTC; click one to see the lines around it."
    components.panel("lines", log, tag("p.muted", *footer, how))


with selection.run_page() as page:
    known = sorted({member.rank for member in page.run.members if member.rank is not None})
    with st.container(horizontal=True):
        text = widgets.search("Search the output", "q", resets=("line",))
        ranks = widgets.ranks(known, placeholder="All ranks", **widgets.NO_LABEL)
        stream = widgets.choice(
            "Stream", "stream", _STREAMS, resets=("line",), width=170, **widgets.NO_LABEL
        )
    marked = url.text("line")
    if marked and (lines := lines_around(page.store, page.run.run_id, marked, ranks)):
        back = "Back to the search." if text else "Back to the end."
        footer = tag("a", back, href=url.here("logs", line=None))
        _draw(lines, "The lines around the marked one. ", footer, marked=marked)
    else:
        _last_lines(page, ranks, stream, text)
