"""From the mesh and the map of agreement down to one parameter and its drift."""

from collections.abc import Sequence

import streamlit as st

from tracker import phrases
from tracker.assessment import Placement
from tracker.dashboard import controls, current, elements, location
from tracker.figures import mesh
from tracker.figures.drift import drift_figures
from tracker.figures.markup import folded, section, table, tag
from tracker.figures.panels import banner
from tracker.store.series_agreement import Difference, differences

_MOST_LISTED = 200


def _differences(page: current.Current) -> list[Difference]:
    alarms = [f for f in page.run.findings if f.is_alarm and f.attempt == page.attempt]
    last = max((m.steps for m in page.run.members if m.attempt == page.attempt), default=0)
    onset = next((f.step for f in alarms if f.parameters and f.step is not None), last)
    step = controls.number("Step since the start", "step", onset, last, width=170)
    found, differing = differences(page.store, page.run, page.scope, step)

    def row(difference: Difference) -> list[object]:
        target = location.here("ranks", model=difference.model, parameter=difference.parameter)
        return [tag("a", difference.parameter, href=target), phrases.ranks(difference.ranks)]

    if found is None:
        told = f"No checksums per parameter were recorded from step {step:,} on."
    elif differing:
        told = f"Copies of {phrases.count(len(differing), 'parameter')} differ at step {found:,}."
    else:
        told = f"No parameter differs from its copies at step {found:,}."
    rows = table(("Parameter", "Differs on"), map(row, differing[:_MOST_LISTED]), ".short")
    elements.panel("differences", tag("p", tag("b", told)), rows if differing else None)
    return differing


def _drift(page: current.Current, placements: Sequence[Placement], suspect: str | None) -> None:
    names = {p.parameter: p.parameter for p in placements}
    with st.container(horizontal=True):
        name = controls.choice("Parameter", "parameter", names, suspect)
        own = [p for p in placements if p.parameter == name]
        models = {p.model: p.model for p in own}
        if len(models) > 1:
            model = controls.choice("Model", "model", models, width=200)
            own = [p for p in own if p.model == model]
    roles = [tag("p.muted", f"{phrases.sentence(p.role)}: {p.reason}.") for p in own]
    elements.panel("role", *roles)
    figures = drift_figures(page.store, page.run, page.scope, own[0])
    for title in elements.grid(list(figures)):
        elements.titled_chart(title, figures[title], zoom=True)


def show() -> None:
    with current.run_page() as page:
        run = page.run
        if not any(member.rank is not None for member in run.members):
            how = (
                "Ranks appear here when a job trains under `tracker run`; an imported run has none."
            )
            elements.panel("none", banner("quiet", "No rank was recorded", how))
            return
        placements = [p for p in run.placements if p.attempt == page.attempt]
        roles = mesh.placements_panel(run, page.attempt)
        elements.panel(
            "mesh",
            section("Mesh", mesh.mesh_panel(run, page.attempt, linked=True)),
            folded("Copies and shards", roles) if roles else None,
        )
        page.draw_agreement()
        controls.zoom_reset()
        if placements:
            left, right = st.columns([1, 2], gap="large")
            with left:
                differing = _differences(page)
            with right:
                _drift(page, placements, differing[0].parameter if differing else None)


if __name__ == "__main__":
    show()
