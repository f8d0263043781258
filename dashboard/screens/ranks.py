"""The Ranks page: the mesh, the agreement map, and one parameter's drift."""

from collections.abc import Sequence

import streamlit as st

from tracker.analysis.assessment import Placement
from tracker.dashboard import components, selection, url, widgets
from tracker.render.figures import agreement, mesh
from tracker.render.figures.drift import drift_figures
from tracker.render.figures.markup import folded, section
from tracker.store.replica_agreement import step_agreement

Name = tuple[str, str]  # of a model, and of a parameter in it


def _differences(page: selection.RunPage) -> Name | None:
    """Shows one step, and returns the first parameter that differs there."""
    default, last = agreement.default_step(page.run, page.attempt)
    step = widgets.number("Step", "step", default, last, width=170)
    found = step_agreement(page.store, page.run, page.scope, step)
    panel = agreement.step_panel(
        page.run, step, found, lambda model, name: url.here("ranks", model=model, parameter=name)
    )
    components.panel("differences", panel)
    return next(iter(agreement.differing_parameters(found)), None)


def _drift(page: selection.RunPage, placements: Sequence[Placement], suspect: Name | None) -> None:
    names = [p.parameter for p in placements]
    first_model, first_name = suspect or (None, None)
    with st.container(horizontal=True):
        name = widgets.choice("Parameter", "parameter", names, first_name)
        own = [p for p in placements if p.parameter == name]
        models = [p.model for p in own]
        if len(set(models)) > 1:
            model = widgets.choice("Model", "model", models, first_model, width=200)
            own = [p for p in own if p.model == model]
    components.panel("role", *map(mesh.role_note, own))
    figures = drift_figures(page.store, page.run, page.scope, own[0])
    for title in components.grid(list(figures)):
        components.chart(title, figures[title], zoom=True)


def _ranks(page: selection.RunPage) -> None:
    roles = mesh.placements_panel(page.run, page.attempt)
    components.panel(
        "mesh",
        section("Mesh", mesh.mesh_panel(page.run, page.attempt, linked=True)),
        roles and folded("Replicas and shards", roles),
    )
    page.draw_map(page.attempt)
    widgets.zoom_reset()
    if placements := [p for p in page.run.placements if p.attempt == page.attempt]:
        left, right = st.columns([1, 2], gap="large")
        with left:
            suspect = _differences(page)
        with right:
            _drift(page, placements, suspect)


with selection.run_page(by_attempt=True) as page:
    if any(member.rank is not None for member in page.run.members):
        _ranks(page)
    else:
        how = "Ranks appear once a job trains under `tracker run`. An imported run has none."
        components.placeholder("No rank was recorded", how)
