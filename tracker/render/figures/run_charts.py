"""Chooses the lines to draw for one run."""

from dataclasses import replace

import plotly.graph_objects as go

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.render.figures import chart_data, style
from tracker.render.figures.curves import SECONDS, STEP, Line, curve_figure
from tracker.store import Store
from tracker.store.buckets import curves
from tracker.store.series import Quantity, Scope, Series, Source, quantities

_MAX_LINES = 8
_MAX_SUSPECTS = 3
_TITLES = {
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "loss_scale": "Loss scale",
    "step_time": "Step time (s)",
}


def title(quantity: Quantity) -> str:
    return _TITLES[quantity.key] if quantity.source is Source.STEPS else quantity.key


def logged(store: Store, run: Assessment) -> list[Quantity]:
    """The run's metrics. In a run that only logs, its loss comes first."""
    found = quantities(store, [run.run_id], Source.METRICS)
    return sorted(found, key=lambda quantity: quantity.key != run.loss_key)


def _run_lines(
    store: Store, run: Assessment, scope: Scope, quantity: Quantity, colour: str
) -> list[Line]:
    """A line per rank where there are few; otherwise a band, and the ranks that findings name."""
    ranks = sorted({member.rank for member in run.members if member.rank is not None})
    if 0 < len(ranks) <= _MAX_LINES and (own := curves(store, scope, quantity, ranks)):
        alone = colour if len(own) == 1 else None
        return [Line(f"rank {c.rank}", c, c.rank or 0, run.findings, alone) for c in own]
    named = [
        r for f in run.findings if f.is_alarm and len(f.ranks) <= _MAX_SUSPECTS for r in f.ranks
    ]
    suspects = list(dict.fromkeys(named))[:_MAX_SUSPECTS]
    lines = []
    for curve in curves(store, scope, quantity):
        name = f"{phrases.count(curve.ranks, 'rank')}: mean, min, max" if curve.ranks else "run"
        # Beside single ranks, the run's colour could be one of theirs.
        lines.append(Line(name, curve, 0, run.findings, None if suspects else colour))
    if suspects:
        own = curves(store, scope, quantity, suspects)
        lines += [Line(f"rank {c.rank}", c, index) for index, c in enumerate(own, 1)]
    return lines


def run_figure(
    store: Store, run: Assessment, scope: Scope, quantity: Quantity, colour: str = style.BLUE
) -> go.Figure:
    """`colour` is for a run that is one line or band."""
    series = Series(replace(scope, by_model=bool(run.final_losses)), quantity)
    lines = _run_lines(store, run, series.scope, quantity, colour)
    x_title = SECONDS if series.by_time else STEP
    figure = curve_figure(lines, x_title, scope.window)
    names = {run.run_id: run.description.name}
    chart_data.attach_points(figure, store, [series], None, names, x_title, lines)
    return figure
