"""What runs recorded, as rows of values that share a step: the queries behind `history()`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
import pandas as pd

from tracker.store.connection import Row, among, escaped, literal
from tracker.store.run_list import NEWEST_FIRST
from tracker.store.segments import HISTORY_TABLES, ends_of
from tracker.store.series import STEP_COLUMNS
from tracker.store.store import Store

PAGE_VALUES = 1_000_000
# Of several values for one key and step: the latest attempt's, the lowest rank's, the last.
_PRECEDENCE = "(points.attempt, -coalesce(points.rank, 2147483647), points.time, value)"
_CARRIED = f"""
    UNION ALL BY NAME SELECT run_id, part, wanting.step, -1 AS attempt, time, key, value
    FROM (SELECT DISTINCT run_id, part, step FROM given) AS wanting ASOF JOIN (
        SELECT run_id, part, step, key, min(time) AS time, arg_max(value, {_PRECEDENCE}) AS value
        FROM given AS points WHERE key = {{key}} GROUP BY run_id, part, step, key
    ) USING (run_id, part, step)"""


class Stream(Enum):
    """Each is a query for single values. Those with the same `part` and `step` make a row."""

    # A job may go on from a checkpoint while its script counts steps from the start again. Those
    # are other steps than the earlier ones of the same number, so they get a `part` of their own.
    LOGGED = """WITH logged AS NOT MATERIALIZED (
            SELECT run_id, attempt, rank, step, time, key, value, NULL AS media
            FROM internal.all_metrics WHERE {runs}
            UNION ALL SELECT run_id, attempt, rank, step, time, key, NULL, [kind, data::VARCHAR]
            FROM internal.all_media WHERE {runs}
        ), firsts AS (
            SELECT run_id, attempt, min(step) AS step FROM logged
            WHERE {restarted} GROUP BY ALL
        ), restarts AS (
            SELECT *, start > 0 AND step <= first(step) OVER earlier AND count(*) OVER earlier > 1
                AS counts_anew
            FROM firsts JOIN internal.attempts USING (run_id, attempt)
            WINDOW earlier AS (PARTITION BY run_id ORDER BY attempt)
        ), parts AS (
            SELECT run_id, attempt,
                count(*) FILTER (counts_anew) OVER (PARTITION BY run_id ORDER BY attempt) AS part
            FROM restarts)
        SELECT logged.* REPLACE (coalesce(step, 0) AS step), coalesce(part, 0) AS part
        FROM logged LEFT JOIN parts USING (run_id, attempt) WHERE {rank}"""
    # Models that take turns share a step, and a mean of their losses would mean nothing.
    STEPS = f"""WITH own AS NOT MATERIALIZED (FROM steps WHERE {{runs}} AND {{rank}}), turns AS (
            SELECT DISTINCT run_id, true AS takes_turns FROM own
            GROUP BY run_id, attempt, rank HAVING min(model) != max(model)
        ), means AS (
            SELECT run_id, attempt, job_step AS step, if(takes_turns, model, NULL) AS which,
                max(time) AS time, {", ".join(f"avg({c}) AS {c}" for c in STEP_COLUMNS)}
            FROM own LEFT JOIN turns USING (run_id) GROUP BY ALL)
        SELECT run_id, attempt, NULL::INT AS rank, step, time, concat_ws('.', name, which) AS key,
            value, NULL::VARCHAR[] AS media, 0 AS part
        FROM means UNPIVOT (value FOR name IN ({", ".join(STEP_COLUMNS)}))"""
    SYSTEM = """SELECT run_id, attempt, rank, epoch_us(time) AS step, time, 'system.' || key AS key,
            value, NULL::VARCHAR[] AS media,
            dense_rank() OVER (PARTITION BY run_id ORDER BY rank, attempt, host, pid) AS part
        FROM system WHERE {runs} AND {rank}"""


@dataclass(frozen=True)
class Selection:
    run_ids: Sequence[str]
    stream: Stream
    keys: Sequence[str] = ()  # only the rows that have all of these, and only these values
    rank: int | None = None
    attempt: int | None = None
    min_step: int | None = None
    max_step: int | None = None  # excluded
    part: int | None = None
    restarted: Sequence[str] = ()  # of `run_ids`: those with several attempts
    carried: Sequence[str] = ()  # of `keys`: a step without one of these takes its last value

    @property
    def sql(self) -> str:
        rank = "true" if self.rank is None else f"rank = {self.rank:d}"
        runs, restarted = among("run_id", self.run_ids), among("run_id", self.restarted)
        source = self.stream.value.format(runs=runs, restarted=restarted, rank=rank)
        source = f"""FROM ({source}) WHERE {among("key", self.keys) if self.keys else "true"}
            AND {"true" if self.attempt is None else f"attempt = {self.attempt:d}"}"""
        fillers = "".join(_CARRIED.format(key=literal(key)) for key in self.carried)
        limits = {"step >=": self.min_step, "step <": self.max_step, "part =": self.part}
        tests = [f"{test} {limit:d}" for test, limit in limits.items() if limit is not None]
        return f"""FROM (WITH given AS NOT MATERIALIZED ({source}) FROM given {fillers})
            WHERE {" AND ".join(tests) or "true"}"""


def values(store: Store, selection: Selection, samples: int | None = None) -> pd.DataFrame:
    """A row per value, ordered by `row`, which counts the history's rows from 0.

    With `samples`, that many rows of each run, evenly spaced from its first to its last.
    """
    has_all = f"count(DISTINCT key) = {len(selection.keys)}" if len(selection.keys) > 1 else "true"
    is_sampled = "true"
    if samples is not None:
        share = f"* {samples - 1:d} // greatest(total - 1, 1)"
        is_sampled = f"later = 0 OR later {share} > (later - 1) {share}"
    # Opening many runs' files twice costs more than holding a few of their keys.
    held = "MATERIALIZED" if selection.keys and len(selection.run_ids) > 1 else "NOT MATERIALIZED"
    found = store.frame(
        f"""WITH points AS {held} ({selection.sql}), steps AS (
            SELECT run_id, part, step, max(attempt) AS attempt, min(rank) AS rank,
                epoch(max(time)) AS time, count(*) OVER (PARTITION BY run_id) AS total,
                row_number() OVER (PARTITION BY run_id ORDER BY part DESC, step DESC) - 1 AS later
            FROM points GROUP BY run_id, part, step HAVING {has_all}
        ), chosen AS (
            SELECT *, row_number() OVER (ORDER BY run_id, part, step) - 1 AS row
            FROM steps WHERE {is_sampled}
        ), winners AS (
            SELECT row, key, arg_max({{'value': value, 'media': media}},
                {_PRECEDENCE}) AS winner
            FROM points JOIN chosen USING (run_id, part, step) GROUP BY row, key)
        SELECT row, run_id, step, attempt, rank, time, key, winner.value AS value,
            winner.media[1] AS kind, winner.media[2] AS data
        FROM winners JOIN chosen USING (row)"""
    )
    # Keys repeat, so sorting their codes takes a fraction of what DuckDB's sort of texts does.
    found["key"] = found["key"].astype("category")
    return found.take(np.lexsort((found["key"].cat.codes, found["row"])))


def pages(store: Store, selection: Selection) -> list[Selection]:
    """One run's rows in order, in pieces that fit in memory."""
    bounds = store.rows(
        f"""SELECT part, min(step) AS min_step, max(step) + 1 AS max_step FROM (
            SELECT part, step, sum(count(*)) OVER (ORDER BY part, step) // {PAGE_VALUES} AS page
            FROM ({selection.sql}) GROUP BY part, step
        ) GROUP BY part, page ORDER BY part, page"""
    )
    return [replace(selection, **one) for one in bounds]


def having_values(store: Store, selection: Selection) -> set[str]:
    return {row["run_id"] for row in store.rows(f"SELECT DISTINCT run_id FROM ({selection.sql})")}


def last_rows(store: Store, run_ids: Sequence[str]) -> dict[str, Row]:
    """The `step` and `time` at which each run's history ends, and whether it `is_logged`."""
    runs = among("run_id", run_ids)
    ends = ["FROM internal.ends", *(ends_of(table, "true") for table in HISTORY_TABLES)]
    rows = store.rows(
        f"""SELECT run_id, arg_max(step, (is_logged, attempt, step)) AS step,
            epoch(arg_max(time, (is_logged, time))) AS time, bool_or(is_logged) AS is_logged
        FROM (
            SELECT * REPLACE (step + if(is_logged OR rank IS NULL, 0, coalesce(start, 0)) AS step)
            FROM ({" UNION ALL BY NAME ".join(ends)})
            LEFT JOIN internal.attempts USING (run_id, attempt) WHERE {runs}
        ) GROUP BY run_id"""
    )
    return {row["run_id"]: row for row in rows}


def origins(store: Store, run_ids: Sequence[str]) -> dict[str, Row]:
    """Each run's `attempts`, `command` and `provenance`, which a list of runs leaves out."""
    query = (
        f"SELECT run_id, attempts, command, provenance FROM runs WHERE {among('run_id', run_ids)}"
    )
    return {row["run_id"]: row for row in store.rows(query)}


def references(store: Store, names: Sequence[str]) -> dict[str, Row]:
    """All that a run can be called by, for those that one of `names` may mean, newest first."""
    fits = " OR ".join(
        f"starts_with(run_id, {text}) OR {text} IN (name, wandb_id)" for text in map(escaped, names)
    )
    newest = f"1 = row_number() OVER (PARTITION BY project {NEWEST_FIRST})"
    chosen = f"QUALIFY {fits} OR {newest}" if "latest" in names else f"WHERE {fits}"
    rows = store.rows(
        f"""SELECT run_id, name, project, provenance->>'$.wandb.id' AS wandb_id
        FROM runs {chosen} {NEWEST_FIRST}"""
    )
    return {row["run_id"]: row for row in rows}


def projects(store: Store) -> list[str | None]:
    return [row["project"] for row in store.rows("SELECT DISTINCT project FROM runs")]
