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


def show() -> None:
    with selection.run_page(by_attempt=False) as page:
        known = sorted({member.rank for member in page.run.members if member.rank is not None})
        with st.container(horizontal=True):
            text = widgets.search(
                "Search", "q", ("line",), placeholder="Search the output", **widgets.NO_LABEL
            )
            options = {str(rank): f"rank {rank}" for rank in known}
            ranks = widgets.choices(
                "Ranks", "rank", options, placeholder="All ranks", **widgets.NO_LABEL
            )
            stream = widgets.choice(
                "Stream", "stream", _STREAMS, resets=("line",), width=170, **widgets.NO_LABEL
            )
        chosen, marked = list(map(int, ranks)), url.text("line")
        if marked and (lines := lines_around(page.store, page.run.run_id, marked, chosen)):
            back = "Back to the search." if text else "Back to the end."
            footer = tag("a", back, href=url.here("logs", line=None))
            _draw(lines, "The lines around the marked one. ", footer, marked=marked)
        else:
            _last_lines(page, chosen, stream, text)


def _last_lines(page: selection.RunPage, ranks: list[int], stream: str, text: str) -> None:
    most = min(url.integer("most") or _PAGE, _MAX_LINES)
    lines, total = console_lines(page.store, page.run.run_id, ranks, stream, text, most)
    if not lines:
        if text or ranks or stream:
            components.placeholder("No line matches", "Clear the search or choose other ranks.")
        else:
            components.placeholder("No output was recorded", "What a rank prints appears here.")
        return
    footer = phrases.count(total, "line")
    earlier = tag("a", " Show earlier ones.", href=url.here("logs", most=most * 2))
    _draw(
        lines,
        f"The last {most:,} of {footer}." if total > most else f"{footer}.",
        most < min(total, _MAX_LINES) and earlier,
    )


def _draw(lines: Sequence[Line], *footer: object, marked: str = "") -> None:
    view = url.here("logs", line=None)
    log = console_panel(lines, lambda line: f"{view}&line={line.id}", marked, view + marked)
    how = " Times are UTC; click one to see the lines around it."
    components.panel("lines", log, tag("p.muted", *footer, how))


if __name__ == "__main__":
    show()
