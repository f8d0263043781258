"""At which steps each rank agreed with its replicas, by the detectors' findings.

It compares no weights itself. Findings count a rank's steps from the start of its attempt; what is
returned counts the job's steps.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Divergence, Finding, divergences
from tracker.store import kept
from tracker.store.connection import literal, numbers
from tracker.store.series import Scope
from tracker.store.store import Store

COLUMNS = 160
_MAX_CHECKSUMS = 2_000_000  # read for one picture; beyond that, steps are sampled


class State(IntEnum):
    """Of one rank over some steps. The highest that occurs in them is the one shown."""

    ABSENT = 0
    RECORDED = 1
    AGREES = 2
    NOTED = 3  # it differs, by a finding that is only a note
    OVERFLOW = 4
    DIFFERS = 5


@dataclass(frozen=True, eq=False)
class Agreement:
    first: int  # column c covers `width` steps from `first + c * width` on
    width: int
    states: NDArray[np.int8]  # by rank and column
    steps: NDArray[np.int64]  # likewise: the first step in the cell that shows its state


@dataclass(frozen=True)
class StepAgreement:
    """What was concluded about one step."""

    is_compared: bool
    differing: list[tuple[Finding, Divergence]]


@dataclass(frozen=True, eq=False)
class _Cells:
    """By rank and column: the rank's own first and last step there, and the first overflow."""

    first: NDArray[np.int64]
    last: NDArray[np.int64]  # below `first` where it has none
    overflow: NDArray[np.int64]  # -1 for none

    def within(
        self, ranks: Sequence[int], first: int, last: int | None, every: int = 1
    ) -> NDArray[np.bool_]:
        """The cells of these ranks that hold one of these steps."""
        own = [rank for rank in ranks if 0 <= rank < len(self.first)]
        start = first + -((first - np.maximum(self.first[own], first)) // every) * every
        found = np.zeros(self.first.shape, bool)
        found[own] = start <= (self.last[own] if last is None else np.minimum(self.last[own], last))
        return found

    def compared(self, run: Assessment, attempt: int | None) -> NDArray[np.bool_]:
        found = np.zeros(self.first.shape, bool)
        for row in run.compared:
            if row.attempt == attempt:
                found |= self.within(row.ranks, row.first, row.last, row.every)
        return found

    def differing(self, one: Divergence) -> NDArray[np.bool_]:
        return self.within(one.ranks, one.first_step, one.last_step)


def attempt_divergences(
    run: Assessment, attempt: int | None
) -> Iterator[tuple[Finding, Divergence]]:
    for finding in run.findings:
        if finding.attempt == attempt:
            yield from ((finding, divergence) for divergence in divergences(finding))


def agreement(store: Store, run: Assessment, scope: Scope) -> Agreement | None:
    """None if the attempt has no update, or no step inside the scope's window."""
    query = f"SELECT min(job_step), max(job_step), max(step) FROM {_steps(run, scope)}"
    first, last, last_update = kept.rows(store, [scope.run_id], query)[0].values()
    if last_update and scope.window:
        first, last = max(first, math.ceil(scope.window[0])), min(last, math.floor(scope.window[1]))
    if not last_update or first > last:
        return None
    width = math.ceil((last - first + 1) / COLUMNS)
    cells = _cells(store, run, scope, first, last, width)
    states = np.where(cells.first <= cells.last, State.RECORDED, State.ABSENT).astype(np.int8)
    steps = np.broadcast_to(first + width * np.arange(states.shape[1]), states.shape).copy()
    states[cells.compared(run, scope.attempt)] = State.AGREES
    overflowed = cells.overflow >= 0
    states[overflowed], steps[overflowed] = State.OVERFLOW, cells.overflow[overflowed]
    differing = sorted(attempt_divergences(run, scope.attempt), key=lambda pair: pair[1].first_step)
    onsets = _job_steps(store, run, scope, [one.first_step for _, one in differing])
    for finding, one in differing:
        state = State.DIFFERS if finding.is_alarm else State.NOTED
        raised = cells.differing(one) & (states < state)
        starts = first + width * np.nonzero(raised)[1]
        states[raised], steps[raised] = state, np.maximum(starts, onsets.get(one.first_step, 0))
    return Agreement(first, width, states, steps)


def step_agreement(store: Store, run: Assessment, scope: Scope, step: int) -> StepAgreement | None:
    """None if no rank took this step in the attempt."""
    cells = _cells(store, run, scope, step, step, 1)
    if not len(cells.first):
        return None
    differing = [
        (finding, replace(one, ranks=ranks))
        for finding, one in attempt_divergences(run, scope.attempt)
        if (ranks := np.flatnonzero(cells.differing(one)).tolist())
    ]
    return StepAgreement(bool(cells.compared(run, scope.attempt).any()), differing)


def _steps(run: Assessment, scope: Scope, first: float = -math.inf, last: float = math.inf) -> str:
    """The attempt's rows of `steps`, and its start, from the job's step `first` to `last`.

    With the view's `job_step`, DuckDB could not skip the rows that lie outside.
    """
    start = dict(run.starts).get(scope.attempt or 0) or 0
    since = f"AND attempt_step >= {math.ceil(first) - start:d}" if first > -1e18 else ""
    until = f"AND attempt_step <= {math.floor(last) - start:d}" if last < 1e18 else ""
    return f"""(SELECT rank, step, attempt_step + {start:d} AS job_step, overflow, list
        FROM internal.all_steps WHERE run_id = {literal(scope.run_id)}
            AND attempt = {scope.attempt or 0:d} {since} {until})"""


def _cells(
    store: Store, run: Assessment, scope: Scope, first: int, last: int, width: int
) -> _Cells:
    rows = kept.frame(
        store,
        [scope.run_id],
        f"""SELECT rank, (job_step - {first:d}) // {width:d} AS cell, min(step), max(step),
            coalesce(min(if(overflow, job_step, NULL)), -1)
        FROM {_steps(run, scope, first, last)} GROUP BY 1, 2""",
    )
    rank, cell, *columns = rows.to_numpy(np.int64).T
    shape = rank.max(initial=-1) + 1, (last - first) // width + 1
    cells = _Cells(*(np.full(shape, absent) for absent in (0, -1, -1)))
    cells.first[rank, cell], cells.last[rank, cell], cells.overflow[rank, cell] = columns
    return cells


def _job_steps(store: Store, run: Assessment, scope: Scope, steps: Sequence[int]) -> dict[int, int]:
    query = f"""SELECT step, min(job_step) AS job_step FROM {_steps(run, scope)}
        WHERE step IN {numbers(sorted(set(steps)))} GROUP BY step"""
    rows = kept.rows(store, [scope.run_id], query) if steps else []
    return {row["step"]: row["job_step"] for row in rows}


def norms(
    store: Store, run: Assessment, scope: Scope, names: Sequence[str], model: str | None = None
) -> pd.DataFrame:
    """The `norm` of each `parameter` on each `rank`, at a sample of `step` and `job_step`."""
    of_run = f"run_id = {literal(scope.run_id)}"
    sampled = f"step IN {numbers(_sampled_steps(store, run, scope))}"
    # Not `checksums`, which would unnest every parameter of those steps.
    return kept.frame(
        store,
        [scope.run_id],
        f"""SELECT parameter, rank, job_step, max(step) AS step, arg_max(norm, step) AS norm
        FROM (FROM {_steps(run, scope)} WHERE {sampled}) JOIN (
            SELECT list, parameter, norms[position + 1]::DOUBLE AS norm
            FROM (FROM internal.all_checksum_lists WHERE {of_run} AND {sampled})
            JOIN (FROM internal.all_parameters WHERE {of_run}
                AND list_contains($names, parameter) AND model = coalesce($model, model))
            USING (names)
        ) USING (list) GROUP BY ALL ORDER BY ALL""",
        {"names": list(names), "model": model},
    )


def _sampled_steps(store: Store, run: Assessment, scope: Scope) -> list[int]:
    """Steps with a norm per parameter: evenly spread, and those at which a divergence begins."""
    members = (m for m in run.members if m.attempt == scope.attempt and m.rank is not None)
    rank_steps = {member.rank: member.steps for member in members}
    longest = max(rank_steps, key=rank_steps.__getitem__, default=0)
    query = f"""SELECT step FROM {_steps(run, scope, *scope.window or ())}
        WHERE rank = {longest:d} AND list IS NOT NULL ORDER BY step"""
    steps = kept.frame(store, [scope.run_id], query)["step"].to_numpy()
    per_step = max(1, len(rank_steps) * run.coverage.parameters)
    if len(steps) <= (limit := min(2 * COLUMNS, max(8, _MAX_CHECKSUMS // per_step))):
        return list(map(int, steps))
    onsets = [one.first_step for _, one in attempt_divergences(run, scope.attempt)]
    at = np.searchsorted(steps, onsets)
    # The last step may be one rank's alone.
    chosen = np.concatenate([np.linspace(0, len(steps) - 1, limit), [len(steps) - 2], at - 1, at])
    return list(map(int, np.unique(steps[chosen.astype(int).clip(0, len(steps) - 1)])))
