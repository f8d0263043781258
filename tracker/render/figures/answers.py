"""Two columns of a query's answer against each other."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from typing import Any

import plotly.graph_objects as go

from tracker.render.figures import style
from tracker.render.figures.markup import value_text

_MAX_GROUPS = 24
_MAX_BARS = 100

Points = list[tuple[Any, float]]


def answer_figure(
    x_title: str, xs: Sequence[Any], ys: Sequence[Any], groups: Sequence[Any] | None = None
) -> tuple[go.Figure, str]:
    """Lines over numbers and times, points where an x repeats, and bars over anything else.

    With the figure comes a word about what it leaves out.
    """
    ordered = all(isinstance(x, int | float | Decimal | date) for x in xs if x is not None)
    points: dict[str, Points] = defaultdict(list)
    for x, y, group in zip(xs, ys, groups or [None] * len(xs), strict=True):
        if x is not None and y is not None:
            points[_text(group)].append((x, float(y)))
    drawn = dict(list(points.items())[:_MAX_GROUPS])
    figure = style.blank(height=340, x_title=style.plain(x_title), showlegend=bool(groups))
    told = []
    if len(points) > len(drawn):
        kind = "lines" if ordered else "groups"
        told.append(f"The chart has the first {len(drawn)} of {len(points):,} {kind}.")
    if ordered:
        _add_lines(figure, drawn)
    elif (bars := _add_bars(figure, drawn)) > _MAX_BARS:
        told.append(f"The chart has the first {_MAX_BARS} of {bars:,} bars.")
    if empty := len(xs) - sum(map(len, points.values())):
        told.append(f"X or Y is null in {empty:,} of the rows.")
    return figure, " ".join(told)


def _text(value: Any) -> str:
    """Floats in full, so that two that differ are never taken for one."""
    return repr(value) if isinstance(value, float) else value_text(value)


def _add_lines(figure: go.Figure, groups: dict[str, Points]) -> None:
    for index, (name, own) in enumerate(groups.items()):
        colour, dash = style.pen(index)
        x, y = zip(*sorted(own), strict=True)
        mode = "lines" if 3 < len(x) == len(set(x)) else "markers"
        figure.add_scatter(
            x=x, y=y, name=style.plain(name), mode=mode, marker_color=colour, line_dash=dash
        )


def _add_bars(figure: go.Figure, groups: dict[str, Points]) -> int:
    """Counts the places. Each row has its own, since Plotly adds up bars of one label."""
    places: dict[tuple[str, int], int] = {}
    for index, (name, own) in enumerate(groups.items()):
        seen: Counter[str] = Counter()
        bars = []
        for x, y in own:
            seen[label := _text(x)] += 1
            if (place := places.setdefault((label, seen[label]), len(places))) < _MAX_BARS:
                bars.append((place, y, style.plain(label, 200)))
        figure.add_bar(
            x=[bar[0] for bar in bars],
            y=[bar[1] for bar in bars],
            hovertext=[bar[2] for bar in bars],
            hovertemplate="%{hovertext}: %{y:.6~g}<extra>%{fullData.name}</extra>",
            name=style.plain(name),
            marker_color=style.pen(index)[0],
        )
    labels = [style.plain(label, 30) for label, _ in list(places)[:_MAX_BARS]]
    figure.update_xaxes(tickvals=list(range(len(labels))), ticktext=labels, showgrid=False)
    return len(places)
