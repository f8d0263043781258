"""Where a step's time goes, over steps and by rank; and samples a second."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from tracker.render.figures import style, unchecked
from tracker.store.schema import PHASE_COLUMNS
from tracker.store.series import Window

MAX_RANKS = 32
_COLOURS = dict(
    zip(
        PHASE_COLUMNS,
        (style.ORANGE, style.SKY, style.BLUE, style.GREEN, style.PINK, style.GREY),
        strict=True,
    )
)
_SECONDS = {"tickformat": "~s", "ticksuffix": "s", "rangemode": "tozero"}


def _steps(rows: pd.DataFrame) -> dict[str, Any]:
    spans = rows[["first", "last"]].to_numpy().tolist()
    return {
        "x": [(first + last) / 2 for first, last in spans],
        "text": [f"step {a:,}" if a == b else f"mean of steps {a:,} to {b:,}" for a, b in spans],
    }


def phases_figure(rows: pd.DataFrame, window: Window | None) -> go.Figure:
    figure = style.zoomed(window, barmode="stack", bargap=0, yaxis=_SECONDS, hovermode="closest")
    shared = _steps(rows) | {"type": "bar", "width": (rows["last"] - rows["first"] + 1).tolist()}
    for phase, colour in _COLOURS.items():
        look = {"marker": {"color": colour, "line": {"width": 0}}, "textposition": "none"}
        hover = f"{phase}: %{{y:.3~s}}s, %{{text}}<extra></extra>"
        bars = {"name": phase, "y": rows[phase].tolist(), "hovertemplate": hover}
        unchecked.add(figure, [bars | look | shared])
    return figure.update_layout(legend_traceorder="normal")


def shown_ranks(rows: pd.DataFrame) -> pd.DataFrame:
    """Of many, those that wait least, which hold the others up, and those that wait most."""
    if len(rows) <= MAX_RANKS:
        return rows
    ordered = rows.sort_values("waiting", kind="stable")
    return pd.concat([ordered[: MAX_RANKS // 2], ordered[-MAX_RANKS // 2 :]]).sort_values("rank")


def ranks_figure(rows: pd.DataFrame) -> go.Figure:
    figure = style.blank(
        height=100 + len(rows) * (28 if len(rows) <= 8 else 17),
        barmode="stack",
        legend_traceorder="normal",
        hovermode="closest",
        xaxis=_SECONDS | {"fixedrange": True},
        yaxis={"type": "category", "autorange": "reversed", "showgrid": False, "dtick": 1},
    )
    ranks, total = [f"rank {rank}" for rank in rows["rank"]], rows[list(_COLOURS)].sum(axis=1)
    for phase, colour in _COLOURS.items():
        figure.add_bar(
            name=phase,
            x=rows[phase].tolist(),
            y=ranks,
            customdata=(rows[phase] / total).tolist(),
            orientation="h",
            marker={"color": colour},
            hovertemplate=f"%{{y}}, {phase}: %{{x:.3~s}}s, %{{customdata:.0%}}<extra></extra>",
        )
    return figure


def rate_figure(rows: pd.DataFrame, count: str, window: Window | None, colour: str) -> go.Figure:
    figure = style.zoomed(window, showlegend=False, hovermode="closest")
    figure.add_scatter(
        name=count,
        y=rows[count].tolist(),
        mode="lines" if len(rows) > 3 else "lines+markers",
        line={"color": colour, "width": 1.7},
        hovertemplate="%{y:,.4~r}, %{text}<extra></extra>",
        **_steps(rows),
    )
    return figure.update_yaxes(rangemode="tozero", exponentformat="SI")
