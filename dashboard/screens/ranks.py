"""From the mesh and the map of agreement down to one parameter and its drift."""

from collections import defaultdict
from collections.abc import Sequence

import streamlit as st

from tracker.analysis import phrases
from tracker.analysis.assessment import Placement
from tracker.dashboard import agreement, controls, current, elements, location
from tracker.render import terminal
from tracker.render.figures import mesh
from tracker.render.figures.drift import drift_figures
from tracker.render.figures.markup import folded, prose, section, table, tag
from tracker.render.figures.panels import banner
from tracker.store.series_agreement import Moment, moment

_MOST_LISTED = 200


Name = tuple[str, str]  # of a model, and of a parameter in it


def _differences(page: current.Current) -> Name | None:
    """Shows what was concluded about one step, and returns the first parameter that differs."""
    run = page.run
    alarms = (f for f in run.findings if f.is_alarm and f.attempt == page.attempt)
    last = max((m.job_step for m in run.members if m.attempt == page.attempt), default=0)
    onsets = (f.job_step for f in alarms if "differing" in f.evidence and f.job_step is not None)
    step = controls.number("Step", "step", next(onsets, last), last, width=170)
    found = moment(page.store, run, page.scope, step)
    differing: dict[Name, set[int]] = defaultdict(set)
    notes = {}
    for finding, one in found.differing if found else ():
        if finding.is_alarm and one.parameters:
            for name in one.parameters:
                differing[one.model, name].update(one.ranks)
        else:
            notes[finding.id] = finding.summary

    def row(model: str, name: str) -> list[object]:
        target = location.here("ranks", model=model, parameter=name)
        return [tag("a", name, href=target), phrases.ranks(differing[model, name])]

    listed = [row(*name) for name in list(differing)[:_MOST_LISTED]]
    rest = len(differing) - len(listed)
    gaps = terminal.coverage_lines(run)[1:]
    elements.panel(
        "differences",
        tag("p", tag("b", _verdict(found, len(differing), step))),
        table(("Parameter", "Differs on"), listed, ".short") if listed else None,
        tag("p.muted", f"And {rest:,} more.") if rest else None,
        *(tag("p", prose(note)) for note in notes.values()),
        tag("p.muted", "Of the last attempt:") if gaps and run.attempts > 1 else None,
        *(tag("p.muted", prose(gap)) for gap in gaps),
    )
    return next(iter(differing), None)


def _verdict(found: Moment | None, parameters: int, step: int) -> str:
    if found is None:
        return f"This attempt has no step {step:,}."
    if parameters:
        return f"Copies of {phrases.count(parameters, 'parameter')} differ at step {step:,}."
    if any(finding.is_alarm for finding, _ in found.differing):
        return f"Copies differ at step {step:,}."
    if found.differing:
        return f"Copies are not equal at step {step:,}, which is no alarm."
    if found.is_compared:
        return f"No parameter differs from its copies at step {step:,}."
    return f"Nothing could be compared here, at step {step:,}."


def _drift(page: current.Current, placements: Sequence[Placement], suspect: Name | None) -> None:
    names = {p.parameter: p.parameter for p in placements}
    first_model, first_name = suspect or (None, None)
    with st.container(horizontal=True):
        name = controls.choice("Parameter", "parameter", names, first_name)
        own = [p for p in placements if p.parameter == name]
        models = {p.model: p.model for p in own}
        if len(models) > 1:
            model = controls.choice("Model", "model", models, first_model, width=200)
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
        agreement.draw(page, page.attempt)
        controls.zoom_reset()
        if placements:
            left, right = st.columns([1, 2], gap="large")
            with left:
                suspect = _differences(page)
            with right:
                _drift(page, placements, suspect)


if __name__ == "__main__":
    show()
