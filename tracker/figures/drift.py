"""One parameter's norm over the steps, on each rank that holds it."""

import pandas as pd
import plotly.graph_objects as go

from tracker import phrases
from tracker.assessment import Assessment, Placement
from tracker.figures import style
from tracker.store import Store
from tracker.store.series import Scope
from tracker.store.series_agreement import broken_ties, drift, tied_norms

_MOST_LINES = 8
_SUSPECT_COLOURS = (style.RED, style.ORANGE, style.PINK, style.GREEN, style.SKY, style.GREY)


def drift_figures(
    store: Store, run: Assessment, scope: Scope, placement: Placement
) -> dict[str, go.Figure]:
    """By title: the norm, and for copies how far each is from the others."""
    for tie in broken_ties(run, scope.attempt):
        if placement.parameter in tie.parameters:
            figure = _blank(scope)
            for index, (name, own) in enumerate(
                tied_norms(store, run, scope, tie).groupby("parameter")
            ):
                colour, dash = style.pen(index)
                line = {"color": colour, "dash": dash}
                figure.add_scatter(
                    x=own["step"] + scope.offset,
                    y=own["norm"],
                    name=style.plain(name),
                    mode="lines",
                    line=line,
                )
            style.mark(figure, (tie.step or 0) + scope.offset, "bits differ", style.RED)
            return {"Norms of the tied weights": figure}
    rows = drift(store, run, scope, placement)
    rows = rows.assign(step=rows["step"] + scope.offset)
    figures = {"Norm": _by_rank(rows, "norm", scope)}
    if rows["differs"].any():
        figures["Drift: norm minus the copies' median"] = _by_rank(rows, "gap", scope)
    return figures


def _blank(scope: Scope) -> go.Figure:
    figure = style.blank(x_title="job step" if scope.offset else "step", showlegend=True)
    return style.show_window(figure, scope.window)


def _by_rank(rows: pd.DataFrame, column: str, scope: Scope) -> go.Figure:
    """A line for each rank that differs, or for each of a few shards; a band for the rest."""
    figure, ranks = _blank(scope), rows["rank"].unique().tolist()
    suspects = rows.loc[rows["differs"]].sort_values("step")["rank"].unique().tolist()
    if suspects:
        alone = dict(zip(suspects, _SUSPECT_COLOURS, strict=False))
    elif len(ranks) <= _MOST_LINES and not rows["gap"].count():
        alone = {rank: style.pen(rank)[0] for rank in ranks}
    else:
        alone = {}
    others = rows[~rows["rank"].isin(alone)]
    if len(others):
        spread = others.groupby("step")[column].agg(["min", "max"])
        name = phrases.ranks(others["rank"].unique().tolist())
        edge = {"x": spread.index, "mode": "lines", "line_color": style.BLUE, "legendgroup": "rest"}
        figure.add_scatter(y=spread["min"], name=name, showlegend=False, **edge)
        fill = {"fill": "tonexty", "fillcolor": style.faded(style.BLUE, 0.16)}
        figure.add_scatter(y=spread["max"], name=name, **fill, **edge)
    for rank, colour in sorted(alone.items()):
        own = rows[rows["rank"] == rank]
        figure.add_scatter(
            x=own["step"], y=own[column], name=f"rank {rank}", mode="lines", line_color=colour
        )
    if suspects and column == "norm":
        style.mark(figure, rows.loc[rows["differs"], "step"].min(), "bits differ", style.RED)
    return figure
