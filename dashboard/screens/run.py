"""One run: its findings, its curves by rank, and the map of agreement and overflow."""

from dataclasses import replace

import streamlit as st

from tracker.analysis import phrases
from tracker.dashboard import agreement, controls, current, elements
from tracker.render.figures import overview, panels
from tracker.render.figures.agreement import mapped_attempts, unmapped_note
from tracker.render.figures.markup import address, folded, table, tag
from tracker.store.series import Source, quantities
from tracker.store.series_records import checkpoints

_ALWAYS = ("loss", "grad_norm")


def _charts(page: current.Current) -> None:
    store, run, scope = page.store, page.run, replace(page.scope, attempt=None)
    recorded = quantities(store, [run.run_id], Source.STEPS)
    first = [quantity for quantity in recorded if quantity.key in _ALWAYS]
    if not recorded:
        first = overview.logged(store, run)[:4]
    for quantity in elements.grid(first):
        figure = overview.run_figure(store, run, scope, quantity)
        elements.titled_chart(overview.title(quantity), figure, zoom=True)
    for attempt in mapped_attempts(run):
        agreement.draw(page, attempt)
    if note := unmapped_note(run):
        link = tag("a", "Ranks", href=address("ranks", run=run.run_id))
        elements.panel("unmapped", tag("p.muted", note, " ", link, " has the map of each."))
    if not recorded and not first:
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        rest = [quantity for quantity in recorded if quantity not in first]
        more = bool(rest) and controls.switch("Learning rate, loss scale and step time", "more")
        controls.zoom_reset()
        st.caption("Drag across a chart to zoom in. Click the map to see the parameters at a step.")
    for quantity in elements.grid(rest if more else [], 3):
        figure = overview.run_figure(store, run, scope, quantity)
        elements.titled_chart(overview.title(quantity), figure, zoom=True)


def show() -> None:
    with current.run_page(by_attempt=False) as page:
        run = page.run
        elements.panel("findings", panels.findings_panel(run, linked=True))
        _charts(page)
        saved = checkpoints(page.store, run.run_id)
        elements.panel(
            "about",
            tag(
                "p", tag("a", "All metrics of this run →", href=address("metrics", run=run.run_id))
            ),
            panels.about_panel(run),
            folded(
                f"The latest {phrases.count(len(saved), 'checkpoint')}",
                table(
                    ("step", "rank", "path", "bytes"),
                    [list(row.values()) for row in saved],
                    ".wrap",
                ),
            )
            if saved
            else None,
        )


if __name__ == "__main__":
    show()
