"""Curves over steps or time, reduced in SQL to a size that can be drawn."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import pandas as pd

from tracker.store import Store

BUCKETS = 600
STEP_COLUMNS = ("loss", "grad_norm", "lr", "loss_scale", "step_time")

Window = tuple[float, float]


class Source(StrEnum):
    STEPS = "steps"
    METRICS = "metrics"
    SYSTEM = "system"


@dataclass(frozen=True, order=True)
class Quantity:
    """A column of `steps`, or a key of `metrics` or `system`."""

    source: Source
    key: str

    def __str__(self) -> str:
        return f"{self.source}:{self.key}"


@dataclass(frozen=True)
class Scope:
    """The part of one run to draw."""

    run_id: str
    attempt: int | None = None  # None is all of them
    window: Window | None = None
    by_time: bool = False
    # What to add to each attempt's steps to get the job's own count.
    offsets: tuple[int, ...] = ()

    @property
    def offset(self) -> int:
        attempt = self.attempt or 0
        return self.offsets[attempt] if attempt < len(self.offsets) else 0


@dataclass(frozen=True, eq=False)
class Curve:
    """One rank's values, or those of several together.

    `buckets` has a row per attempt and stretch of x: `x`, `mean`, the extremes `low` and `high` at
    `low_x` and `high_x`, `broken_x` where a value is not finite, and `first_step` and `last_step`,
    the training steps that it covers.
    """

    rank: int | None
    ranks: int
    buckets: pd.DataFrame


def step_offsets(store: Store, run_id: str) -> tuple[int, ...]:
    """By attempt, the steps that the job had taken before it was resumed."""
    rows = store.rows(
        """SELECT attempt, greatest(0, max(job_step - step)) AS steps, count(job_step) > 0 AS known
        FROM steps WHERE run_id = $run AND step <= 20 GROUP BY attempt""",
        {"run": run_id},
    )
    found = {row["attempt"]: row["steps"] for row in rows if row["known"]}
    if any(row["attempt"] and not row["known"] for row in rows):
        for row in _resumes(store, run_id):
            found.setdefault(row["attempt"], found.get(row["earlier"], 0) + row["step"])
    return tuple(found.get(attempt, 0) for attempt in range(max(found, default=-1) + 1))


def _resumes(store: Store, run_id: str) -> list[dict[str, Any]]:
    """SGD counts no steps, but an attempt starts with the very weights of an earlier one's step."""
    return store.rows(
        """SELECT later.attempt, one.attempt AS earlier, one.step
        FROM model_checksums one JOIN model_checksums later USING (run_id, rank, digest)
        WHERE run_id = $run AND later.step = 0 AND one.attempt < later.attempt
        QUALIFY 1 = row_number() OVER (
            PARTITION BY later.attempt ORDER BY one.attempt DESC, one.step DESC)
        ORDER BY later.attempt""",
        {"run": run_id},
    )


def quantities(store: Store, run_ids: list[str], source: Source) -> list[Quantity]:
    """What any of these runs has values of."""
    if not run_ids:
        return []
    runs = {f"run{index}": run_id for index, run_id in enumerate(run_ids)}
    where = f"run_id IN ({', '.join(f'${name}' for name in runs)})"
    if source is Source.STEPS:
        counts = ", ".join(f"count({column}) AS {column}" for column in STEP_COLUMNS)
        [found] = store.rows(f"SELECT {counts} FROM steps WHERE {where}", runs)
        return [Quantity(source, key) for key, count in found.items() if count]
    keys = store.rows(f"SELECT DISTINCT key FROM {source} WHERE {where} ORDER BY key", runs)
    return [Quantity(source, row["key"]) for row in keys]


def curves(
    store: Store, scope: Scope, quantity: Quantity, ranks: list[int] | None = None
) -> list[Curve]:
    """A curve for each of `ranks`; without them, one over all ranks."""
    values, params = _values(scope, quantity, ranks)
    [extent] = store.rows(f"SELECT min(x), max(x), count(DISTINCT rank) FROM ({values})", params)
    first, last, rank_count = extent.values()
    if first is None:
        return []
    finite = "FILTER (isfinite(value))"
    buckets = store.frame(
        f"""SELECT {"0" if ranks is None else "rank"} AS line, attempt, avg(x) AS x,
            avg(value) {finite} AS mean, min(value) {finite} AS low, max(value) {finite} AS high,
            arg_min(x, value) {finite} AS low_x, arg_max(x, value) {finite} AS high_x,
            min(x) FILTER (NOT isfinite(value)) AS broken_x,
            min(train_step)::DOUBLE AS first_step, max(train_step)::DOUBLE AS last_step
        FROM ({values}) GROUP BY line, attempt, floor((x - $first) / $width)
        ORDER BY 1, 2, 3""",
        params | {"first": first, "width": (last - first) / BUCKETS or 1.0},
    )
    if ranks is None:
        return [Curve(None, rank_count, buckets)]
    return [Curve(rank, 1, own) for rank in ranks if len(own := buckets[buckets.line == rank])]


def _values(
    scope: Scope, quantity: Quantity, ranks: list[int] | None
) -> tuple[str, dict[str, Any]]:
    params: dict[str, Any] = {"run": scope.run_id}
    filters = ["run_id = $run"]
    if quantity.source is Source.STEPS:
        if quantity.key not in STEP_COLUMNS:
            raise ValueError(f"steps has no curve {quantity.key}")
        value, train_step = quantity.key, "step"
        x = "step"
        if any(scope.offsets):
            x = f"step + coalesce({list(scope.offsets)}[attempt + 1], 0)"
    else:
        value, x = "value", "step"
        train_step = "train_step" if quantity.source is Source.METRICS else "NULL::BIGINT"
        filters.append("key = $key")
        params["key"] = quantity.key
    if scope.by_time or quantity.source is Source.SYSTEM:
        x = "epoch(time) - (SELECT epoch(started_at) FROM runs WHERE run_id = $run)"
    filters += [f"{value} IS NOT NULL", f"{x} IS NOT NULL"]
    if scope.attempt is not None:
        filters.append(f"coalesce(attempt, 0) = {scope.attempt:d}")
    if ranks is not None:
        filters.append(f"rank IN ({', '.join(f'{rank:d}' for rank in ranks) or 'NULL'})")
    if scope.window:
        filters.append(f"{x} BETWEEN $start AND $end")
        params |= {"start": scope.window[0], "end": scope.window[1]}
    query = f"""SELECT coalesce(attempt, 0) AS attempt, rank, ({x})::DOUBLE AS x,
        {value}::DOUBLE AS value, {train_step} AS train_step
        FROM {quantity.source} WHERE {" AND ".join(filters)}"""
    return query, params
