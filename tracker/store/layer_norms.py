"""Norms of groups of parameters over steps, reduced to a size that can be drawn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tracker.analysis.assessment import Assessment
from tracker.store import kept
from tracker.store.connection import literal
from tracker.store.layer_reader import Array, Key, LayerReader, Measure
from tracker.store.series import Scope
from tracker.store.store import Store

COLUMNS = 300
PAST = 50  # columns that are read before a window, to compare its first ones with


@dataclass(eq=False)
class Cells:
    """Each array has a row for each group, and a column for each `width` steps from `first`."""

    first: int
    width: int
    high: Array  # the largest finite value, or NaN
    high_step: Array
    low: Array
    low_step: Array
    broken_step: Array  # the first at which it was not finite, or -1
    has_zero: Array  # at each step, the value of one of its parameters was zero
    error: float = 0.0  # of estimates, relative
    after_clipping: bool = False
    is_sampled: bool = False  # one step was read for each column

    @property
    def starts(self) -> Array:
        return self.first + self.width * np.arange(self.high.shape[1])

    @property
    def is_measured(self) -> Array:
        return ~np.isnan(self.high) | (self.broken_step >= 0)


def has_gradients(store: Store, run: Assessment) -> bool:
    """Older logs have only the norms of weights."""
    of_run = f"run_id = {literal(run.run_id)}"
    query = f"SELECT 1 FROM internal.all_norm_lists WHERE {of_run} LIMIT 1"
    return bool(kept.rows(store, [run.run_id], query))


def read(
    store: Store, run: Assessment, scope: Scope, groups: Sequence[Sequence[Key]], measure: Measure
) -> Cells:
    """With all attempts, steps that were trained again are the later attempt's."""
    question = "layer norms", scope, tuple(map(tuple, groups)), measure, run.steps, run.ended_at
    return kept.answer(
        store, [run.run_id], question, lambda: _read(store, run, scope, groups, measure)
    )


def _read(
    store: Store, run: Assessment, scope: Scope, groups: Sequence[Sequence[Key]], measure: Measure
) -> Cells:
    spans = list(_spans(run, scope))
    begin, end = min(span[1] for span in spans), max(span[2] for span in spans)
    left, right = scope.window or (begin, end)
    first, last = max(begin, round(left)), min(end, round(right))
    width = max(1, -(-(last - first + 1) // COLUMNS))
    first = max(begin, first - PAST * width) // width * width
    shape = len(groups), max(0, (last - first) // width + 1)
    high, low = np.full((2, *shape), np.nan)
    high_step, low_step, broken_step, skipped_step = np.full((4, *shape), -1)
    cells = Cells(first, width, high, high_step, low, low_step, broken_step, np.ones(shape, bool))
    for attempt, since, until in spans:
        reader = LayerReader(store, run, attempt, groups, measure)
        for steps, values, has_zero in reader.chunks(max(first, since), min(last, until), width):
            _add(cells, skipped_step, steps, values, has_zero)
        cells.error = max(cells.error, reader.error)
        cells.is_sampled |= reader.is_sampled
        cells.after_clipping |= reader.after_clipping
    # A gradient scaler overflows now and then by design, which must not hide the steps around.
    np.copyto(broken_step, skipped_step, where=~cells.is_measured)
    cells.has_zero &= high > 0
    return cells


def _spans(run: Assessment, scope: Scope) -> Iterator[tuple[int, int, int]]:
    """Each attempt, with the first and last of the job's steps that are drawn from it."""
    starts, resumed = dict(run.starts), None
    for attempt in sorted({whole.attempt for whole in run.wholes}, reverse=True):
        if scope.attempt in (None, attempt):
            start = starts.get(attempt, 0)
            end = max((one.job_step for one in run.members if one.attempt == attempt), default=0)
            yield attempt, start + bool(start), end if resumed is None else min(end, resumed)
            if end > start:
                kept_to = start if start else -1
                resumed = kept_to if resumed is None else min(kept_to, resumed)


def _add(cells: Cells, skipped: Array, steps: pd.DataFrame, values: Array, zero: Array) -> None:
    """`values` and `zero` have a row for each of `steps`."""
    at, overflowed = steps["job_step"].to_numpy(), steps["overflow"].to_numpy()[:, None]
    columns = (at - cells.first) // cells.width
    edges = [0, *np.flatnonzero(np.diff(columns)) + 1, len(at)]
    for rows in map(slice, edges, edges[1:]):
        column, own, when = columns[rows.start], values[rows], at[rows]
        finite, broken = np.isfinite(own), np.isinf(own)
        for sign, best, step in (1, cells.high, cells.high_step), (-1, cells.low, cells.low_step):
            signed = np.where(finite, sign * own, -np.inf)
            is_new = finite.any(0) & ~(signed.max(0) <= sign * best[:, column])
            best[is_new, column] = sign * signed.max(0)[is_new]
            step[is_new, column] = when[signed.argmax(0)][is_new]
        for step, found in (cells.broken_step, broken & ~overflowed[rows]), (skipped, broken):
            is_new = found.any(0) & (step[:, column] < 0)
            step[is_new, column] = when[found.argmax(0)][is_new]
        cells.has_zero[:, column] &= (zero[rows] | ~finite).all(0)
