"""Does one run compute what another does?"""

import streamlit as st

from tracker.compare import Comparison, Quantity, compare_runs
from tracker.dashboard import controls, current, elements, live, location
from tracker.render.figures import comparison as figures
from tracker.render.figures.panels import banner

_ROLES = {
    "reference": "Reference",
    "candidate": "Candidate",
    "calibration": "Second reference, to calibrate (optional)",
}
_OF_ONE_PAIR = ("quantity", "parameter")


@st.cache_resource(max_entries=8, show_spinner="Comparing the runs")
def _compared(reference: str, candidate: str, calibration: str, version: str) -> Comparison:
    """`version` only tells the cache when a run has changed."""
    data = live.feed().data
    second = data.run(calibration) if calibration else None
    return compare_runs(data.run(reference), data.run(candidate), calibration=second)


def _charts(comparison: Comparison) -> None:
    first = figures.first_divergence(comparison)
    recorded = {cell.quantity for cell in comparison.distances}
    left, right = st.columns(2, gap="medium") if recorded else (st.container(), st.container())
    if comparison.reference.losses or comparison.candidate.losses:
        with left:
            elements.titled_chart("Loss", figures.losses_figure(comparison))
    if not recorded:
        return
    options = {str(q): f"Initial weights and {q}" for q in Quantity if q is not Quantity.WEIGHTS}
    with st.container(horizontal=True):
        quantity = Quantity(
            controls.choice(
                "Compare", "quantity", options, first.quantity if first else None, width=280
            )
        )
        cells = figures.cells_of(comparison, quantity)
        names = {name: name for name in figures.farthest_first(cells)}
        if not names:
            return
        name = controls.choice(
            "Parameter, farthest first",
            "parameter",
            names,
            first.parameter if first else None,
            width=420,
        )
    with right:
        own = [cell for cell in cells if cell.parameter == name]
        elements.titled_chart(f"Distance of {name}", figures.distance_figure(own), name="distance")
    title = "Distance against tolerance"
    if len(names) > figures.MOST_ROWS:
        title += f": the {figures.MOST_ROWS} farthest of {len(names):,} parameters"
    elements.titled_chart(title, figures.distance_map(comparison, quantity), name="map")


def show() -> None:
    current.runs_or_stop()
    rows = [row for role in _ROLES for row in current.named(role)]
    runs = live.feed().runs()
    options = {"": "Choose a run"} | current.labels(runs)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        reference, candidate, calibration = (
            controls.choice(label, role, options, resets=_OF_ONE_PAIR)
            for role, label in _ROLES.items()
        )
        swapped = {"reference": candidate, "candidate": reference}
        st.button("Swap", on_click=location.choose, args=(swapped,))
    if reference and candidate:
        comparison = _compared(reference, candidate, calibration, repr(rows))
        elements.panel("verdict", figures.verdict_panel(comparison))
        _charts(comparison)
        elements.panel("tables", figures.tables_panel(comparison))
    else:
        how = (
            "Record the plain run and the parallel one with the same seed and data, "
            "then choose them above. Their weights, gradients and updates are compared "
            "parameter by parameter, whatever the sharding."
        )
        elements.panel("verdict", banner("quiet", "Does one run compute what another does?", how))
    live.watch(runs)


if __name__ == "__main__":
    show()
