"""Which of several runs' values share a chart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tracker.analysis.assessment import Assessment
from tracker.render.figures import overview
from tracker.store import Store
from tracker.store.series import STEP_COLUMNS, Quantity, Source, quantities_by_run

_LOSS = Quantity(Source.STEPS, "loss")
_USUAL = 8


@dataclass(frozen=True)
class Chart:
    title: str
    quantities: Mapping[str, Quantity]  # by run id


def charts(store: Store, runs: Sequence[Assessment]) -> dict[str, Chart]:
    """By their name in the address: loss and gradient norm, what was logged, then the rest."""
    ids = [run.run_id for run in runs]
    recorded: dict[Quantity, dict[str, Quantity]] = {
        Quantity(Source.STEPS, key): {} for key in STEP_COLUMNS
    }
    for run_id, own in quantities_by_run(store, ids, Source.STEPS).items():
        for quantity in own:
            recorded[quantity][run_id] = quantity
    logged_losses = {
        run.run_id: Quantity(Source.METRICS, run.loss_key) for run in runs if run.loss_key
    }
    if recorded[_LOSS] or len(set(logged_losses.values())) > 1:
        recorded[_LOSS] = logged_losses | recorded[_LOSS]
    first = [(str(q), Chart(overview.title(q), own)) for q, own in recorded.items() if own]
    titles = {chart.title for _, chart in first}
    logged = [
        (str(q), Chart(f"{q.key} (logged)" if q.key in titles else q.key, own))
        for q, own in _logged(quantities_by_run(store, ids, Source.METRICS)).items()
    ]
    return dict(first[:2] + logged + first[2:])


def usual(available: Mapping[str, Chart]) -> list[str]:
    """The first few, less a logged loss that the chart of losses shows already."""
    losses = available[str(_LOSS)].quantities.items() if str(_LOSS) in available else {}.items()
    return [
        name
        for name, chart in available.items()
        if name == str(_LOSS) or not chart.quantities.items() <= losses
    ][:_USUAL]


def _logged(by_run: Mapping[str, Sequence[Quantity]]) -> dict[Quantity, dict[str, Quantity]]:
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
