"""Chooses the charts and lines to draw, for one run or for several overlaid."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import plotly.graph_objects as go

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.render.figures.curves import Line, curve_figure
from tracker.store import Store
from tracker.store.series import (
    STEP_COLUMNS,
    Quantity,
    Scope,
    Source,
    curves,
    quantities,
    quantities_by_run,
)

_MAX_LINES = 8
_MAX_SUSPECTS = 3
_MAX_DEFAULT_CHARTS = 8
_LOSS = Quantity(Source.STEPS, "loss")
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
    by_time = scope.by_time or quantity.source is Source.SYSTEM
    return "seconds since the start" if by_time else "step"


def _run_lines(store: Store, run: Assessment, scope: Scope, quantity: Quantity) -> list[Line]:
    """A line per rank where there are few; otherwise a band, and the ranks that findings name."""
    scope = replace(scope, by_model=bool(run.final_losses))
    ranks = sorted({member.rank for member in run.members if member.rank is not None})
    if 0 < len(ranks) <= _MAX_LINES and (own := curves(store, scope, quantity, ranks)):
        return [Line(f"rank {c.rank}", c, c.rank or 0, run.findings) for c in own]
    lines = []
    for curve in curves(store, scope, quantity):
        name = f"{phrases.count(curve.ranks, 'rank')}: mean, min, max" if curve.ranks else "run"
        lines.append(Line(name, curve, 0, run.findings))
    named = [
        r for f in run.findings if f.is_alarm and len(f.ranks) <= _MAX_SUSPECTS for r in f.ranks
    ]
    if suspects := list(dict.fromkeys(named))[:_MAX_SUSPECTS]:
        own = curves(store, scope, quantity, suspects)
        lines += [Line(f"rank {c.rank}", c, index) for index, c in enumerate(own, 1)]
    return lines


def run_figure(store: Store, run: Assessment, scope: Scope, quantity: Quantity) -> go.Figure:
    lines = _run_lines(store, run, scope, quantity)
    return curve_figure(lines, x_title(scope, quantity), scope.window)


@dataclass(frozen=True)
class Overlay:
    """One chart of several runs, which may have different names for the same value."""

    title: str
    quantities: Mapping[str, Quantity]  # by run id


def overlays(store: Store, runs: Collection[Assessment]) -> dict[str, Overlay]:
    """By their name in the URL: loss and gradient norm, what was logged, then the rest."""
    ids = [run.run_id for run in runs]
    by_run = quantities_by_run(store, ids, Source.STEPS)
    recorded = {
        quantity: {run_id: quantity for run_id, own in by_run.items() if quantity in own}
        for quantity in (Quantity(Source.STEPS, key) for key in STEP_COLUMNS)
    }
    logged_losses = {
        run.run_id: Quantity(Source.METRICS, run.loss_key) for run in runs if run.loss_key
    }
    if recorded[_LOSS] or len(set(logged_losses.values())) > 1:
        recorded[_LOSS] = logged_losses | recorded[_LOSS]
    first = [(str(q), Overlay(title(q), own)) for q, own in recorded.items() if own]
    titles = {chart.title for _, chart in first}
    metrics = [
        (str(q), Overlay(f"{q.key} (logged)" if q.key in titles else q.key, own))
        for q, own in _merge_by_case(quantities_by_run(store, ids, Source.METRICS)).items()
    ]
    return dict(first[:2] + metrics + first[2:])


def default_overlays(available: Mapping[str, Overlay]) -> list[str]:
    """The first few, less a logged loss that the chart of losses shows already."""
    losses = available[str(_LOSS)].quantities.items() if str(_LOSS) in available else {}.items()
    return [
        name
        for name, chart in available.items()
        if name == str(_LOSS) or not chart.quantities.items() <= losses
    ][:_MAX_DEFAULT_CHARTS]


def _merge_by_case(by_run: Mapping[str, Sequence[Quantity]]) -> dict[Quantity, dict[str, Quantity]]:
    """Keys that differ only in case are one, unless a run has logged both."""
    spellings: dict[str, list[tuple[str, Quantity]]] = defaultdict(list)
    for run_id, own in by_run.items():
        for quantity in own:
            spellings[quantity.key.casefold()].append((run_id, quantity))
    found: dict[Quantity, dict[str, Quantity]] = defaultdict(dict)
    for _, pairs in sorted(spellings.items()):
        is_one = len(dict(pairs)) == len(pairs)
        shared = min(quantity for _, quantity in pairs)
        for run_id, quantity in pairs:
            found[shared if is_one else quantity][run_id] = quantity
    return found


def overlay_lines(
    store: Store, runs: Mapping[str, Assessment], scope: Scope, chart: Overlay, ranks: list[int]
) -> list[Line]:
    """A band for each of the named runs, or a line for each of its chosen `ranks`."""
    lines = []
    for position, (name, run) in enumerate(runs.items()):
        quantity = chart.quantities.get(run.run_id)
        own = replace(scope, run_id=run.run_id, by_model=bool(run.final_losses))
        for curve in curves(store, own, quantity, ranks or None) if quantity else ():
            if curve.rank is None:
                lines.append(Line(name, curve, position, run.findings))
            else:
                label = f"{name}, rank {curve.rank}" if len(runs) > 1 else f"rank {curve.rank}"
                index = position * len(ranks) + ranks.index(curve.rank)
                lines.append(Line(label, curve, index, run.findings))
    return lines
