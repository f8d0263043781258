"""The Overview page: one run's findings, alerts and latest values, curves and agreement map."""

import streamlit as st

from tracker.analysis import phrases
from tracker.dashboard import components, live, selection, widgets
from tracker.render.figures import panels, run_charts
from tracker.render.figures.agreement import mapped_attempts, unmapped_note
from tracker.render.figures.lineage import lineage_panel
from tracker.render.figures.markup import folded, page_url, table, tag
from tracker.store import lineage
from tracker.store.script_output import checkpoints
from tracker.store.series import Quantity, Source, quantities

_ALWAYS = ("loss", "grad_norm")


def _charts(page: selection.RunPage) -> None:
    store, run, scope = page.store, page.run, page.scope

    def draw(shown: list[Quantity], columns: int) -> None:
        for quantity in components.grid(shown, columns):
            figure = run_charts.run_figure(store, run, scope, quantity, live.colour(run.run_id))
            components.chart(run_charts.title(quantity), figure, zoom=True)

    recorded = quantities(store, [run.run_id], Source.STEPS)
    first = [quantity for quantity in recorded if quantity.key in _ALWAYS]
    if not recorded:
        first = run_charts.logged(store, run)[:4]
    draw(first, 2)
    for attempt in mapped_attempts(run):
        page.draw_map(attempt)
    if note := unmapped_note(run):
        link = tag("a", "Ranks", href=page_url("ranks", run=run.run_id))
        components.panel("unmapped", tag("p.muted", note, " ", link, " has the map of each."))
    if not recorded and not first:
        how = "Curves appear once the job takes a step, or passes a number to `tracker.log`."
        components.placeholder("Nothing to draw yet", how)
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        rest = [quantity for quantity in recorded if quantity not in first]
        more = bool(rest) and widgets.switch("Learning rate, loss scale and step time", "more")
        widgets.zoom_reset()
        st.caption("Drag across a chart to zoom in. Click the map to see the parameters at a step.")
    draw(rest if more else [], 3)


with selection.run_page() as page:
    run = page.run
    findings = panels.findings_panel(run, linked=True)
    components.panel("findings", findings, panels.alerts_panel(run), panels.latest_panel(run))
    _charts(page)
    onward = [
        tag("a", "All metrics of this run →", href=page_url("metrics", run=run.run_id)),
        tag("a", "Its code and packages →", href=page_url("changes", reference=run.run_id)),
    ]
    saved = [list(row.values()) for row in checkpoints(page.store, run.run_id)]
    title = f"The latest {phrases.count(len(saved), 'checkpoint')}"
    listed = bool(saved) and folded(title, table(("step", "rank", "path", "bytes"), saved, ".wrap"))
    links = lineage_panel(lineage.of_run(page.store, run.run_id))
    components.panel("about", tag("p.onward", onward), links, panels.about_panel(run), listed)
