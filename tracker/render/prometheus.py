"""The live runs as Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tracker.analysis.assessment import Status
from tracker.analysis.findings import Severity
from tracker.analysis.phrases import printable
from tracker.store import Store
from tracker.store.live_runs import LiveRun, live_runs

_LABELS = ("run_id", "name", "project")
_GAUGES: tuple[tuple[str, str, Callable[[LiveRun], float | None]], ...] = (
    ("step", "The step that the job has reached.", lambda run: run.steps),
    ("loss", "The loss at the last step, as the mean over the ranks.", lambda run: run.loss),
    ("start_time_seconds", "When the run started.", lambda run: run.started),
    ("last_step_time_seconds", "When the last step was recorded.", lambda run: run.last_step),
)


class LiveRuns(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        runs = live_runs(self._store)
        labels = {r.run_id: [r.run_id, printable(r.name), printable(r.project or "")] for r in runs}
        for name, meaning, value_of in _GAUGES:
            gauge = _gauge(name, meaning)
            for run in runs:
                if (value := value_of(run)) is not None:
                    gauge.add_metric(labels[run.run_id], value)
            yield gauge
        status = _gauge("status", "1 for the run's status, and 0 for the others.", "status")
        counts = _gauge("findings", "Unresolved findings.", "severity")
        kinds = _gauge("finding", "Unresolved findings of one kind.", "kind", "severity")
        for run in runs:
            own = labels[run.run_id]
            for one in Status:
                status.add_metric([*own, one], run.status == one)
            for level in Severity:
                counts.add_metric([*own, level], sum(n for _, s, n in run.findings if s == level))
            for kind, severity, number in run.findings:
                kinds.add_metric([*own, kind, severity], number)
        yield from (status, counts, kinds)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"tracker_run_{name}", meaning, labels=[*_LABELS, *labels])
