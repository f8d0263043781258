"""Charts of a table: two columns of a query's result, or a sweep as parallel coordinates."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from typing import Any

import plotly.graph_objects as go

from tracker.render.figures import style, unchecked
from tracker.render.figures.markup import value_text

_MAX_GROUPS = 24
_MAX_BARS = 100
_SWEEP = "_is_sweep"  # a Plotly figure takes attributes that start with `_`

Points = list[tuple[Any, float]]


def query_figure(
    x_title: str, xs: Sequence[Any], ys: Sequence[Any], groups: Sequence[Any] | None = None
) -> tuple[go.Figure, str]:
    """Lines over numbers and times, points where an x repeats, and bars over anything else.

    Also returns a note on what the figure leaves out.
    """
    ordered = all(isinstance(x, int | float | Decimal | date) for x in xs if x is not None)
    points: dict[str, Points] = defaultdict(list)
    for x, y, group in zip(xs, ys, groups or [None] * len(xs), strict=True):
        if x is not None and y is not None:
            points[_text(group)].append((x, float(y)))
    drawn = dict(list(points.items())[:_MAX_GROUPS])
    figure = style.blank(height=340, x_title=style.plain(x_title), showlegend=bool(groups))
    notes = []
    if len(points) > len(drawn):
        kind = "lines" if ordered else "groups"
        notes.append(f"The chart has the first {len(drawn)} of {len(points):,} {kind}.")
    if ordered:
        _add_lines(figure, drawn)
    elif (bars := _add_bars(figure, drawn)) > _MAX_BARS:
        notes.append(f"The chart has the first {_MAX_BARS} of {bars:,} bars.")
    if empty := len(xs) - sum(map(len, points.values())):
        notes.append(f"X or Y is null in {empty:,} of the rows.")
    return figure, " ".join(notes)


def _text(value: Any) -> str:
    """Floats in full, so that two that differ are never taken for one."""
    return repr(value) if isinstance(value, float) else value_text(value)


def _add_lines(figure: go.Figure, groups: dict[str, Points]) -> None:
    for index, (name, own) in enumerate(groups.items()):
        colour, dash = style.line_style(index)
        x, y = zip(*sorted(own), strict=True)
        mode = "lines" if 3 < len(x) == len(set(x)) else "markers"
        figure.add_scatter(
            x=x, y=y, name=style.plain(name), mode=mode, marker_color=colour, line_dash=dash
        )


def _add_bars(figure: go.Figure, groups: dict[str, Points]) -> int:
    """Returns the number of bars. Each row gets its own: Plotly adds up bars of one label."""
    positions: dict[tuple[str, int], int] = {}
    for index, (name, own) in enumerate(groups.items()):
        seen: Counter[str] = Counter()
        bars = []
        for x, y in own:
            seen[label := _text(x)] += 1
            if (position := positions.setdefault((label, seen[label]), len(positions))) < _MAX_BARS:
                bars.append((position, y, style.plain(label, 200)))
        figure.add_bar(
            x=[bar[0] for bar in bars],
            y=[bar[1] for bar in bars],
            hovertext=[bar[2] for bar in bars],
            hovertemplate="%{hovertext}: %{y:.6~g}<extra>%{fullData.name}</extra>",
            name=style.plain(name),
            marker_color=style.line_style(index)[0],
        )
    labels = [style.plain(label, 30) for label, _ in list(positions)[:_MAX_BARS]]
    figure.update_xaxes(**style.ticks(labels), showgrid=False)
    return len(positions)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def parallel_figure(columns: Sequence[tuple[str, Sequence[Any]]]) -> go.Figure:
    """A line per run and an axis per column. The last column gives the colour."""
    axes = [_axis(name, values) for name, values in columns]
    scale = [[0, style.BLUE], [0.5, style.PINK], [1, style.ORANGE]]
    lines = {"dimensions": axes, "line": {"color": axes[-1]["values"], "colorscale": scale}}
    fonts = {"labelfont": {"size": 13}, "tickfont": {"size": 11}}
    figure = style.blank(height=380, margin={"l": 90, "r": 70, "t": 56, "b": 24})
    unchecked.add(figure, [{"type": "parcoords"} | lines | fonts])
    setattr(figure, _SWEEP, True)
    return figure


def is_sweep(figure: go.Figure) -> bool:
    """Whether it is from `parallel_figure`, and so plain enough to be drawn without WebGL."""
    return hasattr(figure, _SWEEP)


def _axis(name: str, values: Sequence[Any]) -> dict[str, Any]:
    label = style.plain(name, 24)
    if all(map(is_number, values)) and len(set(values)) > 6:
        if min(values) <= 0 or max(values) / min(values) < 100:
            return {"label": label, "values": list(values)}
        powers = range(math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))) + 1)
        ticks = {"tickvals": list(powers), "ticktext": [f"{10.0**power:g}" for power in powers]}
        return {"label": label, "values": [math.log10(value) for value in values], **ticks}
    ordered = sorted(values, key=lambda v: (0, v, "") if is_number(v) else (1, 0, value_text(v)))
    levels = {level: at for at, level in enumerate(dict.fromkeys(map(value_text, ordered)))}
    ticks = style.ticks([style.plain(level or "not set", 20) for level in levels])
    return {"label": label, "values": [levels[value_text(v)] for v in values], **ticks}
