"""The Compare page: does one run compute what another does?"""

import streamlit as st

from tracker.compare import Comparison, Quantity, compare_runs
from tracker.dashboard import components, live, selection, url, widgets
from tracker.render.figures import comparison as figures
from tracker.render.figures.markup import page_url, tag

_ROLES = {
    "reference": "Reference",
    "candidate": "Candidate",
    "calibration": "Second reference (optional)",
}
_PAIR_PARAMS = ("quantity", "parameter")


@st.cache_resource(max_entries=8, show_spinner="Comparing the runs")
def _compared(reference: str, candidate: str, calibration: str, version: str) -> Comparison:
    """`version` only tells the cache when a run has changed."""
    data = live.feed().store.data
    second = data.run(calibration) if calibration else None
    return compare_runs(data.run(reference), data.run(candidate), calibration=second)


def _charts(comparison: Comparison) -> None:
    first = figures.first_divergence(comparison)
    recorded = {cell.quantity for cell in comparison.distances}
    left, right = st.columns(2, gap="medium") if recorded else (st.container(), st.container())
    if comparison.reference.losses or comparison.candidate.losses:
        with left:
            colours = [live.colour(run.id) for run in (comparison.reference, comparison.candidate)]
            components.chart("Loss", figures.losses_figure(comparison, colours))
    if not recorded:
        return
    options = {str(q): f"Initial weights and {q}" for q in Quantity if q is not Quantity.WEIGHTS}
    first_quantity, first_name = (first.quantity, first.parameter) if first else (None, None)
    with st.container(horizontal=True):
        picked = widgets.choice("Compare", "quantity", options, first_quantity, width=280)
        quantity = Quantity(picked)
        cells = figures.cells_of(comparison, quantity)
        if not (names := figures.farthest_first(cells)):
            return
        label = "Parameter, farthest first"
        name = widgets.choice(label, "parameter", names, first_name, width=420)
    with right:
        own = [cell for cell in cells if cell.parameter == name]
        components.chart(f"Difference in {name}", figures.distance_figure(own), name="distance")
    title = "Differences, against what rounding explains"
    if len(names) > figures.MAX_ROWS:
        title += f": the {figures.MAX_ROWS} farthest of {len(names):,} parameters"
    components.chart(title, figures.distance_map(comparison, quantity), name="map", wide=True)


selection.runs_or_stop()
rows = [row for role in _ROLES for row in selection.named(role)]
runs = live.feed().runs()
options = {"": "Choose a run"} | selection.labels(runs)
with st.container(horizontal=True, vertical_alignment="bottom"):
    reference, candidate, calibration = (
        widgets.choice(label, role, options, resets=_PAIR_PARAMS) for role, label in _ROLES.items()
    )
    swapped = {"reference": candidate, "candidate": reference}
    st.button("Swap", on_click=url.choose, args=(swapped,))
if reference and candidate:
    comparison = _compared(reference, candidate, calibration, repr(rows))
    target = page_url("changes", reference=reference, candidate=candidate)
    changes = tag("p", tag("a", "What changed in config, code and packages →", href=target))
    components.panel("verdict", figures.verdict_panel(comparison), changes)
    _charts(comparison)
    components.panel("tables", figures.tables_panel(comparison))
else:
    how = (
        "Record the plain run and the parallel one with the same seed and data, "
        "then choose them above. Their weights, gradients and updates are compared "
        "parameter by parameter, whatever the sharding."
    )
    components.placeholder("Does one run compute what another does?", how)
live.watch(runs)
