"""A run's time by phase and its samples a second, reduced to a size that can be drawn."""

import math
from dataclasses import dataclass

import pandas as pd

from tracker.store import kept
from tracker.store.connection import literal
from tracker.store.schema import PHASE_COLUMNS
from tracker.store.series import Scope
from tracker.store.store import Store

_BUCKETS = 300
_MEANS = ", ".join(f"avg({phase}) AS {phase}" for phase in PHASE_COLUMNS)


@dataclass(frozen=True)
class _Shown:
    """Of steps that were trained again after a restart, only the later attempt's."""

    where: str
    bucket: str
    has_samples: bool


def _shown(store: Store, scope: Scope) -> _Shown:
    of_run = f"run_id = {literal(scope.run_id)}"
    attempts = kept.rows(
        store,
        [scope.run_id],
        f"""SELECT attempt, first + coalesce(start, 0) AS first, last + coalesce(start, 0) AS last,
            samples
        FROM (
            SELECT run_id, attempt, min(attempt_step) AS first, max(attempt_step) AS last,
                count(samples) AS samples
            FROM internal.all_steps WHERE {of_run} AND step > 0 GROUP BY ALL
        ) LEFT JOIN internal.attempts USING (run_id, attempt) ORDER BY attempt DESC""",
    )
    since, until = scope.window or (0, 1e18)
    parts, until = ["false"], until + 1
    ends: list[int] = []
    for one in attempts:
        first, last = max(one["first"], math.ceil(since - 1)), min(one["last"], math.floor(until))
        if first <= last:
            parts.append(f"attempt = {one['attempt']:d} AND job_step BETWEEN {first} AND {last}")
            ends += first, last
        until = min(until, one["first"] - 1)
    width = (max(ends, default=0) - min(ends, default=0)) // _BUCKETS + 1
    has_samples = any(one["samples"] for one in attempts)
    return _Shown(f"{of_run} AND ({' OR '.join(parts)})", f"job_step // {width:d}", has_samples)


def phases(store: Store, scope: Scope) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each phase's mean over ranks from the step `first` to `last`; and its mean on each `rank`."""
    shown = _shown(store, scope)
    rows = kept.frame(
        store,
        [scope.run_id],
        f"""SELECT grouping(rank) = 1 AS by_step, coalesce(rank, -1) AS rank,
            bool_or(on_gpu) AS on_gpu, min(job_step) AS first, max(job_step) AS last, {_MEANS}
        FROM (SELECT *, {shown.bucket} AS bucket FROM step_times
            WHERE {shown.where} AND forward IS NOT NULL)
        GROUP BY GROUPING SETS (bucket, rank) ORDER BY rank, first""",
    )
    return rows[rows["by_step"]], rows[~rows["by_step"]]


def throughput(store: Store, scope: Scope) -> pd.DataFrame:
    """`samples` and `tokens` a second, from the step `first` to `last`."""
    shown = _shown(store, scope)
    rates = (
        f"(sum({count}) / sum(if({count} IS NULL, NULL, step_time)))::DOUBLE AS {count}"
        for count in ("samples", "tokens")
    )
    return kept.frame(
        store,
        [scope.run_id],
        f"""SELECT min(job_step) AS first, max(job_step) AS last, {", ".join(rates)}
        FROM throughput WHERE {shown.has_samples and shown.where} AND samples_per_second IS NOT NULL
        GROUP BY {shown.bucket} ORDER BY first""",
    )
