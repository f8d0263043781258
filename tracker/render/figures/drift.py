"""One parameter's norm over the steps, on each rank that holds it."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment, Placement
from tracker.analysis.findings import Divergence, Finding
from tracker.analysis.topology.replicas import norm_gap
from tracker.render.figures import style
from tracker.store import Store
from tracker.store.replica_agreement import attempt_divergences, norms
from tracker.store.series import Scope

_MAX_LINES = 8
_SUSPECT_COLOURS = (style.RED, style.ORANGE, style.PINK, style.GREEN, style.SKY, style.GREY)


def furthest(run: Assessment, finding: Finding) -> Placement | None:
    """The parameter in which a finding gives the size of its drift."""
    name = finding.evidence.get("furthest_parameter")
    own = (one for other, one in attempt_divergences(run, finding.attempt) if other is finding)
    models = {one.model for one in own if name in one.parameters}
    rows = (row for row in run.placements if row.attempt == finding.attempt)
    return next((row for row in rows if row.parameter == name and row.model in models), None)


def drift_figures(
    store: Store, run: Assessment, scope: Scope, placement: Placement
) -> dict[str, go.Figure]:
    """By title: the norm, and where a finding says that it diverged, by how much."""
    name, model = placement.parameter, placement.model
    differing = [
        (finding, one)
        for finding, one in attempt_divergences(run, scope.attempt)
        if finding.is_alarm and one.model == model and name in one.parameters
    ]
    own = [one for _, one in differing]
    ties = [finding for finding, _ in differing if finding.kind == "tied_weight_desync"]
    if ties and len(ties[0].parameters) > 1:
        rows = norms(store, run, scope, ties[0].parameters)
        rows = rows[rows["rank"].isin(ties[0].ranks)]
        return {"Norms of the tied weights": _marked(_by_name(rows, scope), rows, own)}
    rows = norms(store, run, scope, [name], model)
    suspects = list(dict.fromkeys(rank for one in own for rank in one.ranks))
    figures = {"Norm": _marked(_by_rank(rows, suspects, placement, scope), rows, own)}
    if suspects:
        gaps = _gaps(rows, suspects, _replica_groups(run, placement), scope)
        figures["Drift: relative difference of the norms"] = gaps
    return figures


def _marked(figure: go.Figure, rows: pd.DataFrame, own: Sequence[Divergence]) -> go.Figure:
    onset = min((one.first_step for one in own), default=None)
    if onset is not None and rows["step"].min() <= onset <= rows["step"].max():
        first = rows.loc[rows["step"] >= onset, "job_step"].min()
        style.vertical_line(figure, first, "diverged", style.RED)
    return figure


def _by_name(rows: pd.DataFrame, scope: Scope) -> go.Figure:
    figure = style.zoomed(scope.window)
    for index, (name, own) in enumerate(rows.groupby("parameter")):
        (colour, dash), means = style.line_style(index), own.groupby("job_step")["norm"].mean()
        line = {"color": colour, "dash": dash}
        figure.add_scatter(x=means.index, y=means, name=style.plain(name), mode="lines", line=line)
    return figure


def _by_rank(
    rows: pd.DataFrame, suspects: Sequence[int], placement: Placement, scope: Scope
) -> go.Figure:
    """A line for each rank that differs, or for each of a few shards; a band for the rest."""
    figure, ranks = style.zoomed(scope.window), rows["rank"].unique().tolist()
    alone = dict(zip(suspects, _SUSPECT_COLOURS, strict=False))
    if not suspects and len(ranks) <= _MAX_LINES and not placement.groups:
        alone = {rank: style.line_style(rank)[0] for rank in ranks}
    others = rows[~rows["rank"].isin(alone)]
    if len(others):
        spread = others.groupby("job_step")["norm"].agg(["min", "max"])
        name = phrases.ranks(others["rank"].unique().tolist())
        edge = {"x": spread.index, "mode": "lines", "line_color": style.BLUE, "legendgroup": "rest"}
        figure.add_scatter(y=spread["min"], name=name, showlegend=False, **edge)
        fill = {"fill": "tonexty", "fillcolor": style.faded(style.BLUE, 0.16)}
        figure.add_scatter(y=spread["max"], name=name, **fill, **edge)
    for rank, colour in sorted(alone.items()):
        own = rows[rows["rank"] == rank]
        figure.add_scatter(
            x=own["job_step"], y=own["norm"], name=f"rank {rank}", mode="lines", line_color=colour
        )
    return figure


def _replica_groups(run: Assessment, placement: Placement) -> list[set[int]]:
    """Without those that are part of a larger one."""
    key = placement.attempt, placement.model, placement.parameter
    rows = (p for p in run.placements if (p.attempt, p.model, p.parameter) == key)
    groups = [set(group) for row in rows for group in row.groups]
    return [group for group in groups if not any(group < other for other in groups)]


def _gaps(
    rows: pd.DataFrame, suspects: Sequence[int], groups: Sequence[set[int]], scope: Scope
) -> go.Figure:
    """A line for each replica group, by the measure that the finding gives."""
    figure = style.zoomed(scope.window)
    by_rank = rows.pivot(index="job_step", columns="rank", values="norm")
    affected = (group & {*by_rank.columns} for group in groups)
    affected = (group for group in affected if not group.isdisjoint(suspects))
    for group, colour in zip(affected, _SUSPECT_COLOURS, strict=False):
        apart, rest = sorted(group.intersection(suspects)), sorted(group.difference(suspects))
        values = by_rank[apart + rest].dropna()
        gaps = list(map(norm_gap, values[apart].values.tolist(), values[rest].values.tolist()))
        name = phrases.ranks(apart) + (f" from {phrases.ranks(rest)}" if rest else "")
        figure.add_scatter(x=values.index, y=gaps, name=name, mode="lines", line_color=colour)
    return figure
