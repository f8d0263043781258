"""The points of any number of series in one query: each value with its place on the x axis."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from tracker.store import kept
from tracker.store.connection import literal, numbers
from tracker.store.series import STEP_COLUMNS, Series, Source
from tracker.store.store import Store

_WANTED = {
    **dict.fromkeys(("series", "grid", "branch", "only_attempt"), "INTEGER"),
    **dict.fromkeys(("run_id", "key", "x_key"), "VARCHAR"),
    **dict.fromkeys(("x_sync", "by_model"), "BOOLEAN"),
    **dict.fromkeys(("window_start", "window_end"), "DOUBLE"),
}
_COLUMNS = "series, model, attempt, rank, step, job_step, value, window_start, window_end"

# A value takes the x that was logged at its step, or else the last one before. Ranks and loggers
# each count their own steps, so between two of them the optimizer's count decides.
# Within a step the time does, and the step's first x also serves the values logged before it.
_PAIRED = """ys AS ({ys}),
    xs AS (
        SELECT run_id, key AS x_key, coalesce(attempt, 0) AS attempt, time, value, step,
            coalesce(job_step, step) AS job_step, job_step > 0 AS trains,
            coalesce(rank, -1) AS own_rank, coalesce(source, '') AS logger
        FROM metrics WHERE {where} AND step IS NOT NULL),
    logs AS (
        SELECT *, row_number() OVER () AS log FROM (
            SELECT run_id, x_key, attempt, own_rank, logger, bool_or(trains) AS trains
            FROM xs GROUP BY ALL)),
    chosen AS (
        SELECT series, attempt, y.own_rank, y.logger, log,
            y.logger = x.logger AND (y.own_rank = x.own_rank OR trains IS NOT true) AS by_step
        FROM (SELECT DISTINCT series, run_id, x_key, attempt, own_rank, logger FROM ys) AS y
        JOIN logs AS x USING (run_id, x_key, attempt)
        QUALIFY 1 = row_number() OVER (
            PARTITION BY series, attempt, y.own_rank, y.logger
            ORDER BY y.own_rank != x.own_rank, y.logger != x.logger, x.own_rank, x.logger)),
    marks AS (
        SELECT log, by_step, value AS x, if(by_step, step, job_step) AS x_step,
            x_step::HUGEINT * {span} + if(
                time = min(time) OVER (PARTITION BY log, by_step, x_step), 0, epoch_us(time)
            ) AS place
        FROM xs JOIN logs USING (run_id, x_key, attempt, own_rank, logger)
        JOIN (SELECT DISTINCT log, by_step FROM chosen) USING (log)),
    paired AS (
        SELECT {columns}, if(isfinite(x) AND (x_sync OR x_step = y_step), x, NULL) AS x
        FROM (
            SELECT * EXCLUDE (x), if(by_step, step, job_step) AS y_step,
                y_step::HUGEINT * {span} + epoch_us(time) AS place
            FROM ys LEFT JOIN chosen USING (series, attempt, own_rank, logger)
        ) ASOF LEFT JOIN marks USING (log, by_step, place)),"""

# `since` and `until` take in the nearest point beyond each edge of the window that a line crosses,
# so that the line reaches the edge. Through a list, DuckDB takes `limits` for the small side of its
# join, which it is; that makes the query twice as fast.
_PLACED = """spans AS (
        SELECT * FROM (
            SELECT series, {model} AS model, attempt, rank,
                min(x) AS low, max(x) AS high, min(step) AS first_step,
                max(if(x <= {start}, x, NULL)) AS below, min(if(x >= {end}, x, NULL)) AS above
            FROM points GROUP BY ALL
        ) JOIN (SELECT series, grid, window_start, window_end FROM wanted) USING (series)),
    limits AS MATERIALIZED (
        SELECT series, model, attempt, coalesce(rank, -1) AS own_rank,
            dense_rank() OVER (ORDER BY series, model, attempt)::INTEGER AS part,
            dense_rank() OVER (ORDER BY series, model)::INTEGER AS curve,
            count(DISTINCT rank) OVER (PARTITION BY series) AS ranks,
            min(low) OVER later AS resumed_x, min(first_step) OVER later AS resumed_step,
            coalesce(if(max(high) OVER own > window_start, max(below) OVER own, NULL),
                window_start, '-inf') AS since,
            coalesce(if(min(low) OVER own < window_end, min(above) OVER own, NULL),
                window_end, 'inf') AS until,
            greatest(min(low) OVER (PARTITION BY grid), window_start) AS grid_start,
            least(max(high) OVER (PARTITION BY grid), window_end) AS grid_end
        FROM spans WINDOW own AS (PARTITION BY series, rank), later AS (
            PARTITION BY series, model ORDER BY attempt
            RANGE BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING)),
    placed AS (
        SELECT *, (x >= resumed_x AND coalesce(step >= resumed_step, true)) IS true AS redone
        FROM (SELECT * {but}, coalesce(rank, -1) AS own_rank FROM points)
        JOIN (SELECT unnest(list(limits), recursive := true) FROM limits) USING ({keys})
        WHERE {within})"""


class PointsQuery:
    """Declares `placed`, a row for each value. `series` is a position in `wanted`.

    Its `x` is null where the metric on the x axis has no value for it, and `redone` says that a
    later attempt took its step again. Series with the same one of `grids` share `grid_start` and
    `grid_end`. Grouping by a text is slow, so `curve` numbers each series' models, and `part` their
    attempts. `limits` tells what they stand for.
    """

    def __init__(
        self, wanted: Sequence[Series], ranks: list[int] | None, grids: Sequence[int] = ()
    ) -> None:
        self._wanted, self._ranks = wanted, ranks
        rows = [_row(at, one, grids[at] if grids else at) for at, one in enumerate(wanted)]
        alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for at, one in enumerate(wanted):
            own = alike[one.quantity.source, one.by_time, _is_paired(one)]
            own.append(at)
            rows[at]["branch"] = own[0]
        self._parameters: dict[str, Any] = {"wanted": json.dumps(rows)}
        plain = [self._values(own) for own in alike.values() if not _is_paired(wanted[own[0]])]
        paired = [self._values(own) for own in alike.values() if _is_paired(wanted[own[0]])]
        parts, pairing = [f"SELECT {_COLUMNS}, x FROM ({values})" for values in plain], ""
        if paired:
            where = self._among((one.scope.run_id, one.scope.x_key) for one in wanted)
            ys = " UNION ALL ".join(paired)
            pairing = _PAIRED.format(ys=ys, where=where, columns=_COLUMNS, span=1 << 63)
            parts.append(f"SELECT {_COLUMNS}, x FROM paired")
        # Reading a column twice costs less than keeping it. Pairing twice does not.
        held = "MATERIALIZED" if paired else "NOT MATERIALIZED"
        self._with = f"""WITH wanted AS (
            SELECT unnest(from_json($wanted, {literal(json.dumps([_WANTED]))}), recursive := true)),
            {pairing} points AS {held} ({" UNION ALL ".join(parts)}), {_placed(wanted)}"""

    def frame(self, store: Store, select: str, is_reduced: bool = True) -> pd.DataFrame:
        """Only what `is_reduced` is small enough to keep."""
        query = f"{self._with} {select}"
        if not is_reduced:
            return store.frame(query, self._parameters)
        run_ids = sorted({one.scope.run_id for one in self._wanted})
        return kept.frame(store, run_ids, query, self._parameters)

    def _among(self, pairs: Iterable[tuple[str, str | None]]) -> str:
        """As constants, by which DuckDB skips the files and row groups of other runs and keys."""
        run_ids, keys = zip(*pairs, strict=True)
        names = []
        for key in sorted(set(keys) - {None}):
            names.append(name := f"key{len(self._parameters)}")
            self._parameters[name] = key
        where = f"run_id IN ({', '.join(map(literal, sorted(set(run_ids))))})"
        return f"{where} AND key IN (${', $'.join(names)})" if names else where

    def _values(self, positions: list[int]) -> str:
        """Of series that differ only in their run, key and scope."""
        own = [self._wanted[at] for at in positions]
        source = own[0].quantity.source
        value, model, logger, time, shared = "value", "''", "''", "time", "run_id, key"
        if source is Source.STEPS:
            value = _column_by_key({one.quantity.key for one in own})
            step, job_step, shared = "job_step", "job_step", "run_id"
            model, logger = "if(by_model, coalesce(model, ''), '')", "'probe'"
            time = "make_timestamp(0)"  # an update comes before all that is logged at its count
        elif source is Source.METRICS:
            # An import has no steps but those that it logged at.
            step, job_step, logger = "step", "coalesce(job_step, step)", "coalesce(source, '')"
        else:
            step = job_step = "NULL::BIGINT"
        x, joined = step, ""
        if own[0].by_time:
            x = "epoch(time) - epoch(started_at)"
            joined = "JOIN (SELECT run_id, started_at FROM runs) USING (run_id)"
        is_keyed = source is not Source.STEPS
        where = self._among((s.scope.run_id, s.quantity.key if is_keyed else None) for s in own)
        if self._ranks is not None:
            where += f" AND rank IN {numbers(self._ranks)}"
        return f"""SELECT series, run_id, x_key, x_sync, window_start, window_end,
                {time} AS time, rank,
                coalesce(attempt, 0) AS attempt,
                coalesce(rank, -1) AS own_rank, {logger} AS logger, {model} AS model,
                {step} AS step, {job_step} AS job_step, ({x})::DOUBLE AS x, {value}::DOUBLE AS value
            FROM (FROM {source} WHERE {where})
            JOIN (FROM wanted WHERE branch = {positions[0]:d}) USING ({shared}) {joined}
            WHERE {value} IS NOT NULL AND {x} IS NOT NULL
                AND coalesce(coalesce(attempt, 0) = only_attempt, true)"""


def _column_by_key(keys: set[str]) -> str:
    """So that one pass over `steps` serves all its curves."""
    if unknown := keys.difference(STEP_COLUMNS):
        raise ValueError(f"steps has no curve {min(unknown)}")
    first, *others = sorted(keys)
    cases = " ".join(f"WHEN '{column}' THEN {column}" for column in others)
    return f"(CASE key {cases} ELSE {first} END)" if others else first


def _placed(wanted: Sequence[Series]) -> str:
    """Without the work on each value that only a window, or models that take turns, call for."""
    by_model, zoomed = any(s.scope.by_model for s in wanted), any(s.scope.window for s in wanted)
    return _PLACED.format(
        model="model" if by_model else "''",
        keys=f"series, attempt, own_rank{', model' if by_model else ''}",
        but="" if by_model else "EXCLUDE (model)",
        start="window_start" if zoomed else "NULL",
        end="window_end" if zoomed else "NULL",
        within="x IS NULL OR x BETWEEN since AND until" if zoomed else "true",
    )


def _is_paired(series: Series) -> bool:
    return series.scope.x_key is not None and not series.by_time


def _row(position: int, series: Series, grid: int) -> dict[str, Any]:
    scope = series.scope
    start, end = scope.window or (None, None)
    own = {"series": position, "grid": grid, "key": series.quantity.key}
    return (
        vars(scope)
        | own
        | {"only_attempt": scope.attempt, "window_start": start, "window_end": end}
    )


def points(store: Store, wanted: Sequence[Series], ranks: list[int] | None) -> pd.DataFrame:
    """Every value in the window, as it was logged."""
    select = """SELECT series, model, attempt, rank, step, x, value, redone FROM placed
        WHERE window_start IS NULL OR x BETWEEN window_start AND window_end
        ORDER BY series, model, attempt, step, x, rank"""
    return PointsQuery(wanted, ranks).frame(store, select, is_reduced=False)
