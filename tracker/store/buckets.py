"""Curves reduced in SQL to a size that can be drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tracker.store.points import PointsQuery
from tracker.store.series import Quantity, Scope, Series
from tracker.store.store import Store

BUCKETS = 600
_VALUES = "(SELECT *, if(isfinite(value), value, NULL) AS finite FROM placed)"
_STRETCH = """min(x) AS first_x, max(x) AS last_x, if(first_x = last_x, first_x, avg(x)) AS middle,
    avg(finite) AS mean, min(if(finite IS NULL, x, NULL)) AS broken_x, count(*) AS count"""


@dataclass(frozen=True, eq=False)
class Curve:
    """One rank's values, or those of several together.

    `buckets` has a row per attempt and stretch of x, from `first_x` to `last_x`: `x` and `mean`,
    the extremes `low` and `high` at `low_x` and `high_x` on `low_rank` and `high_rank`, `broken_x`
    where a value is not finite, `first_step` and `last_step`, the job's steps that it covers, and
    `redone` if a later attempt took them again.
    """

    rank: int | None
    ranks: int
    buckets: pd.DataFrame
    model: str = ""
    unplaced: int = 0  # values for which the metric on the x axis has none


def curves(
    store: Store, scope: Scope, quantity: Quantity, ranks: list[int] | None = None
) -> list[Curve]:
    """A curve for each of `ranks`; without them, one over all ranks. See `Scope.by_model`."""
    return curves_of_each(store, [Series(scope, quantity)], ranks)[0]


def curves_of_each(
    store: Store, wanted: Sequence[Series], ranks: list[int] | None, buckets: int = BUCKETS
) -> list[list[Curve]]:
    """The `curves` of each series, from one query."""
    rows = PointsQuery(wanted, ranks).frame(
        store,
        f"""SELECT * EXCLUDE (part) FROM (
            SELECT part, {"0" if ranks is None else "rank"} AS line, redone, {_STRETCH},
                min(finite) AS low, max(finite) AS high,
                arg_min(x, finite) AS low_x, arg_max(x, finite) AS high_x,
                arg_min(rank, finite)::DOUBLE AS low_rank,
                arg_max(rank, finite)::DOUBLE AS high_rank,
                min(job_step)::DOUBLE AS first_step, max(job_step)::DOUBLE AS last_step
            FROM {_VALUES} GROUP BY part, line, redone, {_bucket(buckets)}
        ) JOIN (SELECT DISTINCT part, series, model, attempt, ranks FROM limits) USING (part)
        ORDER BY series, line, model, attempt, middle""",
    )
    found: list[list[Curve]] = [[] for _ in wanted]
    names = ["series", "line", "model", "ranks"]
    values = rows.drop(columns=names).rename(columns={"middle": "x"}).astype(float).copy()
    has_x, counts = values["x"].notna().to_numpy(), rows["count"].to_numpy()
    groups: dict[Any, Any] = rows.groupby(names).indices
    for (series, line, model, count), at in groups.items():
        rank, count = (None, int(count)) if ranks is None else (int(line), 1)
        unplaced = int(counts[at[~has_x[at]]].sum())
        found[series].append(Curve(rank, count, values.take(at[has_x[at]]), model, unplaced))
    return found


def run_means(
    store: Store,
    wanted: Sequence[Series],
    grids: Sequence[int],
    ranks: list[int] | None,
    buckets: int | None,
) -> pd.DataFrame:
    """Each series as one curve: its mean over ranks, without the steps that were taken again.

    Series with the same one of `grids` are cut into the same buckets. None is one for each x.
    """
    select = f"""SELECT * EXCLUDE (curve) FROM (
            SELECT curve, {_bucket(buckets) if buckets else "x"} AS bucket, {_STRETCH}
            FROM {_VALUES} WHERE NOT redone GROUP BY curve, bucket
        ) JOIN (SELECT DISTINCT curve, series, model FROM limits) USING (curve)
        ORDER BY series, model, bucket"""
    rows = PointsQuery(wanted, ranks, grids).frame(store, select, is_reduced=bool(buckets))
    return rows.rename(columns={"middle": "x"})


def _bucket(count: int) -> str:
    width = f"if(grid_end > grid_start, (grid_end - grid_start) / {count:d}, 1)"
    return f"floor((x - grid_start) / {width})"
