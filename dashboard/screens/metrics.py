"""The Metrics page: runs or ranks overlaid, config against result, and logged media."""

from collections.abc import Sequence

import streamlit as st

from tracker.analysis import phrases
from tracker.dashboard import components, live, search, selection, url, widgets
from tracker.render.figures import run_charts
from tracker.render.figures.curves import curve_figure
from tracker.render.figures.media import histogram_figure, media_panel
from tracker.render.figures.tabular import is_number, parallel_figure
from tracker.runners.probe.flatten import flatten
from tracker.store import RunRow, Store
from tracker.store.script_output import media_at, media_steps
from tracker.store.series import Scope, Source

_MAX_AXES = 8
_MAX_MEDIA_RUNS = 12
_MAX_MEDIA_ITEMS = 128


def _ranks(rows: Sequence[RunRow]) -> list[int]:
    every = range(max(row.world_size for row in rows))
    return widgets.ranks(every, placeholder="All: mean, min and max", width=300)


def _curves(store: Store, rows: Sequence[RunRow]) -> list[int]:
    """Returns the ranks that are chosen."""
    names, labels = [row.name for row in rows], selection.labels(rows)
    runs = {
        row.name if names.count(row.name) == 1 else labels[row.id]: store.assessment(row.id)
        for row in rows
    }
    available = run_charts.overlays(store, runs.values())
    if not available:
        how = "Steps appear here as a job trains, and so does whatever it passes to `tracker.log`."
        components.placeholder("Nothing to draw yet", how)
        return _ranks(rows)
    titles = {key: chart.title for key, chart in available.items()}
    default = run_charts.default_overlays(available)
    keys = widgets.choices(f"Metrics ({len(titles):,} recorded)", "metric", titles, default)
    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        ranks = _ranks(rows)
        smoothing = widgets.fraction("Smoothing", "smoothing", width=200)
        log = widgets.switch("Log scale", "log")
        by_time = widgets.switch("Time axis", "time", resets=("from", "to"))
        widgets.zoom_reset()
    scope = Scope(rows[0].id, window=url.window(), by_time=by_time)
    for key in components.grid(keys):
        chart = available[key]
        x_title = run_charts.x_title(scope, min(chart.quantities.values()))
        lines = run_charts.overlay_lines(store, runs, scope, chart, ranks)
        figure = curve_figure(lines, x_title, scope.window, smoothing, log)
        components.chart(chart.title, figure, name=key, zoom=True)
        if len(drawn := set(chart.quantities.values())) > 1:
            logged = ", ".join(f"`{q.key}`" for q in sorted(drawn) if q.source is Source.METRICS)
            components.notes(key, f"Includes what was logged as {logged}.")
    return ranks


def _config_against_result(store: Store, rows: Sequence[RunRow]) -> None:
    axes = search.varying(rows)
    if not axes:
        return
    results = [
        {"final loss": row.final_loss} | store.last_metrics(row.id) | dict(flatten(row.summary))
        for row in rows
    ]
    keys = [key for own in results for key, value in own.items() if is_number(value)]
    if not keys:
        return
    components.caption("Config against result", "Drag along an axis to pick out runs.")
    key = widgets.choice("Result", "result", keys, width=300)
    kept = [
        (search.values(row), own[key])
        for row, own in zip(rows, results, strict=True)
        if is_number(own.get(key))
    ]
    columns = [
        (axis.removeprefix("config."), [values.get(axis) for values, _ in kept])
        for axis in ["name", *axes[:_MAX_AXES]]
    ] + [(key, [result for _, result in kept])]
    components.chart("", parallel_figure(columns), name="parallel")
    without = len(rows) - len(kept)
    components.notes(
        "parallel",
        len(axes) > _MAX_AXES
        and f"The first {_MAX_AXES} of {len(axes):,} settings that differ are drawn.",
        without > 0
        and f"Left out, with NaN or no value for this result: {phrases.count(without, 'run')}.",
    )


def _media(store: Store, runs: Sequence[RunRow], ranks: list[int]) -> None:
    logged = {run.id: media_steps(store, run.id) for run in runs}
    keys = [key for own in logged.values() for key in own]
    if not keys:
        return
    components.caption("Images, text and histograms")
    with st.container(horizontal=True):
        key = widgets.choice("Key", "media", keys, width=300)
        # The chosen step stays when the key changes, though this key may have none there.
        steps = {step for own in logged.values() for step in own.get(key, ())}
        offered = sorted(steps | set(url.integers("at")), reverse=True)
        options = {"": "latest"} | {str(step): f"{step:,}" for step in offered}
        wanted = int(widgets.choice("Step", "at", options, width=170) or max(steps))
    having = [run for run in runs if key in logged[run.id]]
    components.notes(
        "media",
        len(having) < len(runs) and f"{len(having):,} of the {len(runs):,} runs logged this key.",
        len(having) > _MAX_MEDIA_RUNS
        and f"The first {_MAX_MEDIA_RUNS} of {len(having):,} runs are shown; choose fewer.",
    )
    for run in components.grid(having[:_MAX_MEDIA_RUNS], 3):
        items, total = media_at(store, run.id, key, wanted, ranks, _MAX_MEDIA_ITEMS)
        folder = store.data.run(run.id).path
        components.panel(f"media {run.id}", media_panel(run, folder, key, items, total))
        if figure := histogram_figure(run, key, items):
            components.chart("", figure, name=f"histogram {run.id}")


rows = selection.chosen()
runs, store = live.feed().runs(), live.feed().store
widgets.choices("Runs", "run", selection.labels(runs), [runs[0].id])
if rows:
    ranks = _curves(store, rows)
    _config_against_result(store, rows)
    _media(store, rows, ranks)
else:
    components.placeholder("No run is chosen", "Choose one or more above.")
live.watch(runs, growing=any(row.ended_at is None for row in rows))
