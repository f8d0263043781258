"""Where copies of parameters agree, by rank and step. Shards are never compared with each other."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracker.assessment import Assessment, Placement
from tracker.findings import Finding, Kind
from tracker.store import Store
from tracker.store.series import Scope

COLUMNS = 160
_MOST_CHECKSUMS = 2_000_000  # read for one picture; beyond that, steps are sampled
# One rank's steps that have a checksum per parameter, without unnesting those.
_DETAILED = """internal.all_steps
    WHERE run_id = $run AND attempt = $attempt AND rank = $rank AND list IS NOT NULL"""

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
    model: str | None
    parameter: str
    ranks: tuple[int, ...]  # those outside the majority; all of a group that has none


def _copied(run: Assessment, attempt: int | None) -> list[Placement]:
    return [p for p in run.placements if p.attempt == attempt and p.role == "copy" and _groups(p)]


def _groups(placement: Placement) -> Groups:
    return tuple(tuple(group) for group in placement.groups if len(group) > 1)


def broken_ties(run: Assessment, attempt: int | None) -> list[Finding]:
    """Only a finding says which names were one tensor."""
    own = (f for f in run.findings if f.attempt == attempt and f.step is not None)
    return [f for f in own if f.kind is Kind.TIED_WEIGHT_DESYNC and not f.resolved]


def replicas(run: Assessment, attempt: int | None) -> Groups:
    """Sets of ranks that have the same copies, in a model that has a copy of everything."""
    placements = _copied(run, attempt)
    names = {(p.model, p.parameter) for p in run.placements if p.attempt == attempt}
    if names != {(p.model, p.parameter) for p in placements}:
        return ()
    memberships: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for index, groups in enumerate(dict.fromkeys(map(_groups, placements))):
        for position, group in enumerate(groups):
            for rank in group:
                memberships[rank].append((index, position))
    alike: dict[tuple[tuple[int, int], ...], list[int]] = defaultdict(list)
    for rank, membership in sorted(memberships.items()):
        alike[tuple(membership)].append(rank)
    return tuple(tuple(ranks) for ranks in alike.values() if len(ranks) > 1)


def _whole_replicas(store: Store, run: Assessment, scope: Scope) -> Groups:
    """Those that one digest compares. A name can be a copy on one stage and a shard on another."""
    sets = replicas(run, scope.attempt)
    rows = store.rows(
        f"""SELECT rank, count(*) AS held FROM checksums WHERE run_id = $run AND attempt = $attempt
        AND step = 0 AND rank IN ({_listed([ranks[0] for ranks in sets])}) GROUP BY rank""",
        _key(scope),
    )
    copies: dict[int, set[tuple[str, str]]] = {row["rank"]: set() for row in rows}
    for placement in _copied(run, scope.attempt):
        for rank in copies.keys() & chain.from_iterable(placement.groups):
            copies[rank].add((placement.model, placement.parameter))
    partial = {row["rank"] for row in rows if row["held"] > len(copies[row["rank"]])}
    return tuple(ranks for ranks in sets if ranks[0] not in partial)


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
        f"SELECT step FROM {_DETAILED} AND step BETWEEN $first AND $last ORDER BY step",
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
    whole = _whole_replicas(store, run, scope)
    if whole:
        # A cell's digests are folded into one, and compared among ranks that have the same steps.
        digests = f"""SELECT rank, min(step) AS step, hash(count(*), sum(step)) AS item,
                0 AS layout, bit_xor(hash(step, digest)) AS digest
            FROM model_checksums WHERE {inside} GROUP BY rank, (step - {first}) // {width}"""
        paint(*_votes(digests, [whole]), "differs", State.DIFFERS, State.AGREES)
    if rest := [p for p in _copied(run, scope.attempt) if not set(_groups(p)) <= set(whole)]:
        steps = recorded_steps(store, run, scope, _affordable_steps(run, scope))
        paint(*_parameter_votes(rest, steps), "differs", State.DIFFERS, State.AGREES)
    for tie in broken_ties(run, scope.attempt):
        for rank in tie.ranks:
            since = states[rank, max(0, (tie.step or 0) - first) // width :]
            since[since > State.ABSENT] = State.DIFFERS
    return Agreement(first, width, states)


def differences(
    store: Store, run: Assessment, scope: Scope, step: int
) -> tuple[int | None, list[Difference]]:
    """The first step from `step` on that has checksums per parameter, and what differs there."""
    [nearest] = store.rows(
        f"SELECT min(step) AS step FROM {_DETAILED} AND step >= $step",
        _key(scope) | {"rank": _longest_rank(run, scope), "step": step},
    )
    found, placements = nearest["step"], _copied(run, scope.attempt)
    if found is None:
        return None, []
    differing: dict[tuple[str | None, str], set[int]] = defaultdict(set)
    if placements:
        votes, params = _parameter_votes(placements, [found])
        query = (
            f"SELECT item, list(rank) AS ranks FROM ({votes}) WHERE differs GROUP BY 1 ORDER BY 1"
        )
        for row in store.rows(query, _key(scope) | params):
            placement = placements[row["item"]]
            differing[placement.model, placement.parameter].update(row["ranks"])
    for tie in broken_ties(run, scope.attempt):
        for name in tie.parameters if (tie.step or 0) <= found else ():
            differing[None, name].update(tie.ranks)
    return found, [Difference(*key, tuple(sorted(ranks))) for key, ranks in differing.items()]


def tied_norms(store: Store, run: Assessment, scope: Scope, tie: Finding) -> pd.DataFrame:
    """The `norm` of each `parameter` of a broken tie, by `step`."""
    steps = recorded_steps(store, run, scope, _affordable_steps(run, scope))
    return store.frame(
        f"""SELECT parameter, step, avg(norm) AS norm FROM checksums
        WHERE run_id = $run AND attempt = $attempt AND list_contains($names, parameter)
        AND step IN ({_listed(steps)}) AND rank IN ({_listed(tie.ranks)})
        GROUP BY ALL ORDER BY ALL""",
        _key(scope) | {"names": list(tie.parameters)},
    )


def drift(store: Store, run: Assessment, scope: Scope, placement: Placement) -> pd.DataFrame:
    """One parameter by `step` and `rank`: `norm`, its `gap` to the copies' median, `differs`."""
    steps = recorded_steps(store, run, scope, _affordable_steps(run, scope))
    rows = store.frame(
        f"""SELECT step, rank, norm::DOUBLE AS norm FROM checksums
        WHERE run_id = $run AND attempt = $attempt AND model = $model AND parameter = $name
        AND step IN ({_listed(steps)}) ORDER BY rank, step""",
        _key(scope) | {"model": placement.model, "name": placement.parameter},
    )
    if placement.role != "copy" or not _groups(placement) or rows.empty:
        return rows.assign(gap=np.nan, differs=False)
    teams = {rank: team for team, group in enumerate(_groups(placement)) for rank in group}
    medians = rows.groupby(["step", rows["rank"].map(teams)])["norm"].transform("median")
    votes, params = _parameter_votes([placement], steps)
    verdicts = store.frame(f"SELECT step, rank, differs FROM ({votes})", _key(scope) | params)
    rows = rows.assign(gap=rows["norm"] - medians).merge(verdicts, how="left", on=["step", "rank"])
    return rows.assign(differs=rows["differs"].eq(True))
