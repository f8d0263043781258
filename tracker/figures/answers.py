"""Two columns of a query's answer against each other."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from typing import Any

import plotly.graph_objects as go

from tracker.figures import style
from tracker.figures.markup import value_text

_MOST_GROUPS = 24
_MOST_BARS = 100


def answer_figure(
    x_title: str, xs: Sequence[Any], ys: Sequence[Any], groups: Sequence[Any] | None = None
) -> go.Figure:
    """Lines over numbers and times, points where an x repeats, and bars over anything else."""
    ordered = all(isinstance(x, int | float | Decimal | date) for x in xs if x is not None)
    points: dict[str, list[tuple[Any, float]]] = defaultdict(list)
    for x, y, group in zip(xs, ys, groups or [None] * len(xs), strict=True):
        if x is not None and y is not None:
            points[value_text(group)].append(
                (x if ordered else style.plain(value_text(x), 30), float(y))
            )
    figure = style.blank(height=340, x_title=style.plain(x_title), showlegend=bool(groups))
    for index, (name, own) in enumerate(list(points.items())[:_MOST_GROUPS]):
        colour, dash = style.pen(index)
        x, y = zip(*(sorted(own) if ordered else own[:_MOST_BARS]), strict=True)
        shared = {"x": x, "y": y, "name": style.plain(name), "marker_color": colour}
        if ordered:
            mode = "lines" if 3 < len(x) == len(set(x)) else "markers"
            figure.add_scatter(mode=mode, line_dash=dash, **shared)
        else:
            figure.add_bar(**shared).update_layout(xaxis_type="category")
    return figure
