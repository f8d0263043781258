"""The Metrics page: runs, ranks or groups of runs overlaid, and config against result."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd
import streamlit as st

from tracker.analysis import phrases
from tracker.dashboard import (
    chart_sections,
    components,
    groups,
    live,
    search,
    selection,
    url,
    view_menu,
    widgets,
)
from tracker.render.figures import chart_data
from tracker.render.figures.group_curves import SPREADS
from tracker.render.figures.markup import page_url, tag
from tracker.render.figures.overlay_figures import Drawn, Member, OverlayFigures
from tracker.render.figures.overlays import BY_STEP, BY_TIME, Overlays
from tracker.render.figures.tabular import is_number, parallel_figure
from tracker.runners.probe.flatten import flatten
from tracker.store import RunRow, Store
from tracker.store.series import assessments, last_values

_MAX_AXES = 8
_MAX_LINES = 50
_MAX_NAMES = 30  # more would cover each other on an axis
_FINAL_LOSS = "final loss"
_AXIS_PARAMS = ("from", "to", "along", "time")


def _runs(runs: Sequence[RunRow]) -> list[RunRow]:
    """Those that are picked, or else all that a search finds, also as more are recorded."""
    query = url.text("match")
    if query:
        rows = [run for run in runs if not run.archived and search.matches(run, query)]
    else:
        rows = selection.chosen(strict=False)
    with st.container(horizontal=True, vertical_alignment="center"):
        if query:
            components.panel("matched", tag("p", f"{phrases.count(len(rows), 'run')} found"))
        else:
            labels = selection.labels(runs)
            widgets.choices("Runs", "run", labels, [runs[0].id], **widgets.NO_LABEL)
        with st.container(width=240):
            widgets.search("Or all runs with: lr<0.01", "match", resets=["run"])
        view_menu.button("metrics")
    components.notes("match", *search.hints(runs, query))
    return rows


def _lines(rows: Sequence[RunRow], by: Sequence[str]) -> list[groups.Group]:
    """A run that is not grouped is a group of one."""
    if by:
        return groups.grouped(rows, by)
    names, labels = Counter(row.name for row in rows), selection.labels(rows)
    return [
        groups.Group(row.name if names[row.name] == 1 else labels[row.id], [row]) for row in rows
    ]


def _charts(store: Store, rows: Sequence[RunRow]) -> Overlays:
    columns = groups.columns(rows)
    lines = _lines(rows, [column for column in url.texts("group") if column in columns])
    line_of = {run.id: line for line in lines[:_MAX_LINES] for run in line.runs}
    runs = assessments(store, list(line_of))
    overlays = Overlays(store, runs)
    if not overlays.charts:
        how = "Steps appear here as a job trains, and so does whatever it logs:"
        components.placeholder("Nothing to draw yet", how, 'tracker.log({"train/loss": loss})')
        return overlays
    with st.container(horizontal=True, vertical_alignment="bottom"):
        with st.container(width=220):
            hint = f"Find among {phrases.count(len(overlays.charts), 'metric')}"
            query = widgets.search(hint, "find", chart_sections.PARAMETERS)
        axes, usual = (
            {"": "As defined"} | overlays.axes(),
            BY_TIME if url.text("time") == "1" else "",
        )
        axis = widgets.choice("X axis", "x", axes, usual, _AXIS_PARAMS, width=160)
        by = widgets.choices("Group by", "group", columns, placeholder="Nothing", width=180)
        spread = widgets.choice("Band", "band", SPREADS, width=170) if by else ""
        every = range(max(row.world_size for row in rows))
        ranks = widgets.ranks(every, placeholder="All", width=160)
        smoothing = widgets.fraction("Smoothing", "smoothing", width=150)
        log = widgets.switch("Log scale", "log")
        widgets.zoom_reset()
    components.notes(
        "lines",
        len(lines) > _MAX_LINES
        and f"The first {_MAX_LINES} of {len(lines):,} {'groups' if by else 'runs'} are drawn. "
        f"Choose fewer, or group them{' by less' if by else ''}.",
        url.text("x") not in axes and f"None of these runs has `{url.text('x')}` for an x axis.",
    )
    colours = live.feed().colours
    members = {
        run.run_id: Member(line.name, colours[line.runs[-1].id], run)
        for run in runs
        for line in [line_of[run.run_id]]
    }
    drawing = OverlayFigures(store, members, ranks or None, smoothing, log)
    windows = {url.text("along") or axis or BY_STEP: url.window()}

    def figures(names: list[str]) -> Iterator[Drawn]:
        plans = [overlays.plan(name, axis, windows) for name in names]
        return drawing.of_groups(plans, spread) if by else drawing.of_runs(plans)

    chart_sections.draw(overlays, query, figures)
    return overlays


def _results(store: Store, rows: Sequence[RunRow], key: str) -> list[object]:
    """The summary's value, or else the last that was logged."""
    logged = last_values(store, [row.id for row in rows], key)
    if key == _FINAL_LOSS:
        logged = {row.id: row.final_loss for row in rows if row.final_loss is not None} | logged
    return [search.value(row, f"summary.{key}", logged.get(row.id)) for row in rows]


def _config_against_result(store: Store, rows: Sequence[RunRow], logged: Sequence[str]) -> None:
    axes = search.varying(rows)
    if not axes:
        return
    keys = [_FINAL_LOSS] if any(is_number(row.final_loss) for row in rows) else []
    keys += [*logged, *(k for row in rows for k, held in flatten(row.summary) if is_number(held))]
    if not keys:
        return
    components.caption("Config against result", "Drag along an axis to pick out runs.")
    key = widgets.choice("Result", "result", keys, width=300)
    results = zip(rows, _results(store, rows, key), strict=True)
    kept = [(row, result) for row, result in results if is_number(result)]
    columns = [
        (axis.removeprefix("config."), [search.value(row, axis) for row, _ in kept])
        for axis in ["name", *axes[:_MAX_AXES]]
    ] + [(key, [result for _, result in kept])]
    if kept:
        figure = parallel_figure(columns if len(kept) <= _MAX_NAMES else columns[1:])
        table = [(name, pd.Series(own, dtype=object)) for name, own in columns]
        chart_data.attach(figure, lambda: table)
        components.chart("", figure, name="parallel")
    without = len(rows) - len(kept)
    components.notes(
        "parallel",
        len(axes) > _MAX_AXES
        and f"The first {_MAX_AXES} of {len(axes):,} settings that differ are drawn.",
        without > 0
        and f"Left out, with NaN or no value for this result: {phrases.count(without, 'run')}.",
    )


if url.text("media") or url.text("at"):  # a link from when this page showed them
    kept = {name: url.texts(name) for name in ("run", "rank", "media", "at") if url.text(name)}
    st.switch_page("screens/media.py", query_params=kept)
runs, store = selection.runs_or_stop(), live.feed().store
rows = _runs(runs)
if rows:
    _config_against_result(store, rows, _charts(store, rows).keys)
    media = tag("a", "Media", href=page_url("media", run=[row.id for row in rows]))
    components.panel(
        "media", tag("p.muted", "Images, text, histograms and tables are on ", media, ".")
    )
else:
    components.placeholder("No run is chosen", "Choose one or more above.")
live.watch(runs, growing=any(row.ended_at is None for row in rows))
