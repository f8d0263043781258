"""Where copies of parameters agree, by rank and step. Shards are never compared with each other."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracker.assessment import Assessment, Placement
from tracker.store import Store
from tracker.store.series import Scope

COLUMNS = 160
_MOST_CHECKSUMS = 2_000_000  # read for one picture; beyond that, steps are sampled

Groups = tuple[tuple[int, ...], ...]


class State(IntEnum):
    """Of one rank over some steps. The highest that occurs in them is the one shown."""

    ABSENT = 0
    RECORDED = 1
    AGREES = 2
    OVERFLOW = 3
    DIFFERS = 4


@dataclass(frozen=True, eq=False)
class Agreement:
    first: int  # column c covers `width` steps from `first + c * width` on
    width: int
    states: NDArray[np.int8]  # by rank and column


@dataclass(frozen=True)
class Difference:
    model: str
    parameter: str
    ranks: tuple[int, ...]  # those outside the majority; all of a group that has none


def _copied(run: Assessment, scope: Scope) -> list[Placement]:
    return [p for p in run.placements if p.attempt == scope.attempt and _groups(p)]


def _groups(placement: Placement) -> Groups:
    return tuple(tuple(group) for group in placement.groups if len(group) > 1)


def replicas(run: Assessment, attempt: int | None) -> Groups:
    """Sets of ranks whose every parameter must be equal, so that one digest compares them."""
    placements = [p for p in run.placements if p.attempt == attempt]
    if not all(p.groups for p in placements):
        return ()
    memberships: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for index, groups in enumerate({tuple(map(tuple, p.groups)) for p in placements}):
        for position, group in enumerate(groups):
            for rank in group:
                memberships[rank].append((index, position))
    alike: dict[tuple[tuple[int, int], ...], list[int]] = defaultdict(list)
    for rank, membership in sorted(memberships.items()):
        alike[tuple(membership)].append(rank)
    return tuple(tuple(ranks) for ranks in alike.values() if len(ranks) > 1)


def _votes(digests: str, sets: Sequence[Groups]) -> tuple[str, dict[str, Any]]:
    """Judge rows of (step, rank, item, layout, digest), where `layout` indexes `sets`."""
    rows = [(s, g, r) for s, groups in enumerate(sets) for g, rs in enumerate(groups) for r in rs]
    layouts, teams, ranks = map(list, zip(*rows, strict=True))
    query = f"""
        WITH members AS (
            SELECT unnest($layouts) AS layout, unnest($teams) AS team, unnest($ranks) AS rank
        ), ballots AS MATERIALIZED (
            SELECT * FROM ({digests}) JOIN members USING (layout, rank) WHERE digest IS NOT NULL
        ), turnout AS MATERIALIZED (
            SELECT step, item, layout, team, min(digest) <> max(digest) AS split FROM ballots
            GROUP BY ALL HAVING count(*) > 1
        ), tallies AS (
            SELECT step, item, layout, team, digest, count(*) AS votes
            FROM ballots JOIN turnout USING (step, item, layout, team) WHERE split GROUP BY ALL
        ), winners AS (
            SELECT step, item, layout, team, digest AS winner FROM tallies
            QUALIFY count(*) OVER (PARTITION BY step, item, layout, team ORDER BY votes DESC) = 1
        )
        SELECT step, rank, item, split AND digest IS DISTINCT FROM winner AS differs
        FROM ballots JOIN turnout USING (step, item, layout, team)
        LEFT JOIN winners USING (step, item, layout, team)"""
    return query, {"layouts": layouts, "teams": teams, "ranks": ranks}


def _parameter_votes(
    placements: Sequence[Placement], steps: Sequence[int]
) -> tuple[str, dict[str, Any]]:
    """Votes on each of `placements`; an `item` is a position in it."""
    sets = {groups: index for index, groups in enumerate(dict.fromkeys(map(_groups, placements)))}
    digests = f"""
        SELECT step, rank, item, layout, digest FROM checksums JOIN (
            SELECT unnest($models) AS model, unnest($names) AS parameter,
                unnest($owners) AS layout, unnest(range({len(placements)})) AS item
        ) USING (model, parameter)
        WHERE run_id = $run AND attempt = $attempt AND step IN ({_listed(steps)})"""
    query, params = _votes(digests, list(sets))
    return query, params | {
        "models": [p.model for p in placements],
        "names": [p.parameter for p in placements],
        "owners": [sets[_groups(p)] for p in placements],
    }


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(f"{number:d}" for number in numbers) or "NULL"


def _key(scope: Scope) -> dict[str, Any]:
    return {"run": scope.run_id, "attempt": scope.attempt}


def step_range(run: Assessment, scope: Scope) -> tuple[int, int]:
    """The attempt's first and last step inside the scope's window."""
    last = max((m.steps for m in run.members if m.attempt == scope.attempt), default=0)
    if not scope.window:
        return 0, last
    start, end = (edge - scope.offset for edge in scope.window)
    return max(0, math.ceil(start)), min(last, math.floor(end))


def recorded_steps(store: Store, run: Assessment, scope: Scope, most: int) -> list[int]:
    """Steps with a checksum per parameter: evenly spread, and those at which findings begin."""
    first, last = step_range(run, scope)
    rows = store.frame(
        """SELECT DISTINCT step FROM checksums WHERE run_id = $run AND attempt = $attempt
        AND rank = $rank AND step BETWEEN $first AND $last ORDER BY step""",
        _key(scope) | {"rank": _longest_rank(run, scope), "first": first, "last": last},
    )
    steps = rows["step"].to_numpy()
    if len(steps) <= most:
        return [int(step) for step in steps]
    begins = [f.step for f in run.findings if f.attempt == scope.attempt and f.step is not None]
    at = np.searchsorted(steps, begins)
    chosen = np.concatenate([np.linspace(0, len(steps) - 1, most), at - 1, at]).astype(int)
    return [int(step) for step in np.unique(steps[chosen.clip(0, len(steps) - 1)])]


def _ranked(run: Assessment, scope: Scope) -> dict[int, int]:
    members = (m for m in run.members if m.attempt == scope.attempt)
    return {m.rank: m.steps for m in members if m.rank is not None}


def _longest_rank(run: Assessment, scope: Scope) -> int:
    steps = _ranked(run, scope)
    return max(steps, key=lambda rank: steps[rank], default=0)


def _affordable_steps(run: Assessment, scope: Scope) -> int:
    per_step = max(1, len(_ranked(run, scope)) * run.coverage.parameters)
    return min(2 * COLUMNS, max(8, _MOST_CHECKSUMS // per_step))


def agreement(store: Store, run: Assessment, scope: Scope) -> Agreement | None:
    """Whole replicas are compared at every step, copies among shards at a sample of steps."""
    first, last = step_range(run, scope)
    ranks = _ranked(run, scope)
    if last < max(first, 1) or not ranks:
        return None
    width = math.ceil((last - first + 1) / COLUMNS)
    states = np.zeros((max(ranks) + 1, (last - first) // width + 1), np.int8)
    inside = f"run_id = $run AND attempt = $attempt AND step BETWEEN {first} AND {last}"

    def paint(rows: str, params: dict[str, Any], flag: str, yes: State, no: State) -> None:
        cells = store.frame(
            f"""SELECT rank, (step - {first}) // {width} AS cell,
                max(if({flag}, {yes:d}, {no:d})) AS state
            FROM ({rows}) WHERE rank < {len(states)} GROUP BY ALL""",
            _key(scope) | params,
        )
        rank, cell, state = (cells[column].to_numpy(int) for column in cells)
        states[rank, cell] = np.maximum(states[rank, cell], state)

    paint(f"FROM steps WHERE {inside}", {}, "overflow", State.OVERFLOW, State.RECORDED)
    whole = replicas(run, scope.attempt)
    if whole:
        digests = f"SELECT *, 0 AS item, 0 AS layout FROM model_checksums WHERE {inside}"
        paint(*_votes(digests, [whole]), "differs", State.DIFFERS, State.AGREES)
    if rest := [p for p in _copied(run, scope) if not set(_groups(p)) <= set(whole)]:
        steps = recorded_steps(store, run, scope, _affordable_steps(run, scope))
        paint(*_parameter_votes(rest, steps), "differs", State.DIFFERS, State.AGREES)
    return Agreement(first, width, states)


def differences(
    store: Store, run: Assessment, scope: Scope, step: int
) -> tuple[int | None, list[Difference]]:
    """The first step from `step` on that has checksums per parameter, and what differs there."""
    [nearest] = store.rows(
        """SELECT min(step) AS step FROM checksums
        WHERE run_id = $run AND attempt = $attempt AND rank = $rank AND step >= $step""",
        _key(scope) | {"rank": _longest_rank(run, scope), "step": step},
    )
    found, placements = nearest["step"], _copied(run, scope)
    if found is None or not placements:
        return found, []
    votes, params = _parameter_votes(placements, [found])
    rows = store.rows(
        f"""SELECT item, list(rank ORDER BY rank) AS ranks FROM ({votes})
        WHERE differs GROUP BY item ORDER BY item""",
        _key(scope) | params,
    )
    named = ((placements[row["item"]], tuple(row["ranks"])) for row in rows)
    return found, [Difference(p.model, p.parameter, ranks) for p, ranks in named]


def drift(store: Store, run: Assessment, scope: Scope, placement: Placement) -> pd.DataFrame:
    """One parameter by `step` and `rank`: `norm`, its `gap` to the copies' median, `differs`."""
    steps = recorded_steps(store, run, scope, _affordable_steps(run, scope))
    rows = store.frame(
        f"""SELECT step, rank, norm::DOUBLE AS norm FROM checksums
        WHERE run_id = $run AND attempt = $attempt AND model = $model AND parameter = $name
        AND step IN ({_listed(steps)}) ORDER BY rank, step""",
        _key(scope) | {"model": placement.model, "name": placement.parameter},
    )
    if not _groups(placement) or rows.empty:
        return rows.assign(gap=np.nan, differs=False)
    teams = {rank: team for team, group in enumerate(_groups(placement)) for rank in group}
    medians = rows.groupby(["step", rows["rank"].map(teams)])["norm"].transform("median")
    votes, params = _parameter_votes([placement], steps)
    verdicts = store.frame(f"SELECT step, rank, differs FROM ({votes})", _key(scope) | params)
    rows = rows.assign(gap=rows["norm"] - medians).merge(verdicts, how="left", on=["step", "rank"])
    return rows.assign(differs=rows["differs"].eq(True))
