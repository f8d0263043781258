"""Curves of several runs or ranks on top of each other, logged media, and config against result."""

from collections.abc import Sequence

import streamlit as st

from tracker.assessment import Assessment
from tracker.dashboard import controls, current, elements, listing, live, location, media
from tracker.figures import overview
from tracker.figures.curves import Line, curve_figure
from tracker.figures.markup import flattened
from tracker.figures.panels import banner
from tracker.figures.parallel import is_number, parallel_figure
from tracker.store import RunRow, Store
from tracker.store.series import Quantity, Scope, Source, curves, quantities, step_offsets

_USUAL_CHARTS = 8
_MOST_AXES = 8


def _lines(
    store: Store,
    runs: Sequence[tuple[str, Assessment, Scope]],
    quantity: Quantity,
    ranks: list[int],
) -> list[Line]:
    lines = []
    for position, (name, run, scope) in enumerate(runs):
        for curve in curves(store, scope, quantity, ranks or None):
            if curve.rank is None:
                lines.append(Line(name, curve, position, run.findings))
            else:
                label = f"{name}, rank {curve.rank}" if len(runs) > 1 else f"rank {curve.rank}"
                pen = position * len(ranks) + ranks.index(curve.rank)
                lines.append(Line(label, curve, pen, run.findings))
    return lines


def _curves(store: Store, rows: Sequence[RunRow]) -> None:
    ids = [row.id for row in rows]
    recorded = quantities(store, ids, Source.STEPS)
    logged = quantities(store, ids, Source.METRICS)
    available = {str(quantity): quantity for quantity in recorded[:2] + logged + recorded[2:]}
    if not available:
        how = "Steps appear here as a job trains, and so does whatever it passes to `tracker.log`."
        elements.panel("none", banner("quiet", "Nothing to draw yet", how))
        return
    titles = {key: overview.title(quantity) for key, quantity in available.items()}
    keys = controls.choices(
        f"Metrics ({len(titles):,} recorded)", "metric", titles, list(available)[:_USUAL_CHARTS]
    )
    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        options = {str(rank): f"rank {rank}" for rank in range(max(r.world_size for r in rows))}
        picked = controls.choices(
            "Ranks", "rank", options, placeholder="All: mean, min and max", width=300
        )
        smoothing = controls.fraction("Smoothing", "smoothing", width=200)
        log = controls.switch("Log scale", "log")
        by_time = controls.switch("Time axis", "time", resets=("from", "to"))
        controls.zoom_reset()
    names = [row.name for row in rows]
    runs = [
        (
            row.name if names.count(row.name) == 1 else f"{row.name} · {row.id}",
            store.assessment(row.id),
            Scope(row.id, None, location.window(), by_time, step_offsets(store, row.id)),
        )
        for row in rows
    ]
    scope = runs[0][2]
    for key in elements.grid(keys):
        lines = _lines(store, runs, available[key], list(map(int, picked)))
        x_title = overview.x_title(scope, available[key])
        figure = curve_figure(lines, x_title, scope.window, smoothing, log)
        elements.titled_chart(titles[key], figure, name=key, zoom=True)


def _config_against_result(store: Store, rows: Sequence[RunRow]) -> None:
    axes = listing.varying(rows, "config.")[:_MOST_AXES]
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
        for axis in ["name", *axes]
    ]
    elements.chart("parallel", parallel_figure([*columns, (key, [result for _, result in kept])]))


def show() -> None:
    rows = current.chosen()
    runs, store = live.feed().runs(), live.feed().store
    controls.choices("Runs", "run", current.labels(runs), [runs[0].id])
    if rows:
        _curves(store, rows)
        _config_against_result(store, rows)
        media.show(store, rows)
    else:
        elements.panel("none", banner("quiet", "No run is chosen", "Choose one or more above."))
    live.watch(runs, growing=any(row.ended_at is None for row in rows))


if __name__ == "__main__":
    show()
