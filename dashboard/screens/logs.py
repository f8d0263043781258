"""What each rank printed."""

from collections.abc import Sequence

import streamlit as st

from tracker.analysis import phrases
from tracker.dashboard import controls, current, elements, location
from tracker.render.figures.console import console_panel
from tracker.render.figures.markup import tag
from tracker.render.figures.panels import banner
from tracker.store.series_records import Line, console_lines, lines_around

_PAGE = 500
_MOST = 10_000
_STREAMS = {"": "Both streams", "stdout": "stdout", "stderr": "stderr"}


def show() -> None:
    with current.run_page(by_attempt=False) as page:
        known = sorted({member.rank for member in page.run.members if member.rank is not None})
        quiet = {"label_visibility": "collapsed"}
        with st.container(horizontal=True):
            text = controls.search(
                "Search", "q", ("line",), placeholder="Search the output", **quiet
            )
            options = {str(rank): f"rank {rank}" for rank in known}
            ranks = controls.choices("Ranks", "rank", options, placeholder="All ranks", **quiet)
            stream = controls.choice(
                "Stream", "stream", _STREAMS, resets=("line",), width=170, **quiet
            )
        chosen, marked = list(map(int, ranks)), location.text("line")
        if marked and (lines := lines_around(page.store, page.run.run_id, marked, chosen)):
            back = "Back to the search." if text else "Back to the end."
            told = tag("a", back, href=location.here("logs", line=None))
            _draw(lines, "The lines around the marked one. ", told, marked=marked)
        else:
            _last_lines(page, chosen, stream, text)


def _last_lines(page: current.Current, ranks: list[int], stream: str, text: str) -> None:
    most = min(location.integer("most") or _PAGE, _MOST)
    lines, total = console_lines(page.store, page.run.run_id, ranks, stream, text, most)
    if not lines:
        if text or ranks or stream:
            empty = banner("quiet", "No line matches", "Clear the search or choose other ranks.")
        else:
            empty = banner("quiet", "No output was recorded", "What a rank prints appears here.")
        elements.panel("lines", empty)
        return
    told = phrases.count(total, "line")
    earlier = tag("a", " Show earlier ones.", href=location.here("logs", most=most * 2))
    _draw(
        lines,
        f"The last {most:,} of {told}." if total > most else f"{told}.",
        most < min(total, _MOST) and earlier,
    )


def _draw(lines: Sequence[Line], *told: object, marked: str = "") -> None:
    view = location.here("logs", line=None)
    log = console_panel(lines, lambda line: f"{view}&line={line.id}", marked, view + marked)
    how = " Times are UTC; click one to see the lines around it."
    elements.panel("lines", log, tag("p.muted", *told, how))


if __name__ == "__main__":
    show()
