"""What each rank printed."""

import streamlit as st

from tracker import phrases
from tracker.dashboard import controls, current, elements, location
from tracker.figures.console import console_panel
from tracker.figures.markup import tag
from tracker.figures.panels import banner
from tracker.store.series_records import console_lines

_PAGE = 500
_MOST = 10_000
_STREAMS = {"": "Both streams", "stdout": "stdout", "stderr": "stderr"}


def show() -> None:
    with current.run_page(by_attempt=False) as page:
        known = sorted({member.rank for member in page.run.members if member.rank is not None})
        quiet = {"label_visibility": "collapsed"}
        with st.container(horizontal=True):
            text = controls.search("Search", "q", placeholder="Search the output", **quiet)
            options = {str(rank): f"rank {rank}" for rank in known}
            ranks = controls.choices("Ranks", "rank", options, placeholder="All ranks", **quiet)
            stream = controls.choice("Stream", "stream", _STREAMS, width=170, **quiet)
        most = min(location.integer("most") or _PAGE, _MOST)
        lines, total = console_lines(
            page.store, page.run.run_id, list(map(int, ranks)), stream, text, most
        )
        if not lines:
            if text or ranks or stream:
                empty = banner(
                    "quiet", "No line matches", "Clear the search or choose other ranks."
                )
            else:
                empty = banner(
                    "quiet", "No output was recorded", "What a rank prints appears here."
                )
            elements.panel("lines", empty)
            return
        told = phrases.count(total, "line")
        earlier = tag("a", " Show earlier ones.", href=location.here("logs", most=most * 2))
        elements.panel(
            "lines",
            console_panel(lines),
            tag(
                "p.muted",
                f"The last {most:,} of {told}." if total > most else f"{told}.",
                most < min(total, _MOST) and earlier,
            ),
        )


if __name__ == "__main__":
    show()
