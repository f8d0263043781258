"""Parallel coordinates: which settings go with which result."""

import math
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from tracker.render.figures import style
from tracker.render.figures.markup import value_text


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def parallel_figure(columns: Sequence[tuple[str, Sequence[Any]]]) -> go.Figure:
    """A line per run and an axis per column. The last column gives the colour."""
    axes = [_axis(name, values) for name, values in columns]
    line = {"color": axes[-1]["values"], "colorscale": [style.BLUE, style.PINK, style.ORANGE]}
    figure = style.blank(height=380, margin={"l": 90, "r": 70, "t": 56, "b": 24})
    return figure.add_parcoords(dimensions=axes, line=line, labelfont_size=13, tickfont_size=11)


def _axis(name: str, values: Sequence[Any]) -> dict[str, Any]:
    label = style.plain(name, 24)
    if all(map(is_number, values)) and len(set(values)) > 6:
        if min(values) <= 0 or max(values) / min(values) < 100:
            return {"label": label, "values": list(values)}
        powers = range(math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))) + 1)
        ticks = {"tickvals": list(powers), "ticktext": [f"{10.0**power:g}" for power in powers]}
        return {"label": label, "values": [math.log10(value) for value in values], **ticks}
    ordered = sorted(values, key=lambda v: (0, v, "") if is_number(v) else (1, 0, value_text(v)))
    levels = list(dict.fromkeys(map(value_text, ordered)))
    return {
        "label": label,
        "values": [levels.index(value_text(value)) for value in values],
        "tickvals": list(range(len(levels))),
        "ticktext": [style.plain(level or "not set", 20) for level in levels],
    }
