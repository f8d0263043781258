"""The Model page: layers against steps, down to one parameter's curves."""

from collections.abc import Sequence
from dataclasses import replace

import plotly.graph_objects as go
import streamlit as st
from markupsafe import Markup

from tracker.dashboard import components, live, selection, url, widgets
from tracker.render.figures import layer_table, run_charts, style
from tracker.render.figures.layer_map import TITLES, layer_map, margin_of, parameter_figure
from tracker.render.figures.layers import Layer, ModelTree
from tracker.render.figures.markup import join, muted, section, tag
from tracker.store import layer_norms
from tracker.store.layer_norms import Cells
from tracker.store.layer_reader import Key, Measure, key_of
from tracker.store.series import Quantity, Source

_MAPPED = {one.value: TITLES[one] for one in (Measure.GRADIENT, Measure.RATIO, Measure.WEIGHT)}
_SCALES = {"log": "Log scale", "past": "Against its past"}
_TOP = {"module": None, "part": None, "parameter": None}
_MAX_NOTES, _MAX_SPIKES = 3, 20
_SAMPLED = "only the one with the largest gradient norm was read. Zoom in to read them all."
_WHY_NOT = (
    "Frozen parameters have none, updates are measured at some steps only, and runs of older "
    "versions of tracker have only weight norms."
)

Groups = tuple[tuple[Key, ...], ...]


def _read(page: selection.RunPage, groups: Groups, measure: Measure) -> Cells:
    return layer_norms.read(page.store, page.run, page.scope, groups, measure)


def _loss(page: selection.RunPage) -> go.Figure:
    loss, colour = Quantity(Source.STEPS, "loss"), live.colour(page.run.run_id)
    return run_charts.run_figure(page.store, page.run, page.scope, loss, colour)


def _marked(figure: go.Figure) -> go.Figure:
    if (step := url.integer("step")) is not None:
        line = {"color": style.GREY, "width": 1}
        figure.add_shape(type="line", x0=step, x1=step, y0=0, y1=1, yref="paper", line=line)
    return figure


def _path(name: str, is_open: bool) -> None:
    """Links to the whole model, and to each module around this one."""
    parts = name.split(".") if name else []
    links = [tag("a", "Model", href=url.here("model", **_TOP))]
    for count, part in enumerate(parts, 1):
        target = url.here("model", **_TOP | {"module": ".".join(parts[:count])})
        is_last = is_open and count == len(parts)
        links.append(join(" / ", tag("b", part) if is_last else tag("a", part, href=target)))
    if parts or url.text("part"):
        components.panel("path", tag("nav", links, aria_label="Modules"))


def _remarks(tree: ModelTree, keys: set[Key], found: Sequence[Cells]) -> None:
    noted = [
        (name, one.note) for name, one in tree.names.items() if one.note and key_of(one) in keys
    ]
    margin = max(map(margin_of, found))
    components.panel(
        "remarks",
        muted(margin and f"Updates are estimates,{margin} in 999 cases of 1,000. Zero is exact."),
        any(one.is_sampled for one in found)
        and muted(f"Of each {found[0].width:,} steps, {_SAMPLED}"),
        any(one.after_clipping for one in found)
        and muted("Some gradients were read after clipping."),
        [tag("p.muted", tag("code", name), " ", note) for name, note in noted[:_MAX_NOTES]],
        len(noted) > _MAX_NOTES and muted(f"Likewise {len(noted) - _MAX_NOTES:,} more."),
    )


def _parameter(page: selection.RunPage, tree: ModelTree, name: str) -> None:
    _path(name, is_open=True)
    key, colour = key_of(tree.names[name]), live.colour(page.run.run_id)
    found = {measure: _read(page, ((key,),), measure) for measure in Measure}
    for measure in components.grid(list(found)):
        cells, title = found[measure], TITLES[measure]
        if cells.is_measured.any():
            figure = _marked(parameter_figure(cells, measure, page.scope.window, colour))
            estimate = f" (estimate,{margin_of(cells)})" if cells.error else ""
            components.chart(title + estimate, figure, title, zoom=True)
        else:
            components.placeholder(f"{title}: not measured", _WHY_NOT)
    components.chart("Loss", _marked(_loss(page)), zoom=True)
    _remarks(tree, {key}, list(found.values()))


def _link(layer: Layer) -> str:
    return url.here("model", **layer.params)


def _at_step(page: selection.RunPage, layers: list[Layer], groups: Groups) -> Markup | None:
    """Says which layer stands out at the chosen step, and returns the table of all."""
    if (step := url.integer("step")) is None:
        found = (one for one in page.run.findings if one.kind == "loss_spike")
        steps = [one.job_step for one in found if page.scope.attempt in (None, one.attempt)]
        links = [tag("a", f"{one:,}", href=url.here("model", step=one)) for one in steps if one]
        if links:
            shown = Markup(", ").join(links[:_MAX_SPIKES])
            components.panel("onsets", tag("p", "The loss spiked at step ", shown))
        return None
    near = replace(page, scope=replace(page.scope, window=(step - layer_table.LEAD_STEPS, step)))
    cells = {Measure(name): _read(near, groups, Measure(name)) for name in _MAPPED}
    if step not in cells[Measure.WEIGHT].starts:
        return muted(f"There is no step {step:,} here.")
    if onsets := layer_table.onsets(layers, cells, _link):
        components.panel("onsets", onsets)
    return section(f"At step {step:,}", layer_table.values_table(layers, cells, _link))


def _map(page: selection.RunPage, tree: ModelTree, measure: Measure, relative: bool) -> None:
    module, part = url.text("module"), url.text("part")
    _path(module, is_open=not part)
    if not (layers := tree.layers(module, part, url.text("unfold") == "1")):
        components.placeholder("This run has no such module", "Go back to the whole model above.")
        return
    groups = tuple(layer.keys for layer in layers)
    cells = _read(page, groups, measure)
    if not cells.is_measured.any():
        components.placeholder(f"{TITLES[measure]}: not measured at these steps", _WHY_NOT)
        return
    table = _at_step(page, layers, groups)
    figure = layer_map(_marked(_loss(page)), cells, layers, measure, relative, page.scope.window)
    title = TITLES[measure] + (f" (estimate,{margin_of(cells)})" if cells.error else "")
    remarks = ["Click a row to open it, or the loss to list the layers at that step. Drag to zoom."]
    if cells.width > 1 and not cells.is_sampled:
        remarks.append(f"A cell shows the largest value in its {cells.width:,} steps.")
    components.chart(title, figure, "layers", zoom=True, click=url.here("model"), remarks=remarks)
    _remarks(tree, {key for group in groups for key in group}, [cells])
    components.panel("at step", table)


def _model(page: selection.RunPage) -> None:
    run = page.run
    with st.container(horizontal=True, vertical_alignment="center"):
        if len(attempts := sorted({str(whole.attempt) for whole in run.wholes}, key=int)) > 1:
            options = {"all": "All attempts"} | {one: f"Attempt {one}" for one in attempts}
            picked = widgets.choice("Attempt", "attempt", options, width=140, **widgets.NO_LABEL)
            if picked != "all":
                page = replace(page, scope=replace(page.scope, attempt=int(picked)))
        tree = ModelTree(one for one in run.wholes if page.scope.attempt in (None, one.attempt))
        if not (name := tree.find(url.text("parameter"))):
            usual = (
                Measure.GRADIENT if layer_norms.has_gradients(page.store, run) else Measure.WEIGHT
            )
            measure = widgets.choice(
                "Value", "value", _MAPPED, usual, width=165, **widgets.NO_LABEL
            )
            scale = widgets.choice("Scale", "scale", _SCALES, width=165, **widgets.NO_LABEL)
            widgets.switch("Each parameter", "unfold", resets=("part",))
        options = {"": "Find a parameter"} | {one: one for one in tree.names}
        widgets.choice("Parameter", "parameter", options, name, width=300, **widgets.NO_LABEL)
        widgets.zoom_reset()
    if name:
        _parameter(page, tree, name)
        return
    if missing := url.text("parameter"):
        components.panel("missing", tag("p.muted", "There is no parameter ", tag("code", missing)))
    _map(page, tree, Measure(measure), scale == "past")


with selection.run_page() as page:
    if page.run.wholes:
        _model(page)
    else:
        components.placeholder(
            "No parameters were recorded",
            "Layers appear once an optimizer steps under `tracker run`. An imported run has none.",
            "tracker run -- python train.py",
        )
