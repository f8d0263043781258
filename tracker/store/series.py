"""Curves over steps or time, reduced in SQL to a size that can be drawn."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import pandas as pd

from tracker.store.connection import literal, numbers
from tracker.store.store import Store

BUCKETS = 600
STEP_COLUMNS = ("loss", "grad_norm", "lr", "loss_scale", "step_time")

# With the nearest point beyond each edge that a line crosses, so that the line reaches the edge.
_IN_WINDOW = """WITH points AS ({values}), edges AS (
        SELECT rank AS own,
            coalesce(if(max(x) > $start, max(x) FILTER (x <= $start), NULL), $start) AS since,
            coalesce(if(min(x) < $end, min(x) FILTER (x >= $end), NULL), $end) AS until
        FROM points GROUP BY rank)
    SELECT points.* FROM points JOIN edges ON rank IS NOT DISTINCT FROM own
    WHERE x BETWEEN since AND until"""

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
    by_model: bool = False  # where models take turns, each has a loss of its own


@dataclass(frozen=True, eq=False)
class Curve:
    """One rank's values, or those of several together.

    `buckets` has a row per attempt and stretch of x, from `first_x` to `last_x`: `x` and `mean`,
    the extremes `low` and `high` at `low_x` and `high_x` on `low_rank` and `high_rank`, `broken_x`
    where a value is not finite, and `first_step` and `last_step`, the job's steps that it covers.
    """

    rank: int | None
    ranks: int
    buckets: pd.DataFrame
    model: str = ""


def quantities(store: Store, run_ids: list[str], source: Source) -> list[Quantity]:
    """What any of these runs has values of."""
    found = {one for own in quantities_by_run(store, run_ids, source).values() for one in own}
    if source is Source.STEPS:
        return sorted(found, key=lambda quantity: STEP_COLUMNS.index(quantity.key))
    return sorted(found)


def quantities_by_run(
    store: Store, run_ids: list[str], source: Source
) -> dict[str, list[Quantity]]:
    ids = ", ".join(map(literal, run_ids))
    keys = "list(DISTINCT key)"
    if source is Source.STEPS:
        keys = f"[{', '.join(f'if(count({c}) > 0, {c!r}, NULL)' for c in STEP_COLUMNS)}]"
    query = f"SELECT run_id, {keys} AS keys FROM {source} WHERE run_id IN ({ids}) GROUP BY 1"
    return {
        row["run_id"]: [Quantity(source, key) for key in row["keys"] if key is not None]
        for row in (store.rows(query) if run_ids else [])
    }


def curves(
    store: Store, scope: Scope, quantity: Quantity, ranks: list[int] | None = None
) -> list[Curve]:
    """A curve for each of `ranks`; without them, one over all ranks. See `Scope.by_model`."""
    values, params = _values(scope, quantity, ranks)
    if scope.window:
        values = _IN_WINDOW.format(values=values)
        params |= {"start": scope.window[0], "end": scope.window[1]}
    [extent] = store.rows(f"SELECT min(x), max(x), count(DISTINCT rank) FROM ({values})", params)
    first, last, rank_count = extent.values()
    if first is None:
        return []
    if scope.window:  # the neighbours outside it may be far away
        first, last = max(first, scope.window[0]), min(last, scope.window[1])
    finite = "FILTER (isfinite(value))"
    buckets = store.frame(
        f"""SELECT {"0" if ranks is None else "rank"} AS line, model, attempt, avg(x) AS x,
            min(x) AS first_x, max(x) AS last_x,
            avg(value) {finite} AS mean, min(value) {finite} AS low, max(value) {finite} AS high,
            arg_min(x, value) {finite} AS low_x, arg_max(x, value) {finite} AS high_x,
            arg_min(rank::DOUBLE, value) {finite} AS low_rank,
            arg_max(rank::DOUBLE, value) {finite} AS high_rank,
            min(x) FILTER (NOT isfinite(value)) AS broken_x,
            min(job_step)::DOUBLE AS first_step, max(job_step)::DOUBLE AS last_step
        FROM ({values}) GROUP BY line, model, attempt, floor((x - $first) / $width)
        ORDER BY 1, 2, 3, 4""",
        params | {"first": first, "width": (last - first) / BUCKETS or 1.0},
    )
    lines = [(None, rank_count)] if ranks is None else [(rank, 1) for rank in ranks]
    return [
        Curve(rank, count, own, str(model))
        for rank, count in lines
        for model, own in buckets[buckets.line == (rank or 0)].groupby("model")
    ]


def _values(
    scope: Scope, quantity: Quantity, ranks: list[int] | None
) -> tuple[str, dict[str, Any]]:
    params: dict[str, Any] = {"run": scope.run_id}
    filters = ["run_id = $run"]
    if quantity.source is Source.STEPS:
        if quantity.key not in STEP_COLUMNS:
            raise ValueError(f"steps has no curve {quantity.key}")
        value, x, job_step = quantity.key, "job_step", "job_step"
        model = "coalesce(model, '')" if scope.by_model else "''"
    else:
        value, x, model = "value", "step", "''"
        # An import has no steps but those that it logged at.
        job_step = "coalesce(job_step, step)" if quantity.source is Source.METRICS else "NULL::INT"
        filters.append("key = $key")
        params["key"] = quantity.key
    if scope.by_time or quantity.source is Source.SYSTEM:
        x = "epoch(time) - (SELECT epoch(started_at) FROM runs WHERE run_id = $run)"
    filters += [f"{value} IS NOT NULL", f"{x} IS NOT NULL"]
    if scope.attempt is not None:
        filters.append(f"coalesce(attempt, 0) = {scope.attempt:d}")
    if ranks is not None:
        filters.append(f"rank IN {numbers(ranks)}")
    query = f"""SELECT coalesce(attempt, 0) AS attempt, rank, ({x})::DOUBLE AS x,
        {value}::DOUBLE AS value, {job_step} AS job_step, {model} AS model
        FROM {quantity.source} WHERE {" AND ".join(filters)}"""
    return query, params
