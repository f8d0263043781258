"""Chooses the lines that show one run best, at any number of ranks."""

from dataclasses import replace

import plotly.graph_objects as go

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.render.figures.curves import Line, curve_figure
from tracker.store import Store
from tracker.store.series import Quantity, Scope, Source, curves, quantities

_MOST_LINES = 8
_MOST_SUSPECTS = 3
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


def x_title(scope: Scope, quantity: Quantity) -> str:
    if scope.by_time or quantity.source is Source.SYSTEM:
        return "seconds since the start"
    return "step"


def run_lines(store: Store, run: Assessment, scope: Scope, quantity: Quantity) -> list[Line]:
    """A line per rank where there are few; otherwise a band, and the ranks that findings name."""
    scope = replace(scope, by_model=bool(run.final_losses))
    ranks = sorted({member.rank for member in run.members if member.rank is not None})
    if 0 < len(ranks) <= _MOST_LINES and (own := curves(store, scope, quantity, ranks)):
        return [Line(f"rank {c.rank}", c, c.rank or 0, run.findings) for c in own]
    lines = [
        Line(
            f"{phrases.count(c.ranks, 'rank')}: mean, min, max" if c.ranks else "run",
            c,
            0,
            run.findings,
        )
        for c in curves(store, scope, quantity)
    ]
    named = [
        r for f in run.findings if f.is_alarm and len(f.ranks) <= _MOST_SUSPECTS for r in f.ranks
    ]
    if suspects := list(dict.fromkeys(named))[:_MOST_SUSPECTS]:
        own = curves(store, scope, quantity, suspects)
        lines += [Line(f"rank {c.rank}", c, pen) for pen, c in enumerate(own, 1)]
    return lines


def run_figure(store: Store, run: Assessment, scope: Scope, quantity: Quantity) -> go.Figure:
    lines = run_lines(store, run, scope, quantity)
    return curve_figure(lines, x_title(scope, quantity), scope.window)
