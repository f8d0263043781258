"""The charts that several runs have between them, and the x axis of each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.render.figures.curves import SECONDS, STEP
from tracker.render.figures.run_charts import title
from tracker.store import Store
from tracker.store.metric_definitions import definitions
from tracker.store.series import (
    STEP_COLUMNS,
    Quantity,
    Scope,
    Series,
    Source,
    Window,
    quantities_by_run,
)

# An axis is one of these, or the name of a logged metric's chart.
BY_STEP, BY_TIME = "step", "time"
_WANDB_AXES = {"_step": BY_STEP, "_runtime": BY_TIME, "_timestamp": BY_TIME}
_LOSS = Quantity(Source.STEPS, "loss")
_LOSS_CHART = str(_LOSS)


@dataclass(frozen=True)
class Overlay:
    """One chart of several runs, which may have different names for the same value."""

    title: str
    quantities: Mapping[str, Quantity]  # by run id
    is_logged: bool = False  # by the script, and not recorded by the probe


@dataclass(frozen=True)
class Plan:
    """What one chart is of."""

    name: str
    title: str
    axis: str
    x_title: str
    window: Window | None
    series: list[Series]
    notes: list[str]


class Overlays:
    def __init__(self, store: Store, runs: Sequence[Assessment]) -> None:
        self._runs = {run.run_id: run for run in runs}
        self._definitions = definitions(store, self._runs)
        recorded = _recorded(store, runs)
        titles = {chart.title for chart in recorded.values()}
        logged = _merge_by_case(quantities_by_run(store, [*self._runs], Source.METRICS))
        self._logged = {
            str(q): Overlay(f"{q.key} (logged)" if q.key in titles else q.key, own, True)
            for q, own in logged.items()
        }
        self._by_case = {quantity.key.casefold(): str(quantity) for quantity in logged}
        self.keys = [quantity.key for quantity in logged]
        self.charts = recorded | self._logged  # by their names in the URL

    def axes(self) -> dict[str, str]:
        """Those that can be chosen, with their titles."""
        metrics = {name: chart.title for name, chart in self._logged.items()}
        return {BY_STEP: "Step", BY_TIME: "Time"} | metrics

    def repeats_loss(self, name: str) -> bool:
        """Whether it is a logged loss that the chart of losses shows already."""
        losses, own = self.charts.get(_LOSS_CHART), self.charts[name]
        if losses is None or losses is own:
            return False
        return own.quantities.items() <= losses.quantities.items()

    def is_hidden(self, name: str) -> bool:
        chart = self.charts[name]
        return chart.is_logged and all(
            self._definitions[run_id].of(quantity.key).hidden
            for run_id, quantity in chart.quantities.items()
        )

    def plan(self, name: str, axis: str, windows: Mapping[str, Window | None]) -> Plan:
        """Without an `axis`, the chart has the one that `define_metric` gave it."""
        chart, notes = self.charts[name], []
        if len(drawn := set(chart.quantities.values())) > 1:
            logged = ", ".join(f"`{q.key}`" for q in sorted(drawn) if q.source is Source.METRICS)
            notes.append(f"Includes what was logged as {logged}.")
        if not axis:
            axis, why_not = self._defined_axis(chart)
            notes += why_not
        across, series = self._logged.get(axis), []
        for run_id, quantity in chart.quantities.items():
            x_key, x_sync = None, True
            if across and run_id not in across.quantities:
                continue
            if across:
                x_key = across.quantities[run_id].key
                defined = self._definitions[run_id].of(quantity.key)
                x_sync = defined.step_sync or defined.step_metric != x_key
            by_model = bool(self._runs[run_id].final_losses)
            scope = Scope(run_id, None, windows.get(axis), axis == BY_TIME, by_model, x_key, x_sync)
            series.append(Series(scope, quantity))
        x_title = across.title if across else SECONDS if axis == BY_TIME else STEP
        if lacking := len(chart.quantities) - len(series):
            notes.append(f"Left out, with no `{x_title}`: {phrases.count(lacking, 'run')}.")
        return Plan(name, chart.title, axis, x_title, windows.get(axis), series, notes)

    def _defined_axis(self, chart: Overlay) -> tuple[str, list[str]]:
        """It is taken only if no run is left out for it."""
        wanted = {
            key
            for run_id, quantity in chart.quantities.items()
            if quantity.source is Source.METRICS
            and (key := self._definitions[run_id].of(quantity.key).step_metric)
        }
        if len(distinct := set(map(self._axis_named, wanted))) > 1:
            keys = ", ".join(sorted(f"`{key}`" for key in wanted))
            return BY_STEP, [f"By step, since the runs define different axes: {keys}."]
        axis = distinct.pop() if distinct else BY_STEP
        across = self._logged.get(axis)
        if axis in (BY_STEP, BY_TIME):
            return axis, []
        if across is chart:  # as with `define_metric("*", step_metric="tokens")`
            return BY_STEP, []
        if across is None or chart.quantities.keys() - across.quantities.keys():
            return BY_STEP, [f"By step, since not every run has logged `{wanted.pop()}`."]
        return axis, []

    def _axis_named(self, key: str) -> str:
        if (name := f"{Source.METRICS}:{key}") in self._logged:
            return name
        return _WANDB_AXES.get(key) or self._by_case.get(key.casefold(), name)


def _recorded(store: Store, runs: Sequence[Assessment]) -> dict[str, Overlay]:
    by_run = quantities_by_run(store, [run.run_id for run in runs], Source.STEPS)
    recorded = {
        quantity: {run_id: quantity for run_id, own in by_run.items() if quantity in own}
        for quantity in (Quantity(Source.STEPS, key) for key in STEP_COLUMNS)
    }
    logged_losses = {
        run.run_id: Quantity(Source.METRICS, run.loss_key) for run in runs if run.loss_key
    }
    if recorded[_LOSS] or len(set(logged_losses.values())) > 1:
        recorded[_LOSS] = logged_losses | recorded[_LOSS]
    return {str(q): Overlay(title(q), own) for q, own in recorded.items() if own}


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
