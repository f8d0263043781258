"""The heat map of layers against steps under the loss, and one parameter's curves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tracker.render.figures import chart_data, style, unchecked
from tracker.render.figures.layers import Layer
from tracker.store.layer_norms import PAST, Cells
from tracker.store.layer_reader import Array, Measure
from tracker.store.series import Window

TITLES = {
    Measure.GRADIENT: "Gradient norm",
    Measure.RATIO: "Update / weight",
    Measure.WEIGHT: "Weight norm",
    Measure.UPDATE: "Update size",
}
_ZERO, _BROKEN, _FROZEN = "#ff85c4", "#e0182d", style.faded(style.GREY, 0.55)
_CLEAR = "rgba(0,0,0,0)"
_AGAINST_PAST = [[0, "#1668b8"], [0.5, style.faded(style.GREY, 0.14)], [1, "#f59e00"]]
_LOSS_PX, _GAP_PX, _TOP_PX, _BOTTOM_PX = 120, 14, 48, 90
_MAX_DECADES = 8
_MIN_HELD_STEPS = 32  # the longest usual gap between measured updates
_LABEL_LENGTH = 24


def against_past(values: Array) -> Array:
    """Each value over the median of its row's in the columns before it."""
    positive = pd.DataFrame(np.where(values > 0, values, np.nan).T)
    return values / positive.rolling(PAST, min_periods=1).median().ffill().shift().to_numpy().T


def times_past(factor: float) -> str:
    return f"{factor:,.0f}× its past" if 100 <= factor < 1e6 else f"{factor:.3g}× its past"


def margin_of(cells: Cells) -> str:
    return f" ± {cells.error:.0%}" if cells.error else ""


def layer_map(
    loss: go.Figure,
    cells: Cells,
    layers: Sequence[Layer],
    measure: Measure,
    relative: bool,
    window: Window | None,
) -> go.Figure:
    """Adds the map to the figure of the `loss`, so that the two share their x axis."""
    columns, edges = _columns(cells)
    high, steps, broken, has_zero, factors = (
        np.where(columns >= 0, array[:, columns], missing)
        for array, missing in (
            (cells.high, np.nan),
            (cells.high_step, -1),
            (cells.broken_step, -1),
            (cells.has_zero, False),
            (against_past(cells.high), np.nan),
        )
    )
    is_absent = np.isnan(high) & (broken < 0)
    is_frozen = is_absent & np.array([[layer.is_frozen] for layer in layers])
    is_frozen &= measure is not Measure.WEIGHT
    steps = np.where(broken >= 0, broken, np.where(is_absent, np.ceil(edges[:-1]), steps))
    shared = {
        "type": "heatmap",
        "x": edges.tolist(),
        "yaxis": "y2",
        "ygap": 1,
        "customdata": steps.astype(int).tolist(),
        "hoverongaps": False,
        "meta": {"rows": [layer.params for layer in layers]},
    }
    shown = np.where(np.isnan(factors), 1, factors) if relative else high
    with np.errstate(all="ignore"):
        z = np.where((high > 0) & (broken < 0), np.log10(shown), np.nan)
    visible = z[:, (edges[1:] > window[0]) & (edges[:-1] < window[1])] if window else z
    value = f"{'≈ ' if cells.error else ''}%{{text:.4~g}}{margin_of(cells)}"
    texts = [["" if f is None else f"<br>{times_past(f)}" for f in row] for row in _plain(factors)]
    hover = f"%{{y}}: {value} at step %{{customdata:,}}%{{hovertext}}<extra></extra>"
    values = {"name": TITLES[measure], "z": _plain(z.round(4)), "text": _plain(high)}
    values |= {"hovertext": texts, "hovertemplate": hover}
    unchecked.add(loss, [values | _colours(visible, measure, relative) | shared])
    for name, colour, where in (
        ("zero", _ZERO, (high == 0) & (broken < 0)),
        ("NaN or infinite", _BROKEN, broken >= 0),
        ("frozen", _FROZEN, is_frozen),
        ("not measured", _CLEAR, is_absent & ~is_frozen),
    ):
        if where.any():
            hover = f"%{{y}}: {name} at step %{{customdata:,}}<extra></extra>"
            look = {"colorscale": [[0, colour], [1, colour]], "showscale": False}
            z = np.where(where, 1, np.array(None)).tolist()
            unchecked.add(loss, [{"name": name, "z": z, "hovertemplate": hover} | look | shared])
            if colour != _CLEAR:
                style.legend_entry(loss, name, colour)
    dotted = {"color": style.GREY, "width": 1, "dash": "dot"}
    _strike(loss, "not measured", is_absent & ~is_frozen, edges, dotted)
    _strike(loss, "partly zero", has_zero, edges, {"color": _ZERO, "width": 3})
    chart_data.attach(loss, lambda: _table(cells, layers, measure))
    return _lay_out(loss, layers, window or (edges[0], edges[-1]))


def _table(cells: Cells, layers: Sequence[Layer], measure: Measure) -> chart_data.Table:
    """The values of the cells, where the figure holds their logarithms."""
    rows, columns = np.nonzero(cells.is_measured)
    broken = cells.broken_step[rows, columns]
    values = {
        "layer": [layers[row].label for row in rows.tolist()],
        "first_step": cells.starts[columns],
        "last_step": cells.starts[columns] + cells.width - 1,
        "step": np.where(broken < 0, cells.high_step[rows, columns], broken),
        measure.value: np.where(broken < 0, cells.high[rows, columns], np.nan),
        "relative_error": np.full(len(rows), cells.error),
    }
    return [(title, pd.Series(column)) for title, column in values.items()]


def _plain(values: Array) -> list[list[float | None]]:
    rows: list[list[float | None]] = np.where(np.isnan(values), np.array(None), values).tolist()
    return rows


def _columns(cells: Cells) -> tuple[Array, Array]:
    """The columns to draw, with -1 for a gap, and their edges.

    Some values are measured at every few steps. Each then reaches to the next, or the map would be
    all stripes.
    """
    measured, starts = np.flatnonzero(cells.is_measured.any(0)), cells.starts
    gaps = np.diff(starts[measured])
    longest = max(_MIN_HELD_STEPS + cells.width, 4 * np.median(gaps)) if len(gaps) else 0
    columns: list[int] = []
    edges: list[int] = []
    for column, gap in zip(measured.tolist(), [*gaps, 0], strict=True):
        columns += [column, -1] if gap > longest else [column]
        edges += [starts[column], starts[column] + cells.width][: 1 + int(gap > longest)]
    return np.array(columns), np.array([*edges, starts[measured[-1]] + cells.width]) - 0.5


def _colours(z: Array, measure: Measure, relative: bool) -> dict[str, Any]:
    """`z` holds logarithms."""
    known = z[~np.isnan(z)] if not np.isnan(z).all() else np.zeros(1)
    if relative:
        least = math.log10(1.05 if measure is Measure.WEIGHT else 10)
        high = min(max(least, np.abs(known).max()), 2)
        low, ticks = -high, [-high, 0, high]
        labels = [f"÷ {10**high:.3g}", "as before", f"× {10**high:.3g}"]
    else:
        high = math.ceil(known.max())
        low = max(min(math.floor(known.min()), high - 1), high - _MAX_DECADES)
        ticks = list(range(high, low - 1, -1 if high - low < 5 else -2))
        labels = [f"{10.0**tick:g}" if -3 < tick < 4 else f"1e{tick}" for tick in ticks]
    bar = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "ypad": 8}
    bar |= {"thickness": 9, "lenmode": "pixels", "len": 220, "x": 1, "xanchor": "right"}
    bar |= {"outlinewidth": 0, "tickvals": ticks, "ticktext": labels, "tickangle": 0}
    scale = _AGAINST_PAST if relative else "Viridis"
    return {"zmin": low, "zmax": high, "colorscale": scale, "colorbar": bar}


def _strike(figure: go.Figure, name: str, where: Array, edges: Array, line: Any) -> None:
    """A line through each stretch of these cells."""
    rows, changes = np.nonzero(np.diff(where, axis=1, prepend=False, append=False))
    if len(rows):
        x = [one for pair in edges[changes].reshape(-1, 2).tolist() for one in (*pair, None)]
        y = [one for row in rows[::2].tolist() for one in (row, row, None)]
        figure.add_scatter(
            name=name, x=x, y=y, yaxis="y2", mode="lines", line=line, hoverinfo="skip"
        )


def _lay_out(figure: go.Figure, layers: Sequence[Layer], steps: Window) -> go.Figure:
    rows = len(layers) * (26 if len(layers) <= 12 else 17 if len(layers) <= 44 else 13)
    inner = rows + _GAP_PX + _LOSS_PX
    labels = style.ticks([style.plain(layer.label, _LABEL_LENGTH) for layer in layers])
    figure.update_shapes(yref="y domain")  # a line through the map would hide that step's cells
    return figure.update_layout(
        height=inner + _TOP_PX + _BOTTOM_PX,
        margin={"t": _TOP_PX, "b": _BOTTOM_PX, "l": style.room_for(labels["ticktext"])},
        showlegend=True,
        legend={"itemclick": False, "itemdoubleclick": False, "y": 1 + 4 / inner},
        xaxis={"anchor": "y2", "showgrid": False, "range": steps, "autorange": False},
        xaxis_uirevision=str(steps),
        yaxis={"domain": [1 - _LOSS_PX / inner, 1], "nticks": 4},
        yaxis_title={"text": "loss", "standoff": 4, "font": {"size": 12}},
        yaxis2={"domain": [0, rows / inner], "range": [len(layers) - 0.5, -0.5], **labels}
        | {"anchor": "x", "fixedrange": True, "automargin": True, "tickfont": {"size": 11}}
        | {"ticklabeloverflow": "allow"}
        | {"showgrid": False, "zeroline": False, "ticks": "", "ticklabelstandoff": 4},
    )


def parameter_figure(
    cells: Cells, measure: Measure, window: Window | None, colour: str
) -> go.Figure:
    """The first row's lowest and highest value in each column, so that a spike survives."""
    steps = np.concatenate([cells.low_step[0], cells.high_step[0]])
    points = pd.DataFrame({"x": steps, "y": np.concatenate([cells.low[0], cells.high[0]])})
    points = points.dropna().drop_duplicates().sort_values("x")
    x, y = points["x"].tolist(), points["y"].to_numpy()
    is_wide = len(y) and y.min() > 0 and y.max() > 30 * y.min()
    figure = style.zoomed(
        window,
        hovermode="closest",
        showlegend=False,
        yaxis={"type": "log", "dtick": 1} if is_wide else {},
    )
    hover = f"{'≈ ' if cells.error else ''}%{{y:.4~g}}{margin_of(cells)} at %{{x:,}}<extra></extra>"
    line = {"color": colour, "width": 1.7}
    mode = "lines" if len(x) > 3 else "lines+markers"
    name = TITLES[measure]
    figure.add_scatter(name=name, x=x, y=y.tolist(), mode=mode, line=line, hovertemplate=hover)
    if cells.error:
        band = {"x": x, "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip"}
        figure.add_scatter(y=(y / (1 + cells.error)).tolist(), **band)
        fill = {"fill": "tonexty", "fillcolor": style.faded(colour, 0.2)}
        figure.add_scatter(y=(y / (1 - min(cells.error, 0.9))).tolist(), **band, **fill)
    if broken := [int(step) for step in cells.broken_step[0] if step >= 0]:
        figure.add_scatter(
            x=broken,
            y=[y.max() if len(y) else 1] * len(broken),
            mode="markers",
            marker={"symbol": "x", "color": _BROKEN, "size": 8},
            hovertemplate="NaN or infinite at %{x:,}<extra></extra>",
        )
    return figure
