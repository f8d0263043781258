"""Curves of several runs or ranks on top of each other, logged media, and config against result."""

from collections.abc import Sequence

import streamlit as st

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.dashboard import controls, current, elements, listing, live, location, media, overlay
from tracker.render.figures import overview
from tracker.render.figures.curves import Line, curve_figure
from tracker.render.figures.markup import flattened
from tracker.render.figures.panels import banner
from tracker.render.figures.parallel import is_number, parallel_figure
from tracker.store import RunRow, Store
from tracker.store.series import Scope, Source, curves

_MOST_AXES = 8


def _lines(
    store: Store,
    runs: Sequence[tuple[str, Assessment, Scope]],
    chart: overlay.Chart,
    ranks: list[int],
) -> list[Line]:
    lines = []
    for position, (name, run, scope) in enumerate(runs):
        quantity = chart.quantities.get(run.run_id)
        for curve in curves(store, scope, quantity, ranks or None) if quantity else ():
            if curve.rank is None:
                lines.append(Line(name, curve, position, run.findings))
            else:
                label = f"{name}, rank {curve.rank}" if len(runs) > 1 else f"rank {curve.rank}"
                pen = position * len(ranks) + ranks.index(curve.rank)
                lines.append(Line(label, curve, pen, run.findings))
    return lines


def _ranks(rows: Sequence[RunRow]) -> list[int]:
    options = {str(rank): f"rank {rank}" for rank in range(max(r.world_size for r in rows))}
    everything = "All: mean, min and max"
    picked = controls.choices("Ranks", "rank", options, placeholder=everything, width=300)
    return list(map(int, picked))


def _curves(store: Store, rows: Sequence[RunRow]) -> list[int]:
    """Returns the ranks that are chosen."""
    assessments = [store.assessment(row.id) for row in rows]
    available = overlay.charts(store, assessments)
    if not available:
        how = "Steps appear here as a job trains, and so does whatever it passes to `tracker.log`."
        elements.panel("none", banner("quiet", "Nothing to draw yet", how))
        return _ranks(rows)
    titles = {key: chart.title for key, chart in available.items()}
    keys = controls.choices(
        f"Metrics ({len(titles):,} recorded)", "metric", titles, overlay.usual(available)
    )
    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        ranks = _ranks(rows)
        smoothing = controls.fraction("Smoothing", "smoothing", width=200)
        log = controls.switch("Log scale", "log")
        by_time = controls.switch("Time axis", "time", resets=("from", "to"))
        controls.zoom_reset()
    names = [row.name for row in rows]
    runs = [
        (
            row.name if names.count(row.name) == 1 else f"{row.name} · {row.id}",
            run,
            Scope(row.id, None, location.window(), by_time, by_model=bool(run.final_losses)),
        )
        for row, run in zip(rows, assessments, strict=True)
    ]
    scope = runs[0][2]
    for key in elements.grid(keys):
        chart = available[key]
        x_title = overview.x_title(scope, min(chart.quantities.values()))
        lines = _lines(store, runs, chart, ranks)
        figure = curve_figure(lines, x_title, scope.window, smoothing, log)
        elements.titled_chart(chart.title, figure, name=key, zoom=True)
        if len(drawn := set(chart.quantities.values())) > 1:
            logged = ", ".join(f"`{q.key}`" for q in sorted(drawn) if q.source is Source.METRICS)
            elements.notes(key, [f"With what was logged as {logged}."])
    return ranks


def _config_against_result(store: Store, rows: Sequence[RunRow]) -> None:
    axes = listing.varying(rows, "config.")
    if not axes:
        return
    results = [
        {"final loss": row.final_loss} | store.last_metrics(row.id) | flattened(row.summary)
        for row in rows
    ]
    keys = {key: key for own in results for key, value in own.items() if is_number(value)}
    if not keys:
        return
    elements.caption("Config against result", "Drag along an axis to pick out runs.")
    key = controls.choice("Result", "result", keys, width=300)
    kept = [
        (listing.values(row), own[key])
        for row, own in zip(rows, results, strict=True)
        if is_number(own.get(key))
    ]
    columns = [
        (axis.removeprefix("config."), [values.get(axis) for values, _ in kept])
        for axis in ["name", *axes[:_MOST_AXES]]
    ]
    elements.chart("parallel", parallel_figure([*columns, (key, [result for _, result in kept])]))
    told = []
    if len(axes) > _MOST_AXES:
        told.append(f"The first {_MOST_AXES} of {len(axes):,} settings that differ are drawn.")
    if len(kept) < len(rows):
        without = phrases.count(len(rows) - len(kept), "run")
        told.append(f"Left out, with NaN or no value for this result: {without}.")
    elements.notes("parallel", told)


def show() -> None:
    rows = current.chosen()
    runs, store = live.feed().runs(), live.feed().store
    controls.choices("Runs", "run", current.labels(runs), [runs[0].id])
    if rows:
        ranks = _curves(store, rows)
        _config_against_result(store, rows)
        media.show(store, rows, ranks)
    else:
        elements.panel("none", banner("quiet", "No run is chosen", "Choose one or more above."))
    live.watch(runs, growing=any(row.ended_at is None for row in rows))


if __name__ == "__main__":
    show()
