"""A run's time by phase and its samples a second, reduced to a size that can be drawn."""

import pandas as pd

from tracker.store.connection import literal
from tracker.store.schema import PHASE_COLUMNS
from tracker.store.series import Scope
from tracker.store.store import Store

_BUCKETS = 300
_MEANS = ", ".join(f"avg({phase}) AS {phase}" for phase in PHASE_COLUMNS)


def _rows(view: str, scope: Scope, known: str) -> str:
    """Of steps that were trained again after a restart, only the later attempt's."""
    of_run = f"run_id = {literal(scope.run_id)}"
    first, last = scope.window or (0, 1e18)
    return f"""(SELECT * FROM {view} JOIN (
            SELECT attempt, min(first) OVER (ORDER BY attempt DESC
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS resumed
            FROM (SELECT attempt, min(job_step) AS first FROM steps WHERE {of_run} GROUP BY 1)
        ) USING (attempt)
        WHERE {of_run} AND {known} IS NOT NULL AND (resumed IS NULL OR job_step < resumed)
            AND job_step BETWEEN {first - 1} AND {last + 1})"""


def _by_bucket(store: Store, rows: str, values: str) -> pd.DataFrame:
    return store.frame(
        f"""WITH rows AS MATERIALIZED {rows}, extent AS (
            SELECT (max(job_step) - min(job_step)) // {_BUCKETS} + 1 AS width FROM rows)
        SELECT min(job_step) AS first, max(job_step) AS last, {values}
        FROM rows, extent GROUP BY job_step // width ORDER BY first"""
    )


def phases_by_step(store: Store, scope: Scope) -> pd.DataFrame:
    """Each phase's mean over ranks, from the step `first` to `last`."""
    return _by_bucket(store, _rows("step_times", scope, "forward"), _MEANS)


def phases_by_rank(store: Store, scope: Scope) -> pd.DataFrame:
    rows = _rows("step_times", scope, "forward")
    return store.frame(
        f"SELECT rank, bool_or(on_gpu) AS on_gpu, {_MEANS} FROM {rows} GROUP BY 1 ORDER BY 1"
    )


def throughput(store: Store, scope: Scope) -> pd.DataFrame:
    """`samples` and `tokens` a second, from the step `first` to `last`."""
    rates = (
        f"(sum({count}) / sum(step_time) FILTER ({count} IS NOT NULL))::DOUBLE AS {count}"
        for count in ("samples", "tokens")
    )
    return _by_bucket(store, _rows("throughput", scope, "samples_per_second"), ", ".join(rates))
